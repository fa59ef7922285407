/* The part of CUDA's driver API that the runtime uses, so that building needs no CUDA toolkit.
 * The structures and constants mirror cuda.h. Handles and device addresses are plain pointers.
 */
#ifndef TEMPRA_CUDA_API_H
#define TEMPRA_CUDA_API_H

#include "../runtime.h"

enum {
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
    CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC = 1,
    CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC = 1,
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
    CU_MEMHOSTALLOC_PORTABLE = 1,
    CU_MEMHOSTALLOC_DEVICEMAP = 2,
    CU_MEMORYTYPE_DEVICE = 2,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    CU_TENSOR_MAP_DATA_TYPE_UINT8 = 0,
    CU_TENSOR_MAP_DATA_TYPE_UINT16 = 1,
    CU_TENSOR_MAP_DATA_TYPE_UINT32 = 2,
    CU_TENSOR_MAP_DATA_TYPE_UINT64 = 4,
    CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2,
};

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
} CuGeometry;

typedef struct {
    int id;
    _Alignas(8) int value[16];
} CuLaunchAttribute;

typedef struct {
    CuGeometry geometry;
    void *stream;
    CuLaunchAttribute *attributes;
    unsigned attribute_count;
} CuLaunchConfig;

typedef struct {
    void *function;
    CuGeometry geometry;
    void **parameters, **extra;
    void *kernel, *context;
} CuKernelNode;

typedef struct {
    unsigned char from_port, to_port, type, reserved[5];
} CuGraphEdge;

typedef struct {
    _Alignas(128) uint64_t opaque[16];
} CuTensorMap;

typedef struct {
    size_t x, y;
    int memory_type;
    const void *host, *device, *array;
    size_t pitch;
} CuCopySide;

typedef struct {
    CuCopySide source, target;
    size_t width, height;
} CuCopy2D;

#define CUDA_FUNCTIONS(F) \
    F(cuInit, unsigned) \
    F(cuDriverGetVersion, int *) \
    F(cuGetErrorName, int, const char **) \
    F(cuDeviceGetCount, int *) \
    F(cuDeviceGet, int *, int) \
    F(cuDeviceGetAttribute, int *, int, int) \
    F(cuDevicePrimaryCtxRetain, void **, int) \
    F(cuDevicePrimaryCtxRelease_v2, int) \
    F(cuCtxPushCurrent_v2, void *) \
    F(cuCtxPopCurrent_v2, void **) \
    F(cuCtxSynchronize, void) \
    F(cuModuleLoadData, void **, const void *) \
    F(cuModuleGetFunction, void **, void *, const char *) \
    F(cuModuleUnload, void *) \
    F(cuFuncSetAttribute, void *, int, int) \
    F(cuMemAlloc_v2, void **, size_t) \
    F(cuMemFree_v2, void *) \
    F(cuMemHostAlloc, void **, size_t, unsigned) \
    F(cuMemFreeHost, void *) \
    F(cuPointerGetAttributes, unsigned, int *, void **, const void *) \
    F(cuMemcpyAsync, void *, const void *, size_t, void *) \
    F(cuMemcpy2DAsync_v2, const CuCopy2D *, void *) \
    F(cuMemsetD8Async, void *, unsigned char, size_t, void *) \
    F(cuStreamCreate, void **, unsigned) \
    F(cuStreamDestroy_v2, void *) \
    F(cuStreamSynchronize, void *) \
    F(cuStreamIsCapturing, void *, int *) \
    F(cuLaunchKernelEx, const CuLaunchConfig *, void *, void **, void **) \
    F(cuTensorMapEncodeTiled, CuTensorMap *, int, uint32_t, void *, const uint64_t *, \
      const uint64_t *, const uint32_t *, const uint32_t *, int, int, int, int) \
    F(cuGraphCreate, void **, unsigned) \
    F(cuGraphDestroy, void *) \
    F(cuGraphAddKernelNode_v2, void **, void *, void *const *, size_t, const CuKernelNode *) \
    F(cuGraphInstantiateWithFlags, void **, void *, unsigned long long) \
    F(cuGraphExecKernelNodeSetParams_v2, void *, void *, const CuKernelNode *) \
    F(cuGraphExecDestroy, void *) \
    F(cuGraphLaunch, void *, void *)

typedef struct {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
    CUDA_FUNCTIONS(DECLARE)
#undef DECLARE
    /* NULL before CUDA 12.3, whose graphs cannot overlap kernels. */
    int (*cuGraphAddDependencies_v2)(void *, void *const *, void *const *, const CuGraphEdge *,
                                     size_t);
} CudaApi;

extern CudaApi tempra_cuda;

bool tempra_open_cuda(TempraError *error);
bool tempra_check_cuda(TempraError *error, const char *function, int status);

#define CUDA(error, name, ...) tempra_check_cuda(error, #name, tempra_cuda.name(__VA_ARGS__))

#endif
