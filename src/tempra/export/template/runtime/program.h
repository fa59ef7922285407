/* The tables that generated code fills in, and the functions that it calls.
 *
 * A program is made of stages, which are kernels that run straight through. For each set of sizes,
 * a stage's generated function makes a plan: a table of 64-bit cells, and launches that pick their
 * arguments from those. A model with branches, loops or sizes from data also has a script, a
 * generated function that starts the stages in turn.
 *
 * Internal functions return false when they fail, and leave the reason in the context's error.
 */
#ifndef TEMPRA_PROGRAM_H
#define TEMPRA_PROGRAM_H

#include <stddef.h>

#include "tempra.h"
#include "tempra_plugin.h"

#define TEMPRA_RELEASE "@TEMPRA_RELEASE@"

#define TRY(succeeds) \
    do { \
        if (!(succeeds)) return false; \
    } while (0)

/* Formulas meet sizes such as INT64_MAX, which models use to mean "to the end". */
typedef __int128 TempraSize;
#define TEMPRA_WIDE(high, low) ((TempraSize)((unsigned __int128)(high) << 64 | (low)))

/* Puts the file NAME.cubin, from the include path, into the library as the array NAME. */
#define TEMPRA_EMBED(name) \
    __asm__(".pushsection .rodata\n.balign 64\n" #name ":\n.incbin \"" #name ".cubin\"\n" \
            ".byte 0\n.popsection"); \
    extern __attribute__((visibility("hidden"))) const char name[]

typedef struct TempraDriver TempraDriver;
typedef struct TempraPlan TempraPlan;

/* Does the blocks from `first` up to `last`. Its argument number n is cells[picks[n]]. */
typedef void TempraCpuKernel(const int64_t *cells, const int32_t *picks, int64_t first,
                             int64_t last, void *workspace);

typedef struct {
    TempraCpuKernel *function;
    /* On a GPU: */
    const char *name;
    const void *binary;
    int32_t threads, shared_bytes;
    bool is_dependent_launch; /* Two neighbours that both have this may overlap. */
} TempraKernel;

/* A TMA descriptor. The picks that follow its own are its shape, and then its strides. */
typedef struct {
    int32_t base, offset; /* the cells with the buffer's address, and the offset in elements */
    int32_t item_bytes, rank, swizzle;
    uint32_t box[5];
} TempraTensorMap;

typedef struct {
    int32_t kernel, count;
    const int32_t *picks; /* A negative pick is ~n for the stage's tensor map number n. */
    int64_t blocks[3];
    int64_t workspace; /* on a CPU, bytes of scratch memory for each thread */
} TempraLaunch;

typedef enum {
    TEMPRA_RESIDENT,   /* in the engine's block of device memory */
    TEMPRA_MAPPED,     /* read from the weights file, and only while the weights are prepared */
    TEMPRA_TEMPORARY,  /* allocated for as long as preparing stages use it */
    TEMPRA_PERSISTENT, /* a context's own, zero at first, and kept from run to run */
} TempraStorage;

/* A buffer whose size is fixed. */
typedef struct {
    TempraStorage storage;
    int32_t last_stage;    /* the last preparing stage that uses a temporary one */
    int64_t bytes, offset; /* in the engine's block, or in the context's persistent one */
    int64_t file_offset;   /* of its contents, or -1 if kernels compute them */
} TempraBuffer;

/* Its cells start with its inputs and outputs, the status words, and then its `buffers`. */
typedef struct {
    int32_t input_count, output_count, symbol_count, buffer_count, cell_count, step_count;
    const TempraPort *outputs;
    const int32_t *symbols; /* those that its plan depends on */
    const int32_t *buffers;
    const TempraTensorMap *maps;
    bool (*plan)(TempraContext *context, TempraPlan *plan);
} TempraStage;

struct TempraPlan {
    const TempraStage *stage;
    int64_t rounds;
    int64_t *key; /* the values of the stage's symbols */
    int64_t *cells;
    int64_t *shapes; /* of the outputs, one after another */
    TempraLaunch *launches;
    int32_t launch_count;
    void *driver_data;
    TempraPlan *next;
};

typedef struct {
    int64_t low, high; /* INT64_MAX is no limit */
} TempraRange;

/* A node that calls a plugin. */
typedef struct {
    const char *node, *name, *version, *name_space;
    const TempraField *fields;
    int32_t field_count;
    bool is_on_host;
} TempraPluginNode;

/* NumPy's PCG64, so that a seeded node draws what it does in Python. */
typedef struct {
    TempraSize state, increment; /* The increment is 0 if the node has no seed. */
} TempraGenerator;

/* An input, and the output that a state gives it in the next run. An axis is -1 if there is none.
 */
typedef struct {
    int32_t input, output;
    int32_t axis;         /* the one that starts empty and changes */
    int32_t updated_axis; /* If the output is written into the input's memory, the cache's axis. */
    bool is_cache;        /* `axis` has an entry for each token, and the capacity limits it. */
    bool needs_capacity;
} TempraPair;

