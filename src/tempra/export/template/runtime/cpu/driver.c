/* Plans as jobs for the thread pool, which is the same machine code that Python runs. */
#include <pthread.h>
#include <sys/mman.h>

#include "../runtime.h"
#include "host.h"

#define HUGE_PAGE ((int64_t)1 << 21)
#define LINE_BYTES 128

/* Step and Job have the layouts that the pool's machine code reads. */
typedef struct {
    TempraCpuKernel *function;
    const int32_t *picks;
    int64_t blocks;
} Step;

typedef struct {
    int64_t threads, budget;
    const Step *steps;
    int64_t step_count;
    const int64_t *cells;
    char *workspace;
    int64_t workspace_bytes; /* for each thread */
    char *counters;
} Job;

void tempra_pool_run(const Job *job);
void tempra_pool_forget(void);

typedef struct {
    int64_t budget; /* the cores that all the runs of the process share */
} CpuEngine;

typedef struct {
    TempraMemory counters, workspace;
} CpuContext;

typedef struct {
    Job job;
    Step steps[];
} CpuPlan;

static bool accepts(const TempraProgram *program, int32_t ordinal, TempraError *error) {
    for (const char *const *feature = program->features; *feature; feature++) {
        if (!tempra_has_feature(*feature))
            return tempra_fail(error, TEMPRA_ERROR_DEVICE, "the processor lacks %s", *feature);
    }
    return true;
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, tempra_pool_forget); }

static bool open_engine(TempraEngine *engine, TempraError *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    CpuEngine *own = engine->driver_data = tempra_calloc(error, 1, sizeof *own);
    TRY(own);
    int32_t cores = tempra_usable_cores();
    if (engine->threads == 0) engine->threads = cores;
    own->budget = engine->threads > cores ? engine->threads : cores;
    return true;
}

static void close_engine(TempraEngine *engine) { free(engine->driver_data); }

static bool attach(TempraContext *context) {
    CpuContext *own = context->driver_data = tempra_calloc(&context->error, 1, sizeof *own);
    int64_t bytes = (2 + (int64_t)context->engine->threads) * LINE_BYTES;
    TRY(own && tempra_allocate(context, &own->counters, bytes, true, "the threads"));
    memset(own->counters.address, 0, (size_t)bytes);
    return true;
}

static void detach(TempraContext *context) {
    CpuContext *own = context->driver_data;
    tempra_release(context, &own->counters);
    tempra_release(context, &own->workspace);
    free(own);
}

static size_t in_huge_pages(uintptr_t bytes) { return (bytes + HUGE_PAGE - 1) & -HUGE_PAGE; }

/* Huge pages spare kernels most of their TLB misses. A large block does not come from malloc, whose
 * memory may have been used before, and then has small pages already. */
static void *allocate(int64_t bytes, bool is_on_host) {
    if (bytes < HUGE_PAGE) return aligned_alloc(ALIGNMENT, (bytes + ALIGNMENT - 1) & -ALIGNMENT);
    size_t size = in_huge_pages(bytes);
    char *mapped =
        mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return NULL;
    char *address = (char *)in_huge_pages((uintptr_t)mapped);
    if (address > mapped) munmap(mapped, address - mapped);
    munmap(address + size, mapped + HUGE_PAGE - address);
    madvise(address, size, MADV_HUGEPAGE);
    return address;
}

static void release(TempraMemory memory) {
    if (memory.bytes < HUGE_PAGE) free(memory.address);
    else munmap(memory.address, in_huge_pages(memory.bytes));
}

static bool copy_rows(TempraContext *context, TempraCopy copy) {
    for (int64_t row = 0; row < copy.count; row++) {
        memcpy((char *)copy.target + row * copy.target_step,
               (const char *)copy.source + row * copy.source_step, (size_t)copy.bytes);
    }
    return true;
}

static bool clear(TempraContext *context, TempraMemory memory) {
    memset(memory.address, 0, (size_t)memory.bytes);
    return true;
}

#ifndef __has_feature
#define __has_feature(name) 0
#endif

