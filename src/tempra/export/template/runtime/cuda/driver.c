/* A GPU: its kernels, memory and streams. */
#include <stdio.h>

#include "gpu.h"

typedef struct {
    void *own_stream;
    bool is_busy; /* Work may be queued on the context's stream. */
} GpuContext;

static bool accepts(const TempraProgram *program, int32_t ordinal, TempraError *error) {
    int count, device, major, minor;
    TRY(tempra_open_cuda(error) && CUDA(error, cuDeviceGetCount, &count));
    if (ordinal >= count) {
        return tempra_fail(error, TEMPRA_ERROR_DEVICE,
                           "there is no cuda:%d: this process sees %d GPU(s)", ordinal, count);
    }
    TRY(CUDA(error, cuDeviceGet, &device, ordinal));
    TRY(CUDA(error, cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
             device));
    TRY(CUDA(error, cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
             device));
    char name[32];
    size_t length = (size_t)snprintf(name, sizeof name, "sm_%d%d", major, minor);
    /* A target may end in "a", for the features that only this card has. */
    return (strcspn(program->target, "a") == length &&
            strncmp(name, program->target, length) == 0) ||
           tempra_fail(error, TEMPRA_ERROR_DEVICE, "cuda:%d is %s", ordinal, name);
}

static bool enter(const TempraEngine *engine, TempraError *error) {
    return CUDA(error, cuCtxPushCurrent_v2, ((GpuEngine *)engine->driver_data)->context);
}

static void leave(const TempraEngine *engine) {
    void *popped;
    tempra_cuda.cuCtxPopCurrent_v2(&popped);
}

static bool load_kernels(const TempraProgram *program, GpuKernel *loaded, TempraError *error) {
    for (int32_t n = 0; n < program->kernel_count; n++) {
        const TempraKernel *kernel = &program->kernels[n];
        TRY(CUDA(error, cuModuleLoadData, &loaded[n].module, kernel->binary));
        TRY(CUDA(error, cuModuleGetFunction, &loaded[n].function, loaded[n].module, kernel->name));
        TRY(CUDA(error, cuFuncSetAttribute, loaded[n].function,
                 CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel->shared_bytes));
    }
    return true;
}

static bool open_engine(TempraEngine *engine, TempraError *error) {
    size_t size = sizeof(GpuEngine) + engine->program->kernel_count * sizeof(GpuKernel);
    GpuEngine *own = engine->driver_data = tempra_calloc(error, 1, size);
    TRY(own && CUDA(error, cuDeviceGet, &own->device, engine->ordinal));
    TRY(CUDA(error, cuDevicePrimaryCtxRetain, &own->context, own->device) && enter(engine, error));
    bool is_loaded = load_kernels(engine->program, own->kernels, error);
    leave(engine);
    return is_loaded;
}

static void close_engine(TempraEngine *engine) {
    GpuEngine *own = engine->driver_data;
    TempraError ignored;
    if (own->context && enter(engine, &ignored)) {
        for (int32_t n = 0; n < engine->program->kernel_count; n++)
            if (own->kernels[n].module) tempra_cuda.cuModuleUnload(own->kernels[n].module);
        leave(engine);
    }
    if (own->context) tempra_cuda.cuDevicePrimaryCtxRelease_v2(own->device);
    free(own);
}

/* The stream waits for the default stream, where a plain cudaMemcpy may still be filling inputs. */
static bool attach(TempraContext *context) {
    GpuContext *own = context->driver_data = tempra_calloc(&context->error, 1, sizeof *own);
    TRY(own && CUDA(&context->error, cuStreamCreate, &own->own_stream, 0));
    context->stream = own->own_stream;
    return true;
}

static void detach(TempraContext *context) {
    GpuContext *own = context->driver_data;
    if (own->own_stream) tempra_cuda.cuStreamDestroy_v2(own->own_stream);
    free(own);
}

/* Host memory is pinned, so that kernels can write to it and copies need no staging. */
static void *allocate(int64_t bytes, bool is_on_host) {
    void *address;
    unsigned flags = CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE;
    int status = is_on_host ? tempra_cuda.cuMemHostAlloc(&address, (size_t)bytes, flags)
                            : tempra_cuda.cuMemAlloc_v2(&address, (size_t)bytes);
    return status == 0 ? address : NULL;
}

