/* Checking the weights file, and preparing the weights as the kernels read them. */
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime.h"

static bool is_not_ours(const char *path, TempraError *error) {
    return tempra_fail(error, TEMPRA_ERROR_FILE,
                       "%s: the weights are damaged, or are those of another export\n"
                       "  use the weights.bin that was exported with this library",
                       path);
}

static bool map_file(TempraEngine *engine, int file, int64_t bytes) {
    void *address = mmap(NULL, (size_t)bytes, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file, 0);
    if (address != MAP_FAILED) engine->file = (TempraMemory){address, bytes, true};
    return address != MAP_FAILED;
}

bool tempra_map_weights(TempraEngine *engine, const TempraModel *model, const char *path,
                        TempraError *error) {
    int64_t bytes = model->weights_bytes;
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat facts;
    bool is_readable = file >= 0 && fstat(file, &facts) == 0 &&
                       (facts.st_size != bytes || map_file(engine, file, bytes));
    if (!is_readable) {
        const char *reason = strerror(errno);
        tempra_fail(error, TEMPRA_ERROR_FILE, "%s: cannot read the weights: %s", path, reason);
    }
    if (file >= 0) close(file);
    TRY(is_readable);
    const char *data = engine->file.address;
    return (data && tempra_checksum(data, bytes) == model->weights_checksum) ||
           is_not_ours(path, error);
}

void tempra_unmap_weights(TempraEngine *engine) {
    if (engine->file.address) munmap(engine->file.address, (size_t)engine->file.bytes);
    engine->file = (TempraMemory){0};
}

/* Gives a buffer its address, and its contents if the file has them. */
static bool place(TempraContext *context, int32_t number, TempraMemory *temporaries) {
    TempraEngine *engine = context->engine;
    const TempraBuffer *buffer = &context->program->buffers[number];
    char **address = &engine->addresses[number];
    if (*address || buffer->storage == TEMPRA_PERSISTENT) return true;
    if (buffer->storage == TEMPRA_MAPPED) {
        *address = engine->file.address + buffer->file_offset;
        return true;
    }
    if (buffer->storage == TEMPRA_TEMPORARY) {
        TRY(tempra_allocate(context, &temporaries[number], buffer->bytes, false, "the weights"));
        *address = temporaries[number].address;
    } else {
        *address = engine->resident.address + buffer->offset;
    }
    return buffer->file_offset < 0 ||
           tempra_copy(context, *address, engine->file.address + buffer->file_offset,
                       buffer->bytes);
}

static bool prepare(TempraContext *context, TempraMemory *temporaries) {
    const TempraProgram *program = context->program;
    TRY(tempra_allocate(context, &context->engine->resident, program->resident_bytes, false,
                        "the prepared weights"));
    for (int32_t n = 0; n < program->buffer_count; n++)
        if (program->buffers[n].storage != TEMPRA_TEMPORARY) TRY(place(context, n, temporaries));

    for (int32_t n = program->stage_count - program->preparing_count; n < program->stage_count;
         n++) {
        const TempraStage *stage = &program->stages[n];
        for (int32_t at = 0; at < stage->buffer_count; at++)
            TRY(place(context, stage->buffers[at], temporaries));
        TempraPlan *plan = tempra_find_plan(context, n, 1);
        TRY(plan && tempra_start(context, plan, context->addresses));
        for (int32_t at = 0; at < stage->buffer_count; at++) {
            int32_t number = stage->buffers[at];
            if (program->buffers[number].last_stage == n)
                tempra_release(context, &temporaries[number]);
        }
    }
    return tempra_wait(context);
}

/* Afterwards the engine has its own copy of all that it reads, whatever happens to the file. */
bool tempra_prepare_weights(TempraContext *context) {
    int32_t count = context->program->buffer_count;
    TempraMemory *temporaries = tempra_calloc(&context->error, count, sizeof *temporaries);
    TRY(temporaries);
    bool is_done = prepare(context, temporaries);
    for (int32_t n = 0; n < count; n++) tempra_release(context, &temporaries[n]);
    free(temporaries);
    tempra_unmap_weights(context->engine);
    return is_done;
}
