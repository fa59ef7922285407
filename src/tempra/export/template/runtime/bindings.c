/* The caller's inputs and outputs: setting them, and asking about them. */
#include "runtime.h"

/* `port` counts the inputs, and then the outputs. */
static bool check_not_kept(const TempraContext *context, int32_t port, TempraError *error) {
    const TempraProgram *program = context->program;
    int32_t output = port - program->input_count;
    return !tempra_is_kept(context,
                           output < 0 ? &program->inputs[port] : &program->outputs[output]) ||
           tempra_fail(error, TEMPRA_ERROR_INPUT, "%s is kept by the state, so leave it out",
                       program->labels[port]);
}

static bool check_shape(TempraContext *context, int32_t index, const int64_t *shape, int32_t rank) {
    const TempraPort *port = &context->program->inputs[index];
    int32_t axis = 0;
    while (rank == port->rank && axis < rank && shape[axis] >= 0 &&
           (port->shape[axis] < 0 || port->shape[axis] == shape[axis]))
        axis++;
    bool fits = rank == port->rank && axis == rank;
    if (fits && tempra_bytes_of(port->type, rank, shape) >= 0) return true;

    TempraError *error = &context->error;
    tempra_fail(error, TEMPRA_ERROR_SHAPE, "input %s has shape ", context->program->labels[index]);
    tempra_append_shape(error, rank, shape);
    if (fits) return tempra_append(error, ", which is too large");
    tempra_append(error, ", but the model takes %s\n  ", port->shape_text);
    if (rank != port->rank) return tempra_append(error, "give it rank %d", port->rank);
    if (port->shape[axis] < 0) return tempra_append(error, "no size can be negative");
    return tempra_append(error, "axis %d must have size %" PRId64, axis, port->shape[axis]);
}

static bool set_memory(TempraContext *context, TempraBinding *binding, const void *address,
                       int64_t bytes) {
    TempraMemory given = {(char *)address, bytes, true};
    if (address && !context->driver->is_host) {
        TRY(context->driver->enter(context->engine, &context->error));
        bool is_found = context->driver->locate(context, address, &given.is_on_host);
        context->driver->leave(context->engine);
        TRY(is_found);
    }
    TempraMemory old = binding->given;
    if (given.address != old.address || bytes != old.bytes || given.is_on_host != old.is_on_host)
        context->ready = NULL;
    binding->given = given;
    return true;
}

static bool set_input(TempraContext *context, int32_t index, TempraType type, const void *data,
                      const int64_t *shape, int32_t rank) {
    const TempraProgram *program = context->program;
    TempraError *error = &context->error;
    TRY(tempra_check_index("input", index, program->input_count, error));
    TRY(check_not_kept(context, index, error));
    TempraBinding *binding = &context->bindings[index];
    if (type != program->inputs[index].type) {
        return tempra_fail(error, TEMPRA_ERROR_INPUT, "input %s must be %s, not %s",
                           program->labels[index], tempra_type_name(program->inputs[index].type),
                           tempra_type_name(type));
    }
    TRY(check_shape(context, index, shape, rank));
    int64_t bytes = tempra_bytes_of(type, rank, shape);
    if (bytes && !data) {
        return tempra_fail(error, TEMPRA_ERROR_INPUT, "the data of input %s is a null pointer",
                           program->labels[index]);
    }
    TRY(set_memory(context, binding, data, bytes));
    for (int32_t axis = 0; axis < rank; axis++) {
        if (binding->shape[axis] != shape[axis]) context->ready = NULL;
        binding->shape[axis] = shape[axis];
    }
    binding->data = binding->given.address;
    binding->bytes = bytes;
    return binding->is_set = true;
}

TempraStatus tempra_set_input(TempraContext *context, int32_t index, TempraType type,
                              const void *data, const int64_t *shape, int32_t rank,
                              TempraError *error) {
    if (!context || (rank > 0 && !shape)) return tempra_null_argument(__func__, error);
    bool is_set = set_input(context, index, type, data, shape, rank);
    if (!is_set && index >= 0 && index < context->program->input_count) {
        /* A caller who misses this error must not get the results of the earlier input. */
        context->bindings[index].is_set = false;
        context->ready = NULL;
    }
    return tempra_finish(is_set, &context->error, error);
}

TempraStatus tempra_set_output(TempraContext *context, int32_t index, void *data, int64_t capacity,
                               TempraError *error) {
    if (!context) return tempra_null_argument(__func__, error);
    const TempraProgram *program = context->program;
    bool is_set =
        tempra_check_index("output", index, program->output_count, &context->error) &&
        check_not_kept(context, program->input_count + index, &context->error) &&
        set_memory(context, &context->bindings[program->input_count + index], data, capacity);
    return tempra_finish(is_set, &context->error, error);
}

TempraStatus tempra_get_output(const TempraContext *context, int32_t index, TempraView *view,
                               TempraError *error) {
    if (!context || !view) return tempra_null_argument(__func__, error);
    const TempraProgram *program = context->program;
    TempraError failure;
    bool exists =
        tempra_check_index("output", index, program->output_count, &failure) &&
        check_not_kept(context, program->input_count + index, &failure) &&
        (context->has_results ||
         tempra_fail(&failure, TEMPRA_ERROR_INPUT,
                     "the context has no results: it has not run, or its last run failed"));
    if (exists) {
        const TempraBinding *binding = &context->bindings[program->input_count + index];
        TempraType type = program->outputs[index].type;
        *view = (TempraView){binding->data, type, binding->rank, binding->shape, binding->bytes};
    }
    return tempra_finish(exists, &failure, error);
}

TempraStatus tempra_infer_output(TempraContext *context, int32_t index, TempraView *view,
                                 TempraError *error) {
    if (!context || !view) return tempra_null_argument(__func__, error);
    const TempraProgram *program = context->program;
    bool is_known = tempra_check_index("output", index, program->output_count, &context->error) &&
                    tempra_bind_inputs(context) &&
                    program->output_shapes(context, context->inferred_shapes) &&
                    tempra_check_overflow(context);
    if (is_known) {
        const TempraPort *port = &program->outputs[index];
        const int64_t *shape =
            context->inferred_shapes + tempra_total_rank(index, program->outputs);
        int64_t bytes = tempra_bytes_of(port->type, port->rank, shape);
        *view = (TempraView){NULL, port->type, port->rank, shape, bytes};
    }
    return tempra_finish(is_known, &context->error, error);
}
