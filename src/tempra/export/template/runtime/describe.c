/* What an engine says about itself. */
#include "runtime.h"

const char *tempra_device(const TempraEngine *engine) { return engine ? engine->device : ""; }

const char *tempra_target(const TempraEngine *engine) {
    return engine ? engine->program->target : "";
}

int32_t tempra_input_count(const TempraEngine *engine) {
    return engine ? engine->program->input_count : 0;
}

int32_t tempra_output_count(const TempraEngine *engine) {
    return engine ? engine->program->output_count : 0;
}

const TempraPort *tempra_input(const TempraEngine *engine, int32_t index) {
    return index >= 0 && index < tempra_input_count(engine) ? &engine->program->inputs[index]
                                                            : NULL;
}

const TempraPort *tempra_output(const TempraEngine *engine, int32_t index) {
    bool exists = index >= 0 && index < tempra_output_count(engine);
    return exists ? &engine->program->outputs[index] : NULL;
}

static TempraStatus find(const char *kind, int32_t count, const TempraPort *ports, const char *name,
                         int32_t *index, TempraError *error) {
    for (*index = 0; *index < count; ++*index)
        if (strcmp(ports[*index].name, name) == 0) return TEMPRA_OK;
    *index = -1;
    TempraError failure;
    tempra_fail(&failure, TEMPRA_ERROR_INPUT, "the model has no %s '%s'", kind, name);
    for (int32_t n = 0; n < count; n++)
        tempra_append(&failure, "%s'%s'", n ? ", " : "\n  choose from ", ports[n].name);
    return tempra_finish(false, &failure, error);
}

TempraStatus tempra_find_input(const TempraEngine *engine, const char *name, int32_t *index,
                               TempraError *error) {
    if (!engine || !name || !index) return tempra_null_argument(__func__, error);
    const TempraProgram *program = engine->program;
    return find("input", program->input_count, program->inputs, name, index, error);
}

TempraStatus tempra_find_output(const TempraEngine *engine, const char *name, int32_t *index,
                                TempraError *error) {
    if (!engine || !name || !index) return tempra_null_argument(__func__, error);
    const TempraProgram *program = engine->program;
    return find("output", program->output_count, program->outputs, name, index, error);
}

static int64_t context_bytes(const TempraEngine *engine, int32_t profile) {
    int64_t for_one = engine->program->summaries[profile].profile_device_memory_size_in_bytes;
    return for_one + (engine->threads - 1) * engine->program->bytes_per_thread[profile];
}

TempraStatus tempra_summarize(const TempraEngine *engine, int32_t profile, TempraSummary *summary,
                              TempraError *error) {
    if (!engine || !summary) return tempra_null_argument(__func__, error);
    const TempraProgram *program = engine->program;
    TempraError failure;
    if (!tempra_check_index("profile", profile, program->profile_count, &failure))
        return tempra_finish(false, &failure, error);

    *summary = program->summaries[profile];
    int64_t own = context_bytes(engine, profile), most = summary->device_memory_size_in_bytes;
    for (int32_t n = 0; most && n < program->profile_count; n++)
        if (context_bytes(engine, n) > most) most = context_bytes(engine, n);
    summary->device_memory_size_in_bytes = summary->device_memory_size_v2_in_bytes = most;
    summary->profile_device_memory_size_in_bytes = own;
    summary->profile_device_memory_size_v2_in_bytes = own;
    return TEMPRA_OK;
}
