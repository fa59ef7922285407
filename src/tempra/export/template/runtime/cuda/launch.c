/* A plan's launches: one by one the first time, since the shape may never come again, and
 * afterwards as a CUDA graph in which the inputs and outputs can be moved. A state has a new length
 * in each run, so there a plan inherits the graph of the last one, and updates the nodes that
 * differ.
 *
 * The graph is built node by node. Capturing a stream would fail whenever another thread of the
 * caller's waited for the whole GPU. A caller's own capture takes the launches one by one.
 */
#include "gpu.h"

typedef struct {
    void *graph, *executable;
    void **nodes;       /* each launch, round after round */
    int64_t *addresses; /* that the executable has now */
} GpuPlan;

typedef enum { LAUNCH, ADD_NODE, UPDATE_NODE } Action;

static int32_t port_count(const TempraPlan *plan) {
    return plan->stage->input_count + plan->stage->output_count;
}

/* The driver lists axes from the innermost, and takes no stride for that one. */
static bool encode(TempraContext *context, const int64_t *cells, const TempraTensorMap *map,
                   const int32_t *picks, CuTensorMap *encoded) {
    static const int TYPES[] = {[1] = CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                [2] = CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                [4] = CU_TENSOR_MAP_DATA_TYPE_UINT32,
                                [8] = CU_TENSOR_MAP_DATA_TYPE_UINT64};
    uint64_t shape[5], strides[5];
    uint32_t box[5], steps[] = {1, 1, 1, 1, 1};
    for (int32_t n = 0, axis = map->rank - 1; axis >= 0; n++, axis--) {
        shape[n] = (uint64_t)cells[picks[axis]];
        strides[n] = (uint64_t)(cells[picks[map->rank + axis]] * map->item_bytes);
        box[n] = map->box[axis];
    }
    void *start = (void *)(cells[map->base] + cells[map->offset] * map->item_bytes);
    return CUDA(&context->error, cuTensorMapEncodeTiled, encoded, TYPES[map->item_bytes],
                (uint32_t)map->rank, start, shape, strides + 1, box, steps, 0, map->swizzle,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 0);
}

static bool launch_kernel(TempraContext *context, const CuKernelNode *node, bool overlaps) {
    CuLaunchAttribute attribute = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
    CuLaunchConfig config = {node->geometry, context->stream, &attribute, overlaps};
    return CUDA(&context->error, cuLaunchKernelEx, &config, node->function, node->parameters, NULL);
}

static bool add_node(TempraContext *context, GpuPlan *own, int64_t place, const CuKernelNode *node,
                     bool overlaps) {
    void **added = &own->nodes[place], **before = place ? added - 1 : NULL;
    overlaps &= tempra_cuda.cuGraphAddDependencies_v2 != NULL;
    size_t plain_edges = before && !overlaps;
    TRY(CUDA(&context->error, cuGraphAddKernelNode_v2, added, own->graph,
             plain_edges ? before : NULL, plain_edges, node));
    CuGraphEdge edge = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                        .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    return !overlaps ||
           CUDA(&context->error, cuGraphAddDependencies_v2, own->graph, before, added, &edge, 1);
}

/* Each scalar argument is a 64-bit cell, of which a 32-bit parameter reads the low half. */
static bool perform(TempraContext *context, TempraPlan *plan, const TempraLaunch *launch,
                    int64_t place, Action action) {
    int32_t map_count = 0;
    for (int32_t n = 0; n < launch->count; n++) map_count += launch->picks[n] < 0;
    CuTensorMap maps[map_count + 1], *map = maps;
    void *parameters[launch->count + 1];
    for (int32_t n = 0; n < launch->count; n++) {
        int32_t pick = launch->picks[n];
        parameters[n] = pick < 0 ? (void *)map : &plan->cells[pick];
        if (pick < 0)
            TRY(encode(context, plan->cells, &plan->stage->maps[~pick], launch->picks + n + 1,
                       map++));
    }

    const TempraKernel *kernel = &context->program->kernels[launch->kernel];
    CuKernelNode node = {
        .function = ((GpuEngine *)context->engine->driver_data)->kernels[launch->kernel].function,
        .geometry = {.block = {(unsigned)kernel->threads, 1, 1},
                     .shared_bytes = kernel->shared_bytes},
        .parameters = parameters,
    };
    for (int axis = 0; axis < 3; axis++) /* The driver refuses a grid that is too large. */
        node.geometry.grid[axis] = launch->blocks[axis] > INT32_MAX ? 0 : launch->blocks[axis];

    GpuPlan *own = plan->driver_data;
    const TempraLaunch *before = &plan->launches[place ? (place - 1) % plan->launch_count : 0];
    bool overlaps = place > 0 && kernel->is_dependent_launch &&
                    context->program->kernels[before->kernel].is_dependent_launch;
    if (action == LAUNCH) return launch_kernel(context, &node, overlaps);
    if (action == ADD_NODE) return add_node(context, own, place, &node, overlaps);
    return CUDA(&context->error, cuGraphExecKernelNodeSetParams_v2, own->executable,
                own->nodes[place], &node);
}