typedef struct {
    const char *target;
    const TempraDriver *driver;
    const char *const *features; /* what a processor must have, then NULL */

    int32_t input_count, output_count;
    const TempraPort *inputs, *outputs;
    const char *const *labels;    /* the names of both, quoted as messages show them */
    const int32_t *input_symbols; /* for each axis of each input, its symbol or -1 */
    bool (*output_shapes)(TempraContext *context, int64_t *shapes);

    int32_t symbol_count, ranged_count, profile_count; /* Profiles limit the first symbols. */
    const char *const *symbol_names;
    const TempraRange *ranges;       /* by profile, then by symbol */
    const TempraSummary *summaries;  /* by profile, for one thread */
    const int64_t *bytes_per_thread; /* by profile */

    int32_t kernel_count, buffer_count, stage_count, preparing_count, fault_count;
    const TempraKernel *kernels;
    const TempraBuffer *buffers;
    int64_t resident_bytes, persistent_bytes;
    const TempraStage *stages; /* The last `preparing_count` run once, at open. */
    bool (*report_fault)(TempraContext *context, int64_t code, int64_t value);

    bool (*script)(TempraContext *context); /* NULL if the first stage is the whole model */
    int32_t slot_count, plugin_count, generator_count;
    const int32_t *port_slots; /* where the script takes its inputs and leaves its outputs */
    const TempraPluginNode *plugins;
    const TempraGenerator *generators;

    const char *why_no_state; /* NULL if the model can have one */
    int32_t pair_count;
    int32_t capacity_symbol; /* Kernels update caches in place unless its value is 0. */
    const TempraPair *pairs;
    bool (*first_state_shapes)(TempraContext *context, int64_t *shapes);
} TempraProgram;

struct TempraModel {
    const char *release; /* It stays first, so that any release can refuse another's model. */
    int64_t weights_bytes;
    uint64_t weights_checksum;
    const TempraProgram *const *programs; /* best first, then NULL */
};

extern const TempraDriver tempra_cpu_driver, tempra_cuda_driver;

/* sizes.c. An overflow gives 0, and fails the run before any further kernel is started. */

TempraSize tempra_symbol(const TempraContext *context, int32_t symbol);
TempraSize tempra_add(TempraContext *context, TempraSize a, TempraSize b);
TempraSize tempra_multiply(TempraContext *context, TempraSize a, TempraSize b);
TempraSize tempra_divide(TempraContext *context, TempraSize a, TempraSize b);
TempraSize tempra_modulo(TempraContext *context, TempraSize a, TempraSize b);
TempraSize tempra_min(TempraContext *context, TempraSize a, TempraSize b);
TempraSize tempra_max(TempraContext *context, TempraSize a, TempraSize b);
TempraSize tempra_end_of(TempraContext *context, TempraSize start, TempraSize bytes);
int64_t tempra_narrow(TempraContext *context, TempraSize size);

/* errors.c and shapes.c. In `text`, each %d is the next number, and %% is a percent sign. */

bool tempra_report(TempraContext *context, TempraStatus status, const char *text,
                   const TempraSize *numbers);
bool tempra_report_guard(TempraContext *context, const char *text, const TempraSize *numbers);
void tempra_bind(TempraContext *context, int32_t symbol, int64_t value);
bool tempra_check_profiles(TempraContext *context);

/* plans.c */

bool tempra_reserve_arena(TempraContext *context, TempraPlan *plan, TempraSize bytes,
                          int64_t *address);
void tempra_add_launch(TempraPlan *plan, TempraLaunch launch);

/* script/. A script keeps its tensors and sequences in numbered slots. */

void tempra_assign(TempraContext *context, int32_t count, const int32_t *targets,
                   const int32_t *sources);
int64_t tempra_size_of(const TempraContext *context, int32_t slot, int32_t axis);
bool tempra_read(TempraContext *context, int32_t slot, int64_t *elements);
bool tempra_new_tensor(TempraContext *context, int32_t slot, TempraType type, int32_t rank,
                       const int64_t *shape);
bool tempra_new_scalar(TempraContext *context, int32_t slot, TempraType type, uint64_t bits);
bool tempra_run_stage(TempraContext *context, int32_t stage, const int32_t *slots);
bool tempra_repeat_stage(TempraContext *context, int32_t stage, const int32_t *slots,
                         int64_t rounds, int32_t states, int32_t scanned, const int64_t *row_bytes);
bool tempra_draw(TempraContext *context, int32_t slot, int32_t generator);
bool tempra_call_plugin(TempraContext *context, int32_t plugin, const int32_t *slots,
                        int32_t input_count, int32_t output_count);

bool tempra_construct(TempraContext *context, int32_t slot, int32_t count, const int32_t *items);
bool tempra_insert(TempraContext *context, const char *node, int32_t slot, int32_t sequence,
                   int32_t item, int64_t index);
bool tempra_erase(TempraContext *context, const char *node, int32_t slot, int32_t sequence,
                  int64_t index);
bool tempra_at(TempraContext *context, const char *node, int32_t slot, int32_t sequence,
               int64_t index);
bool tempra_join(TempraContext *context, const char *node, int32_t slot, int32_t sequence,
                 int32_t nothing, int64_t axis, int64_t stacks);

#endif