#if defined(__SANITIZE_THREAD__) || __has_feature(thread_sanitizer)
/* ThreadSanitizer sees the memset that a kernel calls, but not the pool's atomic instructions.
 * These calls tell it the order that the pool keeps. */
void __tsan_acquire(const void *address);
void __tsan_release(const void *address);

static void annotated(const int64_t *cells, const int32_t *picks, int64_t first, int64_t last,
                      void *workspace) {
    __tsan_acquire(cells);
    const Step *step = (const Step *)picks;
    step->function(cells, step->picks, first, last, workspace);
    __tsan_release(cells);
}

static void run_job(const Job *job) {
    Step steps[job->step_count + 1];
    for (int64_t n = 0; n < job->step_count; n++)
        steps[n] = (Step){annotated, (const int32_t *)&job->steps[n], job->steps[n].blocks};
    Job watched = *job;
    watched.steps = steps;
    __tsan_release(job->cells);
    tempra_pool_run(&watched);
    __tsan_acquire(job->cells);
}
#else
#define run_job tempra_pool_run
#endif

static bool make_job(TempraContext *context, TempraPlan *plan) {
    size_t size = sizeof(CpuPlan) + plan->launch_count * sizeof(Step);
    CpuPlan *own = plan->driver_data = tempra_calloc(&context->error, 1, size);
    TRY(own);
    int64_t most_blocks = 1, workspace = sizeof(int64_t);
    for (int32_t n = 0; n < plan->launch_count; n++) {
        const TempraLaunch *launch = &plan->launches[n];
        int64_t blocks = launch->blocks[0];
        own->steps[n] =
            (Step){context->program->kernels[launch->kernel].function, launch->picks, blocks};
        if (blocks > most_blocks) most_blocks = blocks;
        if (launch->workspace > workspace) workspace = launch->workspace;
    }
    int64_t threads =
        context->engine->threads < most_blocks ? context->engine->threads : most_blocks;
    own->job = (Job){
        .threads = threads,
        .budget = ((CpuEngine *)context->engine->driver_data)->budget,
        .steps = own->steps,
        .step_count = plan->launch_count,
        .cells = plan->cells,
        .workspace_bytes = tempra_narrow(context, tempra_end_of(context, 0, workspace)),
        .counters = ((CpuContext *)context->driver_data)->counters.address,
    };
    return true;
}

static bool start(TempraContext *context, TempraPlan *plan, const int64_t *addresses) {
    TRY(plan->driver_data || make_job(context, plan));
    Job *job = &((CpuPlan *)plan->driver_data)->job;
    TempraMemory *workspace = &((CpuContext *)context->driver_data)->workspace;
    TempraSize bytes = (TempraSize)job->threads * job->workspace_bytes;
    context->has_overflowed |= bytes == 0 || bytes > MOST_BYTES;
    TRY(tempra_check_overflow(context));
    TRY(tempra_reserve(context, workspace, (int64_t)bytes, true, "scratch space"));
    job->workspace = workspace->address;

    int32_t ports = plan->stage->input_count + plan->stage->output_count;
    for (int64_t round = 0; round < plan->rounds; round++) {
        memcpy(plan->cells, addresses + round * ports, ports * sizeof *addresses);
        run_job(job);
    }
    return true;
}

static void forget(TempraPlan *plan) { free(plan->driver_data); }

static bool enter(const TempraEngine *engine, TempraError *error) { return true; }
static void leave(const TempraEngine *engine) {}
static bool use_stream(TempraContext *context, void *const *stream) { return true; }
static bool wait_for_work(TempraContext *context, TempraError *error) { return true; }
static bool wait_for_device(TempraContext *context) { return true; }

const TempraDriver tempra_cpu_driver = {
    .kind = "cpu",
    .is_host = true,
    .accepts = accepts,
    .open = open_engine,
    .close = close_engine,
    .enter = enter,
    .leave = leave,
    .attach = attach,
    .detach = detach,
    .allocate = allocate,
    .release = release,
    .use_stream = use_stream,
    .copy = copy_rows,
    .clear = clear,
    .start = start,
    .forget = forget,
    .wait = wait_for_work,
    .wait_for_device = wait_for_device,
};
