/* Creating a state, and what the caller does with it between runs. */
#include "state.h"

static bool check_capacity(const TempraProgram *program, int64_t capacity, TempraError *error) {
    int32_t limited = 0;
    while (limited < program->pair_count && !program->pairs[limited].needs_capacity) limited++;
    if (capacity > 0 || (capacity == 0 && limited == program->pair_count)) return true;
    tempra_fail(error, TEMPRA_ERROR_INPUT,
                "capacity must be a whole number from 1 up, not %" PRId64, capacity);
    return limited < program->pair_count &&
           tempra_append(error, "\n  it is the most entries that %s can hold",
                         program->labels[program->pairs[limited].input]);
}

static int32_t size_count(const TempraProgram *program) {
    int32_t count = 0;
    for (int32_t n = 0; n < program->pair_count; n++)
        count += program->inputs[program->pairs[n].input].rank;
    return count;
}

static bool initialize(TempraState *state, TempraEngine *engine, TempraError *error) {
    const TempraProgram *program = engine->program;
    int32_t sizes = size_count(program);
    TRY(state->context = tempra_new_context(engine, error));
    TRY(state->shapes = tempra_calloc(error, 2 * sizes, sizeof(int64_t)));
    int64_t *shape = state->shapes;
    for (const TempraPair *pair = program->pairs; state->count < program->pair_count; pair++) {
        const TempraPort *port = &program->inputs[pair->input];
        state->tensors[state->count++] =
            (TempraKept){.pair = pair, .port = port, .shape = shape, .next_shape = shape + sizes};
        shape += port->rank;
    }
    return true;
}

static TempraState *new_state(TempraEngine *engine, int64_t capacity, TempraError *error) {
    size_t size = sizeof(TempraState) + engine->program->pair_count * sizeof(TempraKept);
    TempraState *state = tempra_calloc(error, 1, size);
    if (!state) return NULL;
    atomic_init(&state->references, 1);
    state->capacity = capacity;
    if (initialize(state, engine, error)) return state;
    tempra_destroy_state(state);
    return NULL;
}

TempraStatus tempra_create_state(TempraEngine *engine, int64_t capacity, TempraState **state,
                                 TempraError *error) {
    if (state) *state = NULL;
    if (!engine || !state) return tempra_null_argument(__func__, error);
    const TempraProgram *program = engine->program;
    TempraError failure;
    if (program->why_no_state)
        tempra_fail(&failure, TEMPRA_ERROR_INPUT, "%s", program->why_no_state);
    else if (check_capacity(program, capacity, &failure))
        *state = new_state(engine, capacity, &failure);
    return tempra_finish(*state != NULL, &failure, error);
}

void tempra_destroy_state(TempraState *state) {
    if (!state || atomic_fetch_sub(&state->references, 1) > 1) return;
    TempraContext *context = state->context;
    if (context && context->driver->enter(context->engine, &context->error)) {
        tempra_wait_for_state(context, state);
        for (int32_t n = 0; n < state->count; n++) {
            tempra_release(context, &state->tensors[n].current);
            tempra_release(context, &state->tensors[n].spare);
        }
        context->driver->leave(context->engine);
    }
    tempra_destroy_context(context);
    free(state->shapes);
    free(state);
}

/* The stream of the last run may be gone by now, so this waits for the whole device. */
bool tempra_wait_for_state(TempraContext *context, TempraState *state) {
    TRY(!state->is_busy || context->driver->wait_for_device(context));
    state->is_busy = false;
    return true;
}

void tempra_commit_state(TempraState *state) {
    for (TempraKept *tensor = state->tensors; tensor < state->tensors + state->count; tensor++) {
        memcpy(tensor->shape, tensor->next_shape, tensor->port->rank * sizeof(int64_t));
        if (!tensor->is_in_spare) continue;
        TempraMemory old = tensor->current;
        tensor->current = tensor->spare;
        tensor->spare = old;
    }
    state->has_contents = true;
}

int64_t tempra_state_length(const TempraState *state) {
    int64_t length = 0;
    for (int32_t n = 0; state && state->has_contents && n < state->count; n++) {
        const TempraKept *tensor = &state->tensors[n];
        if (tensor->pair->is_cache && tensor->shape[tensor->pair->axis] > length)
            length = tensor->shape[tensor->pair->axis];
    }
    return length;
}

void tempra_reset_state(TempraState *state) {
    if (state) state->has_contents = false;
}

