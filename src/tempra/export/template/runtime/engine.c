/* Opening and closing an engine: the choice of its program, and of its device. */
#include <stdio.h>

#include "runtime.h"
#include "script/script.h"

const char *tempra_target_name(const TempraModel *model, int32_t index) {
    for (int32_t n = 0; model && model->programs[n]; n++)
        if (n == index) return model->programs[n]->target;
    return NULL;
}

/* `kind` is NULL if any device will do. */
static bool parse_device(const char *name, const char **kind, int32_t *ordinal,
                         TempraError *error) {
    *kind = name;
    if (!name || strcmp(name, "cpu") == 0 || strcmp(name, "cuda") == 0) return true;
    int end = 0;
    if (sscanf(name, "cuda:%4" SCNd32 "%n", ordinal, &end) == 1 && !name[end] && *ordinal >= 0) {
        *kind = "cuda";
        return true;
    }
    return tempra_fail(error, TEMPRA_ERROR_INPUT,
                       "there is no device '%s'\n  choose \"cpu\", \"cuda\" or \"cuda:N\"", name);
}

static bool choose_program(TempraEngine *engine, const TempraModel *model,
                           const TempraOptions *options, TempraError *error) {
    const char *kind;
    TRY(parse_device(options->device, &kind, &engine->ordinal, error));
    tempra_fail(error, TEMPRA_ERROR_DEVICE, "the export has no target that can be used here");
    for (const TempraProgram *const *each = model->programs; *each; each++) {
        const TempraProgram *program = *each;
        TempraError reason;
        if (options->target && strcmp(options->target, program->target) != 0) {
            tempra_fail(&reason, TEMPRA_ERROR_DEVICE, "%s was asked for", options->target);
        } else if (kind && strcmp(kind, program->driver->kind) != 0) {
            tempra_fail(&reason, TEMPRA_ERROR_DEVICE, "%s was asked for", options->device);
        } else if (program->driver->accepts(program, engine->ordinal, &reason)) {
            engine->program = program;
            engine->driver = program->driver;
            const char *format = program->driver->is_host ? "%s" : "%s:%d";
            snprintf(engine->device, sizeof engine->device, format, program->driver->kind,
                     engine->ordinal);
            return true;
        }
        tempra_append(error, "; not %s, since %s", program->target, reason.message);
    }
    return tempra_append(error, "\n  export it again with --add-target for this machine");
}

/* The preparing stages run in a context, which also shows that the plugins can be created. */
static bool prepare(TempraEngine *engine, TempraError *error) {
    TempraContext *context = tempra_new_context(engine, error);
    TRY(context);
    bool is_done = engine->driver->enter(engine, &context->error);
    if (is_done) {
        is_done = tempra_prepare_weights(context);
        engine->driver->leave(engine);
    }
    tempra_finish(is_done, &context->error, error);
    tempra_destroy_context(context);
    return is_done;
}

static bool open_engine(TempraEngine *engine, const TempraModel *model, const char *weights,
                        const TempraOptions *options, TempraError *error) {
    if (strcmp(model->release, TEMPRA_RELEASE) != 0) {
        return tempra_fail(error, TEMPRA_ERROR_FILE,
                           "the model was exported by Tempra %s, but is linked with the runtime of "
                           "%s\n  export all the models of one program with the same release",
                           model->release, TEMPRA_RELEASE);
    }
    if (options->threads < 0)
        return tempra_fail(error, TEMPRA_ERROR_INPUT, "threads cannot be %d", options->threads);
    engine->threads = options->threads;
    TRY(choose_program(engine, model, options, error));
    TRY(tempra_map_weights(engine, model, weights, error));
    TRY(tempra_load_plugins(engine, options->plugins, error));
    TRY(engine->addresses = tempra_calloc(error, engine->program->buffer_count, sizeof(char *)));
    return engine->driver->open(engine, error) && prepare(engine, error);
}

TempraStatus tempra_open(const TempraModel *model, const char *weights,
                         const TempraOptions *options, TempraEngine **result, TempraError *error) {
    TempraError failure;
    if (result) *result = NULL;
    if (!model || !weights || !result) return tempra_null_argument(__func__, error);
    TempraEngine *engine = tempra_calloc(&failure, 1, sizeof *engine);
    if (!engine) return tempra_finish(false, &failure, error);
    atomic_init(&engine->references, 1);
    if (open_engine(engine, model, weights, options ? options : &(TempraOptions){0}, &failure))
        *result = engine;
    else tempra_close(engine);
    return tempra_finish(*result != NULL, &failure, error);
}

void tempra_close(TempraEngine *engine) {
    if (!engine || atomic_fetch_sub(&engine->references, 1) > 1) return;
    TempraError ignored;
    if (engine->resident.address && engine->driver->enter(engine, &ignored)) {
        engine->driver->release(engine->resident);
        engine->driver->leave(engine);
    }
    if (engine->driver_data) engine->driver->close(engine);
    tempra_unload_plugins(engine);
    tempra_unmap_weights(engine);
    free(engine->addresses);
    free(engine);
}
