/* A run: from the caller's memory to the addresses that kernels use, and back. */
#include "runtime.h"
#include "script/script.h"
#include "state/state.h"

/* GPU kernels are compiled for addresses that are multiples of this. */
#define GPU_VECTOR_BYTES 16

static bool overlap(const char *a, int64_t a_bytes, const char *b, int64_t b_bytes) {
    intptr_t distance = (intptr_t)a - (intptr_t)b;
    return a_bytes && b_bytes && -a_bytes < distance && distance < b_bytes;
}

static bool suits_kernels(const TempraContext *context, TempraMemory memory, TempraType type) {
    bool is_host = context->driver->is_host;
    uintptr_t unit = is_host ? (uintptr_t)tempra_type_bytes(type) : GPU_VECTOR_BYTES;
    return memory.bytes > 0 && memory.is_on_host == is_host &&
           (uintptr_t)memory.address % unit == 0;
}

/* Memory that kernels cannot use, because it is elsewhere or misaligned, goes through a copy. */
static bool choose_address(TempraContext *context, int32_t port, TempraMemory memory,
                           TempraType type) {
    TempraBinding *binding = &context->bindings[port];
    if (!suits_kernels(context, memory, type)) {
        TRY(tempra_reserve(context, &binding->staging, binding->bytes, false,
                           "a copy of a tensor"));
        memory = binding->staging;
    }
    context->addresses[port] = (intptr_t)memory.address;
    return true;
}

/* The first of `count` ports that lies in some memory, or -1. */
static int32_t port_within(const TempraContext *context, int32_t count, const char *address,
                           int64_t bytes) {
    for (int32_t n = 0; n < count; n++)
        if (overlap(address, bytes, context->bindings[n].data, context->bindings[n].bytes))
            return n;
    return -1;
}

static bool check_apart(TempraContext *context, int32_t port, int32_t count, const char *address,
                        int64_t bytes) {
    int32_t other = port_within(context, count, address, bytes);
    const char *const *labels = context->program->labels;
    return other < 0 ||
           tempra_fail(&context->error, TEMPRA_ERROR_INPUT,
                       "output %s shares memory with %s\n  give each output an array of its own",
                       labels[port], labels[other]);
}

/* A decoder feeds the last run's outputs back in, so such an output moves to its spare block. */
static bool keep_output(TempraContext *context, int32_t port) {
    TempraBinding *binding = &context->bindings[port];
    TempraMemory *kept = &binding->kept, last = *kept;
    int32_t inputs = context->program->input_count;
    if (port_within(context, inputs, kept->address, kept->bytes) >= 0) {
        *kept = binding->spare;
        binding->spare = last;
        TRY(check_apart(context, port, inputs, kept->address, kept->bytes));
    }
    return tempra_reserve(context, kept, binding->bytes, context->keeps_on_host, "an output");
}

static bool set_shape(TempraContext *context, TempraBinding *binding, int32_t rank,
                      const int64_t *shape) {
    if (!binding->shape || rank != binding->rank) {
        free(binding->shape);
        TRY(binding->shape = tempra_calloc(&context->error, rank, sizeof *shape));
    }
    binding->rank = rank;
    memcpy(binding->shape, shape, rank * sizeof *shape);
    return true;
}

static bool place_output(TempraContext *context, int32_t index, int32_t rank, const int64_t *shape,
                         TempraMemory *memory) {
    const TempraPort *output = &context->program->outputs[index];
    int32_t port = context->program->input_count + index;
    TempraBinding *binding = &context->bindings[port];
    TRY(set_shape(context, binding, rank, shape));
    binding->bytes = tempra_bytes_of(output->type, rank, shape);
    if (tempra_is_kept(context, output)) {
        TRY(tempra_place_in_state(context, index, shape, memory));
        binding->data = memory->address;
        return true;
    }
    if (!binding->given.address) {
        TRY(keep_output(context, port));
    } else if (binding->given.bytes < binding->bytes) {
        TempraError *error = &context->error;
        tempra_fail(error, TEMPRA_ERROR_SHAPE, "output %s is %s", context->program->labels[port],
                    tempra_type_name(output->type));
        tempra_append_shape(error, rank, shape);
        return tempra_append(error,
                             " for these inputs, which is %" PRId64
                             " bytes, but the memory given for it has %" PRId64,
                             binding->bytes, binding->given.bytes);
    }
    *memory = binding->given.address ? binding->given : binding->kept;
    binding->data = memory->address;
    return check_apart(context, port, port, binding->data, binding->bytes);
}

static bool choose_input_addresses(TempraContext *context) {
    const TempraProgram *program = context->program;
    TRY(!context->state || tempra_lend_state(context));
    for (int32_t n = 0; n < program->input_count; n++)
        TRY(choose_address(context, n, context->bindings[n].given, program->inputs[n].type));
    return true;
}