static bool check_truncation(const TempraState *state, int64_t length) {
    TempraContext *context = state->context;
    int64_t whole = tempra_state_length(state);
    if (length < 0 || length > whole) {
        return tempra_fail(&context->error, TEMPRA_ERROR_INPUT,
                           "cannot cut a state of length %" PRId64 " to %" PRId64, whole, length);
    }
    for (int32_t n = 0; length < whole && n < state->count; n++) {
        const TempraPair *pair = state->tensors[n].pair;
        if (pair->axis >= 0 && (!pair->is_cache || state->tensors[n].shape[pair->axis] == whole))
            continue;
        return tempra_fail(&context->error, TEMPRA_ERROR_INPUT,
                           "the state cannot be cut back, since %s has no entry for each step\n"
                           "  keep a copy of the state from the earlier step, or reset it",
                           context->program->labels[pair->input]);
    }
    return true;
}

/* A cache that is not updated in place has no gaps in memory, so its rows move closer together. */
static bool copy_to_next_shape(TempraContext *context, TempraKept *tensor) {
    int32_t axis = tensor->pair->axis, inner_rank = tensor->port->rank - axis;
    TRY(tempra_reserve(context, &tensor->spare, tensor->current.bytes, false, "the state"));
    int64_t rows = tempra_bytes_of(TEMPRA_TYPE_UINT8, axis, tensor->shape);
    int64_t before = tempra_bytes_of(tensor->port->type, inner_rank, tensor->shape + axis);
    int64_t after = tempra_bytes_of(tensor->port->type, inner_rank, tensor->next_shape + axis);
    TempraCopy copy = {tensor->spare.address, tensor->current.address, after, rows, after, before};
    return rows == 0 || after == 0 || context->driver->copy(context, copy);
}

static bool shorten(TempraState *state, int64_t length) {
    TempraContext *context = state->context;
    for (TempraKept *tensor = state->tensors; tensor < state->tensors + state->count; tensor++) {
        const TempraPair *pair = tensor->pair;
        memcpy(tensor->next_shape, tensor->shape, tensor->port->rank * sizeof(int64_t));
        if (pair->is_cache) tensor->next_shape[pair->axis] = length;
        tensor->is_in_spare = pair->is_cache && pair->updated_axis < 0;
        if (tensor->is_in_spare)
            TRY(tempra_wait_for_state(context, state) && copy_to_next_shape(context, tensor));
    }
    TRY(tempra_wait(context));
    tempra_commit_state(state);
    return true;
}

TempraStatus tempra_truncate_state(TempraState *state, int64_t length, TempraError *error) {
    if (!state) return tempra_null_argument(__func__, error);
    if (length == tempra_state_length(state)) return TEMPRA_OK;
    TempraContext *context = state->context;
    bool is_done =
        check_truncation(state, length) && context->driver->enter(context->engine, &context->error);
    if (is_done) {
        is_done = shorten(state, length);
        context->driver->leave(context->engine);
    }
    return tempra_finish(is_done, &context->error, error);
}

static bool copy_contents(TempraState *target, TempraState *source) {
    TempraContext *context = source->context;
    TRY(tempra_wait_for_state(context, source));
    for (int32_t n = 0; source->has_contents && n < source->count; n++) {
        const TempraKept *old = &source->tensors[n];
        TempraKept *twin = &target->tensors[n];
        memcpy(twin->shape, old->shape, old->port->rank * sizeof(int64_t));
        TRY(tempra_allocate(context, &twin->current, old->current.bytes, false, "the state"));
        TRY(tempra_copy(context, twin->current.address, old->current.address, old->current.bytes));
    }
    target->has_contents = source->has_contents;
    return tempra_wait(context);
}

TempraStatus tempra_copy_state(TempraState *state, TempraState **copy, TempraError *error) {
    if (copy) *copy = NULL;
    if (!state || !copy) return tempra_null_argument(__func__, error);
    TempraContext *context = state->context;
    TempraState *twin = new_state(context->engine, state->capacity, &context->error);
    bool is_done = twin && context->driver->enter(context->engine, &context->error);
    if (is_done) {
        is_done = copy_contents(twin, state);
        context->driver->leave(context->engine);
    }
    if (is_done) *copy = twin;
    else tempra_destroy_state(twin);
    return tempra_finish(is_done, &context->error, error);
}

TempraStatus tempra_set_state(TempraContext *context, TempraState *state, TempraError *error) {
    if (!context) return tempra_null_argument(__func__, error);
    if (state && state->context->engine != context->engine) {
        tempra_fail(&context->error, TEMPRA_ERROR_INPUT, "the state is another engine's");
        return tempra_finish(false, &context->error, error);
    }
    if (state == context->state) return TEMPRA_OK;
    const TempraProgram *program = context->program;
    for (int32_t n = 0; n < program->pair_count; n++)
        context->bindings[program->pairs[n].input].is_set = false;
    if (state) atomic_fetch_add(&state->references, 1);
    tempra_destroy_state(context->state);
    context->state = state;
    context->ready = NULL;
    context->has_results = false;
    return TEMPRA_OK;
}
