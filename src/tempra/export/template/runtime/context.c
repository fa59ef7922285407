/* Creating and destroying contexts. */
#include "runtime.h"
#include "script/script.h"

static bool allocate_tables(TempraContext *context) {
    const TempraProgram *program = context->program;
    TempraError *error = &context->error;
    int32_t inputs = program->input_count, ports = inputs + program->output_count;
    int32_t symbols = program->symbol_count;
    int32_t output_sizes = tempra_total_rank(program->output_count, program->outputs);
    TRY(context->bindings = tempra_calloc(error, ports, sizeof(TempraBinding)));
    for (int32_t n = 0; n < inputs; n++) {
        int32_t rank = program->inputs[n].rank;
        TRY(context->bindings[n].shape = tempra_calloc(error, rank, sizeof(int64_t)));
    }
    TRY(context->addresses = tempra_calloc(error, ports, sizeof(int64_t)));
    TRY(context->inferred_shapes = tempra_calloc(error, output_sizes, sizeof(int64_t)));
    TRY(context->symbols = tempra_calloc(error, symbols, sizeof(int64_t)));
    TRY(context->bound = tempra_calloc(error, symbols, sizeof(int32_t)));
    TRY(context->is_bound = tempra_calloc(error, symbols, sizeof(bool)));
    TRY(context->plans = tempra_calloc(error, program->stage_count, sizeof(TempraPlan *)));
    TRY(context->slots = tempra_calloc(error, program->slot_count, sizeof(TempraValue *)));
    return true;
}

static bool allocate_buffers(TempraContext *context) {
    const TempraProgram *program = context->program;
    int64_t status_bytes = (2 + program->fault_count) * (int64_t)sizeof(int64_t);
    TRY(tempra_allocate(context, &context->status, status_bytes, true, "the status"));
    memset(context->status.address, 0, (size_t)status_bytes);
    if (program->persistent_bytes == 0) return true;

    TRY(tempra_allocate(context, &context->persistent, program->persistent_bytes, false,
                        "the kernels' counters"));
    return context->driver->clear(context, context->persistent) && tempra_wait(context);
}

TempraContext *tempra_new_context(TempraEngine *engine, TempraError *error) {
    TempraContext *context = tempra_calloc(error, 1, sizeof *context);
    if (!context) return NULL;
    atomic_fetch_add(&engine->references, 1);
    context->engine = engine;
    context->program = engine->program;
    context->driver = engine->driver;

    bool is_made = allocate_tables(context) && engine->driver->enter(engine, &context->error);
    if (is_made) {
        is_made = engine->driver->attach(context) && allocate_buffers(context) &&
                  tempra_seed_generators(context) && tempra_create_plugins(context);
        engine->driver->leave(engine);
    }
    if (is_made) return context;
    *error = context->error;
    tempra_destroy_context(context);
    return NULL;
}

TempraStatus tempra_create_context(TempraEngine *engine, TempraContext **context,
                                   TempraError *error) {
    if (context) *context = NULL;
    if (!engine || !context) return tempra_null_argument(__func__, error);
    TempraError failure;
    *context = tempra_new_context(engine, &failure);
    return tempra_finish(*context != NULL, &failure, error);
}

static void release_device(TempraContext *context, int32_t ports) {
    context->driver->use_stream(context, NULL); /* The caller's stream may be gone by now. */
    tempra_destroy_plugins(context);
    tempra_drop_plans(context);
    tempra_release_blocks(context);
    for (int32_t n = 0; n < ports; n++) {
        tempra_release(context, &context->bindings[n].staging);
        tempra_release(context, &context->bindings[n].kept);
        tempra_release(context, &context->bindings[n].spare);
    }
    tempra_release(context, &context->arena);
    tempra_release(context, &context->persistent);
    tempra_release(context, &context->status);
    context->driver->detach(context);
}

void tempra_destroy_context(TempraContext *context) {
    if (!context) return;
    int32_t ports = context->program->input_count + context->program->output_count;
    if (context->driver_data && context->driver->enter(context->engine, &context->error)) {
        release_device(context, ports);
        context->driver->leave(context->engine);
    }
    for (int32_t n = 0; context->bindings && n < ports; n++) free(context->bindings[n].shape);
    free(context->bindings);
    free(context->addresses);
    free(context->inferred_shapes);
    free(context->symbols);
    free(context->bound);
    free(context->is_bound);
    free(context->plans);
    free(context->slots);
    free(context->generators);
    tempra_destroy_state(context->state);
    tempra_close(context->engine);
    free(context);
}
