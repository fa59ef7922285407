/* A state's part in a run: it gives some of the inputs, and takes some of the outputs. */
#include "state.h"

/* The size of an axis in memory. A cache has room for the state's whole capacity. */
static int64_t room_of(const TempraState *state, const TempraPair *pair, const int64_t *shape,
                       int32_t axis) {
    int32_t padded = pair->is_cache ? pair->axis : pair->updated_axis;
    return axis == padded && shape[axis] < state->capacity ? state->capacity : shape[axis];
}

static bool reserve(TempraContext *context, const TempraKept *tensor, const int64_t *shape,
                    TempraMemory *memory) {
    int64_t room[tensor->port->rank + 1];
    for (int32_t axis = 0; axis < tensor->port->rank; axis++)
        room[axis] = room_of(context->state, tensor->pair, shape, axis);
    int64_t bytes = tempra_bytes_of(tensor->port->type, tensor->port->rank, room);
    context->has_overflowed |= bytes < 0;
    TRY(tempra_check_overflow(context));
    if (bytes > memory->bytes) tempra_release(context, memory); /* It needs no room to grow. */
    return tempra_reserve(context, memory, bytes, false, "the state");
}

/* The first run takes the batch size and the like from the other inputs, which are bound by now. */
void tempra_shape_state_inputs(TempraContext *context) {
    TempraState *state = context->state;
    if (!state->has_contents) context->program->first_state_shapes(context, state->shapes);
    for (const TempraKept *tensor = state->tensors; tensor < state->tensors + state->count;
         tensor++) {
        TempraBinding *input = &context->bindings[tensor->pair->input];
        memcpy(input->shape, tensor->shape, tensor->port->rank * sizeof(int64_t));
        input->bytes = tempra_bytes_of(tensor->port->type, tensor->port->rank, tensor->shape);
        input->is_set = true;
    }
}

/* Gives the state's inputs their memory, in the order of the context's stream. */
bool tempra_lend_state(TempraContext *context) {
    TempraState *state = context->state;
    if (state->stream != context->stream) TRY(tempra_wait_for_state(context, state));
    state->stream = context->stream;
    state->is_busy = true;
    for (TempraKept *tensor = state->tensors; tensor < state->tensors + state->count; tensor++) {
        if (!state->has_contents) {
            TRY(reserve(context, tensor, tensor->shape, &tensor->current));
            TRY(context->driver->clear(context, tensor->current));
        }
        TempraBinding *input = &context->bindings[tensor->pair->input];
        input->given = tensor->current;
        input->data = tensor->current.address;
    }
    return true;
}

static bool check_capacity(TempraContext *context, const TempraKept *tensor, const int64_t *shape) {
    const TempraPair *pair = tensor->pair;
    int64_t capacity = context->state->capacity;
    if (!pair->is_cache || shape[pair->axis] <= capacity) return true;
    return tempra_fail(&context->error, TEMPRA_ERROR_SHAPE,
                       "this run would take %s to %" PRId64
                       " entries, and the state's capacity is %" PRId64
                       "\n  the state is unchanged: truncate or reset it, or make a larger one",
                       context->program->labels[pair->input], shape[pair->axis], capacity);
}

static bool check_same_layout(TempraContext *context, const TempraKept *tensor,
                              const int64_t *shape) {
    const TempraState *state = context->state;
    int32_t axis = 0, rank = tensor->port->rank;
    while (axis < rank && room_of(state, tensor->pair, shape, axis) ==
                              room_of(state, tensor->pair, tensor->shape, axis))
        axis++;
    if (axis == rank) return true;
    TempraError *error = &context->error;
    tempra_fail(error, TEMPRA_ERROR_SHAPE, "this run would change %s from ",
                context->program->labels[tensor->pair->input]);
    tempra_append_shape(error, rank, tensor->shape);
    tempra_append(error, " to ");
    tempra_append_shape(error, rank, shape);
    return tempra_append(error, "\n  the state is unchanged: reset it, or make a larger one");
}

/* Finds the memory for an output that the state keeps. */
bool tempra_place_in_state(TempraContext *context, int32_t output, const int64_t *shape,
                           TempraMemory *memory) {
    TempraKept *tensor = context->state->tensors;
    while (tensor->pair->output != output) tensor++;
    const TempraPort *port = tensor->port;
    /* A merged decoder gives an empty tensor for a cache that it leaves as it is. */
    bool stays = context->program->script && !tensor->pair->is_cache &&
                 tempra_bytes_of(port->type, port->rank, shape) == 0;
    memcpy(tensor->next_shape, stays ? tensor->shape : shape, port->rank * sizeof *shape);
    tensor->is_in_spare = !stays && tensor->pair->updated_axis < 0;

    TRY(check_capacity(context, tensor, shape));
    if (tensor->is_in_spare) TRY(reserve(context, tensor, shape, &tensor->spare));
    else TRY(check_same_layout(context, tensor, tensor->next_shape));
    *memory = tensor->is_in_spare ? tensor->spare : tensor->current;
    return true;
}
