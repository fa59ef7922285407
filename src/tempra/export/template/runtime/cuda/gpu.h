/* What the GPU's driver and its launches share. */
#ifndef TEMPRA_GPU_H
#define TEMPRA_GPU_H

#include "api.h"

typedef struct {
    void *module, *function;
} GpuKernel;

typedef struct {
    int device;
    void *context; /* the primary one, which the CUDA runtime and PyTorch use too */
    GpuKernel kernels[];
} GpuEngine;

bool tempra_launch_plan(TempraContext *context, TempraPlan *plan, const int64_t *addresses);
void tempra_forget_graph(TempraPlan *plan);

#endif