static void release(TempraMemory memory) {
    (memory.is_on_host ? tempra_cuda.cuMemFreeHost : tempra_cuda.cuMemFree_v2)(memory.address);
}

static bool locate(TempraContext *context, const void *address, bool *is_on_host) {
    int type = 0, ordinal = 0;
    int attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    void *results[] = {&type, &ordinal};
    TRY(CUDA(&context->error, cuPointerGetAttributes, 2, attributes, results, address));
    *is_on_host = type != CU_MEMORYTYPE_DEVICE;
    return *is_on_host || ordinal == context->engine->ordinal ||
           tempra_fail(&context->error, TEMPRA_ERROR_INPUT,
                       "the memory at %p is on cuda:%d, not on the engine's device, %s", address,
                       ordinal, context->engine->device);
}

static bool note_capture(TempraContext *context, void *const *stream) {
    int status = 0;
    TRY(!stream || CUDA(&context->error, cuStreamIsCapturing, *stream, &status));
    context->is_capturing = status != 0;
    if (context->is_capturing && context->program->script) {
        return tempra_fail(&context->error, TEMPRA_ERROR_INPUT,
                           "a CUDA graph cannot capture a model whose host code reads its data");
    }
    if (context->is_capturing && context->state) {
        return tempra_fail(
            &context->error, TEMPRA_ERROR_INPUT,
            "a CUDA graph cannot capture a run with a state, since each is different");
    }
    context->was_captured |= context->is_capturing;
    return true;
}

static bool wait_for_device(TempraContext *context) {
    return tempra_check_cuda(&context->error, "cuCtxSynchronize", tempra_cuda.cuCtxSynchronize());
}

/* Runs share the arena, so work on another stream must end first. That stream may be gone. */
static bool use_stream(TempraContext *context, void *const *stream) {
    GpuContext *own = context->driver_data;
    TRY(note_capture(context, stream));
    void *wanted = stream ? *stream : own->own_stream;
    bool must_wait = own->is_busy && wanted != context->stream && !context->is_capturing;
    context->stream = wanted;
    own->is_busy = true;
    return !must_wait || wait_for_device(context);
}

static bool copy_rows(TempraContext *context, TempraCopy copy) {
    ((GpuContext *)context->driver_data)->is_busy = true;
    if (copy.count == 1) {
        return CUDA(&context->error, cuMemcpyAsync, copy.target, copy.source, (size_t)copy.bytes,
                    context->stream);
    }
    CuCopy2D rows = {
        {.memory_type = CU_MEMORYTYPE_DEVICE, .device = copy.source, .pitch = copy.source_step},
        {.memory_type = CU_MEMORYTYPE_DEVICE, .device = copy.target, .pitch = copy.target_step},
        copy.bytes,
        copy.count,
    };
    return CUDA(&context->error, cuMemcpy2DAsync_v2, &rows, context->stream);
}

static bool clear(TempraContext *context, TempraMemory memory) {
    ((GpuContext *)context->driver_data)->is_busy = true;
    return CUDA(&context->error, cuMemsetD8Async, memory.address, 0, (size_t)memory.bytes,
                context->stream);
}

static bool start(TempraContext *context, TempraPlan *plan, const int64_t *addresses) {
    ((GpuContext *)context->driver_data)->is_busy = true;
    return tempra_launch_plan(context, plan, addresses);
}

static bool wait_for_work(TempraContext *context, TempraError *error) {
    GpuContext *own = context->driver_data;
    TRY(!own->is_busy || CUDA(error, cuStreamSynchronize, context->stream));
    own->is_busy = false;
    return true;
}

const TempraDriver tempra_cuda_driver = {
    .kind = "cuda",
    .accepts = accepts,
    .open = open_engine,
    .close = close_engine,
    .enter = enter,
    .leave = leave,
    .attach = attach,
    .detach = detach,
    .allocate = allocate,
    .release = release,
    .locate = locate,
    .use_stream = use_stream,
    .copy = copy_rows,
    .clear = clear,
    .start = start,
    .forget = tempra_forget_graph,
    .wait = wait_for_work,
    .wait_for_device = wait_for_device,
};
