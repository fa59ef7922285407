/* Repeats a matrix along its first axis, on either device, by way of its workspace. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "tempra_plugin.h"

#ifndef ABI
#define ABI TEMPRA_PLUGIN_ABI
#endif

static const char *create(const TempraField *fields, int32_t count, void **state) {
    if (count != 1 || fields[0].type != TEMPRA_FIELD_INT32) return "it needs the integer `times`";
    int32_t *times = *state = malloc(sizeof(int32_t));
    *times = *(const int32_t *)fields[0].data;
    return NULL;
}

static const char *describe(void *state, const TempraTensors *t, TempraCombine combine) {
    if (t->inputs[0].rank != 2 || t->inputs[0].type != TEMPRA_FLOAT) return "it takes a matrix";
    t->outputs[0] = t->inputs[0];
    t->outputs[0].shape[0] = combine(TEMPRA_PROD, t->inputs[0].shape[0], *(int32_t *)state);
    return NULL;
}

static int64_t input_bytes(void *state, const TempraTensors *t) {
    return 4 * t->inputs[0].shape[0] * t->inputs[0].shape[1];
}

static int copy(void *target, const void *source, size_t size, int32_t device, void *stream) {
    if (device == TEMPRA_CPU) return !memcpy(target, source, size);
    int (*queue)(void *, const void *, size_t, void *);
    *(void **)&queue = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemcpyAsync");
    return queue(target, source, size, stream);
}

static const char *enqueue(void *state, const TempraTensors *t, void *workspace, int32_t device,
                           void *stream) {
    if (t->inputs[0].shape[0] == 13) return "thirteen rows are unlucky";
    int64_t size = input_bytes(state, t);
    int failed = copy(workspace, t->inputs[0].data, size, device, stream);
    for (int32_t n = 0; n < *(int32_t *)state; n++)
        failed |= copy((char *)t->outputs[0].data + n * size, workspace, size, device, stream);
    return failed ? "a copy failed" : NULL;
}

static const char *const field_names[] = {"times", NULL};
static const TempraPlugin repeated = {
    ABI, TEMPRA_CPU | TEMPRA_CUDA, 1, "Repeated", "2", "c", field_names,
    create, free, describe, input_bytes, enqueue,
};

const TempraPlugin *const *tempra_plugins(void) {
    static const TempraPlugin *const all[] = {&repeated, NULL};
    return all;
}