static bool copy_inputs(TempraContext *context) {
    for (int32_t n = 0; n < context->program->input_count; n++) {
        const TempraBinding *input = &context->bindings[n];
        char *address = (char *)context->addresses[n];
        if (address != input->data) TRY(tempra_copy(context, address, input->data, input->bytes));
    }
    return true;
}

/* Finds the plan and the addresses for the bindings as they are now. */
static bool get_ready(TempraContext *context) {
    const TempraProgram *program = context->program;
    TRY(tempra_bind_inputs(context));
    TempraPlan *plan = tempra_find_plan(context, 0, 1);
    TRY(plan && choose_input_addresses(context));
    const int64_t *shape = plan->shapes;
    for (int32_t n = 0; n < program->output_count; shape += program->outputs[n++].rank) {
        TempraMemory memory;
        TRY(place_output(context, n, program->outputs[n].rank, shape, &memory));
        TRY(choose_address(context, program->input_count + n, memory, program->outputs[n].type));
    }
    context->ready = plan;
    return true;
}

static bool run_stage(TempraContext *context) {
    const TempraProgram *program = context->program;
    TRY(context->ready || get_ready(context));
    TRY(copy_inputs(context) && tempra_start(context, context->ready, context->addresses));
    for (int32_t n = program->input_count; n < program->input_count + program->output_count; n++) {
        const TempraBinding *output = &context->bindings[n];
        char *address = (char *)context->addresses[n];
        if (address != output->data)
            TRY(tempra_copy(context, output->data, address, output->bytes));
    }
    return true;
}

static bool run_script(TempraContext *context) {
    const TempraProgram *program = context->program;
    TRY(tempra_bind_inputs(context) && choose_input_addresses(context) && copy_inputs(context));
    for (int32_t n = 0; n < program->input_count; n++) {
        const TempraBinding *binding = &context->bindings[n];
        const TempraPort *port = &program->inputs[n];
        TempraValue *input = tempra_new_value(context, port->type, port->rank, binding->shape);
        TRY(input);
        input->address = (char *)context->addresses[n];
        input->host = binding->given.is_on_host && context->keeps_on_host ? binding->data : NULL;
        tempra_store(context, program->port_slots[n], input);
    }
    TRY(program->script(context) && tempra_check_overflow(context));
    for (int32_t n = 0; n < program->output_count; n++) {
        const TempraValue *result = context->slots[program->port_slots[program->input_count + n]];
        TempraMemory memory;
        TRY(place_output(context, n, result->rank, result->shape, &memory));
        TRY(tempra_copy(context, memory.address, result->address, result->bytes));
    }
    return true;
}

/* Without this, a kernel's failed check would be blamed on the next run. */
static void discard_queued_work(TempraContext *context) {
    TempraError first = context->error;
    tempra_wait(context);
    context->error = first;
}

/* A caller who waits on the stream itself hears of a kernel's failed check at the next run. */
static bool check_earlier_runs(TempraContext *context) {
    bool has_fault = *(volatile int64_t *)context->status.address != 0;
    return !has_fault || context->is_capturing || tempra_wait(context);
}

/* `stream` points to the caller's stream. If it is NULL, the run waits for its results. */
static TempraStatus run(TempraContext *context, void *const *stream, TempraError *error) {
    const TempraDriver *driver = context->driver;
    if (context->state || context->keeps_on_host != !stream) context->ready = NULL;
    context->keeps_on_host = !stream;
    bool is_done = driver->enter(context->engine, &context->error);
    if (is_done) {
        is_done = driver->use_stream(context, stream) && check_earlier_runs(context) &&
                  (context->program->script ? run_script(context) : run_stage(context)) &&
                  (stream || tempra_wait(context));
        if (!is_done && context->program->script && !context->is_capturing)
            discard_queued_work(context);
        tempra_clear_slots(context);
        driver->leave(context->engine);
    }
    if (is_done && context->state) {
        tempra_commit_state(context->state);
        context->state->is_busy = stream != NULL;
    }
    context->has_results = is_done;
    return tempra_finish(is_done, &context->error, error);
}

TempraStatus tempra_run(TempraContext *context, TempraError *error) {
    return context ? run(context, NULL, error) : tempra_null_argument(__func__, error);
}

TempraStatus tempra_enqueue(TempraContext *context, void *stream, TempraError *error) {
    if (!context) return tempra_null_argument(__func__, error);
    if (!context->driver->is_host) return run(context, &stream, error);
    tempra_fail(&context->error, TEMPRA_ERROR_DEVICE,
                "tempra_enqueue needs an engine on a GPU\n  on the CPU, call tempra_run");
    return tempra_finish(false, &context->error, error);
}

TempraStatus tempra_synchronize(TempraContext *context, TempraError *error) {
    if (!context) return tempra_null_argument(__func__, error);
    bool is_done = context->driver->enter(context->engine, &context->error);
    if (is_done) {
        is_done = tempra_wait(context);
        context->driver->leave(context->engine);
    }
    context->has_results &= is_done;
    return tempra_finish(is_done, &context->error, error);
}