/* Whether a launch differs from its node, which has the `old` addresses and the sizes of `last`. */
static bool is_stale(const TempraPlan *plan, int32_t number, const TempraPlan *last,
                     const int64_t *old) {
    const TempraLaunch *launch = &plan->launches[number];
    if (memcmp(launch->blocks, last->launches[number].blocks, sizeof launch->blocks) != 0)
        return true;
    for (int32_t n = 0; n < launch->count; n++) {
        int32_t cell = launch->picks[n];
        if (cell < 0) {
            const TempraTensorMap *map = &plan->stage->maps[~cell];
            if (plan->cells[map->offset] != last->cells[map->offset]) return true;
            cell = map->base;
        }
        if (plan->cells[cell] != (cell < port_count(plan) ? old : last->cells)[cell]) return true;
    }
    return false;
}

/* `last` is the plan that the graph was last launched for. Only UPDATE_NODE reads it. */
static bool perform_all(TempraContext *context, TempraPlan *plan, const int64_t *addresses,
                        Action action, const TempraPlan *last) {
    const GpuPlan *own = plan->driver_data;
    int64_t ports = port_count(plan), place = 0;
    for (int64_t round = 0; round < plan->rounds; round++) {
        memcpy(plan->cells, addresses + round * ports, ports * sizeof *addresses);
        for (int32_t n = 0; n < plan->launch_count; n++, place++) {
            if (action != UPDATE_NODE || is_stale(plan, n, last, own->addresses + round * ports))
                TRY(perform(context, plan, &plan->launches[n], place, action));
        }
    }
    return true;
}

/* Brings the graph up to date, and builds it first if there is none. */
static bool update_graph(TempraContext *context, TempraPlan *plan, const int64_t *addresses,
                         const TempraPlan *last) {
    GpuPlan *own = plan->driver_data;
    TempraError *error = &context->error;
    size_t bytes = plan->rounds * port_count(plan) * sizeof *addresses;
    if (!own->executable) {
        TRY(own->nodes = tempra_calloc(error, plan->rounds * plan->launch_count, sizeof(void *)));
        TRY(own->addresses = tempra_calloc(error, (int64_t)bytes, 1));
        TRY(CUDA(error, cuGraphCreate, &own->graph, 0));
        TRY(perform_all(context, plan, addresses, ADD_NODE, NULL));
        TRY(CUDA(error, cuGraphInstantiateWithFlags, &own->executable, own->graph, 0));
    } else if (last != plan || memcmp(own->addresses, addresses, bytes) != 0) {
        TRY(perform_all(context, plan, addresses, UPDATE_NODE, last));
    }
    memcpy(own->addresses, addresses, bytes);
    return true;
}

static bool has_same_kernels(const TempraPlan *plan, const TempraPlan *other) {
    if (plan->rounds != other->rounds || plan->launch_count != other->launch_count) return false;
    for (int32_t n = 0; n < plan->launch_count; n++) {
        const TempraLaunch *a = &plan->launches[n], *b = &other->launches[n];
        if (a->kernel != b->kernel || a->picks != b->picks) return false;
    }
    return true;
}

bool tempra_launch_plan(TempraContext *context, TempraPlan *plan, const int64_t *addresses) {
    TempraPlan *last = plan;
    if (!plan->driver_data && context->state && plan->next && has_same_kernels(plan, plan->next)) {
        last = plan->next;
        plan->driver_data = last->driver_data;
        last->driver_data = NULL;
    }
    bool is_new = !plan->driver_data;
    if (is_new) TRY(plan->driver_data = tempra_calloc(&context->error, 1, sizeof(GpuPlan)));
    if (is_new || context->is_capturing || plan->rounds * plan->launch_count < 2)
        return perform_all(context, plan, addresses, LAUNCH, NULL);

    if (!update_graph(context, plan, addresses, last)) {
        tempra_forget_graph(plan); /* It may be half updated. */
        return false;
    }
    void *executable = ((GpuPlan *)plan->driver_data)->executable;
    return CUDA(&context->error, cuGraphLaunch, executable, context->stream);
}

void tempra_forget_graph(TempraPlan *plan) {
    GpuPlan *own = plan->driver_data;
    if (!own) return;
    if (own->executable) tempra_cuda.cuGraphExecDestroy(own->executable);
    if (own->graph) tempra_cuda.cuGraphDestroy(own->graph);
    free(own->nodes);
    free(own->addresses);
    free(own);
    plan->driver_data = NULL;
}
