/* Opening NVIDIA's driver at run time, so that the library also loads where there is none. */
#include "api.h"

#include <dlfcn.h>
#include <pthread.h>

#define OLDEST_VERSION 12020

CudaApi tempra_cuda;
static void *library;
static const char *missing_function;

static void *find(const char *name) {
    void *function = dlsym(library, name);
    if (!function) missing_function = name;
    return function;
}

static void load(void) {
    if (!(library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL))) return;
#define FIND(name, ...) *(void **)&tempra_cuda.name = find(#name);
    CUDA_FUNCTIONS(FIND)
    *(void **)&tempra_cuda.cuGraphAddDependencies_v2 = dlsym(library, "cuGraphAddDependencies_v2");
}

bool tempra_open_cuda(TempraError *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (!library)
        return tempra_fail(error, TEMPRA_ERROR_DEVICE,
                           "NVIDIA's driver (libcuda) is not installed");
    int version = 0;
    if (tempra_cuda.cuDriverGetVersion) tempra_cuda.cuDriverGetVersion(&version);
    if (version < OLDEST_VERSION) {
        return tempra_fail(error, TEMPRA_ERROR_DEVICE,
                           "NVIDIA's driver is for CUDA %d.%d, and 12.2 (driver 535) is the oldest "
                           "that works",
                           version / 1000, version % 1000 / 10);
    }
    if (missing_function)
        return tempra_fail(error, TEMPRA_ERROR_DEVICE, "NVIDIA's driver lacks %s",
                           missing_function);
    return CUDA(error, cuInit, 0);
}

bool tempra_check_cuda(TempraError *error, const char *function, int status) {
    if (status == 0) return true;
    const char *name = NULL;
    tempra_cuda.cuGetErrorName(status, &name);
    return tempra_fail(error, TEMPRA_ERROR_DEVICE, "the GPU's driver failed in %s: %s", function,
                       name ? name : "an unknown error");
}
