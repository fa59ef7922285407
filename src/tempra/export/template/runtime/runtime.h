/* Engines, contexts and drivers, as the runtime's own files see them. */
#ifndef TEMPRA_RUNTIME_H
#define TEMPRA_RUNTIME_H

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

#define ALIGNMENT 256                 /* of every block that the runtime allocates */
#define MOST_BYTES ((int64_t)1 << 46) /* of one tensor */

typedef struct {
    char *address;
    int64_t bytes;
    bool is_on_host;
} TempraMemory;

/* `count` rows of `bytes` each, in any memory. */
typedef struct {
    void *target;
    const void *source;
    int64_t bytes, count, target_step, source_step;
} TempraCopy;

/* What differs between devices. */
struct TempraDriver {
    const char *kind;
    bool is_host; /* Its memory is the host's, and its work is done by the time it is queued. */
    bool (*accepts)(const TempraProgram *program, int32_t ordinal, TempraError *error);
    bool (*open)(TempraEngine *engine, TempraError *error);
    void (*close)(TempraEngine *engine);
    /* Make the device current in this thread. All that follows is called between these two. */
    bool (*enter)(const TempraEngine *engine, TempraError *error);
    void (*leave)(const TempraEngine *engine);

    bool (*attach)(TempraContext *context);
    void (*detach)(TempraContext *context);
    void *(*allocate)(int64_t bytes, bool is_on_host);
    void (*release)(TempraMemory memory);
    bool (*locate)(TempraContext *context, const void *address, bool *is_on_host);

    /* Queue what follows on the stream, or on the context's own if `stream` is NULL. */
    bool (*use_stream)(TempraContext *context, void *const *stream);
    bool (*copy)(TempraContext *context, TempraCopy copy);
    bool (*clear)(TempraContext *context, TempraMemory memory);
    /* `addresses` has each input and output of the stage, round after round. */
    bool (*start)(TempraContext *context, TempraPlan *plan, const int64_t *addresses);
    void (*forget)(TempraPlan *plan);
    bool (*wait)(TempraContext *context, TempraError *error); /* for the context's stream */
    bool (*wait_for_device)(TempraContext *context);
};

struct TempraEngine {
    atomic_int references;
    const TempraProgram *program;
    const TempraDriver *driver;
    char device[16];
    int32_t ordinal, threads;
    void *driver_data;
    TempraMemory file, resident;
    char **addresses; /* of the program's buffers, apart from persistent ones */
    const TempraPlugin **plugins;
    void **libraries; /* of plugins, then NULL */
};

/* An input or an output of a context. */
typedef struct {
    TempraMemory given; /* the caller's */
    bool is_set;
    int32_t rank;
    int64_t *shape, bytes;
    char *data;               /* where the caller finds it */
    TempraMemory staging;     /* for kernels, when they cannot use `data` itself */
    TempraMemory kept, spare; /* An output with no `given` memory takes turns in these two. */
} TempraBinding;

typedef struct TempraValue TempraValue;
typedef struct TempraBlock TempraBlock;

struct TempraContext {
    TempraEngine *engine;
    const TempraProgram *program;
    const TempraDriver *driver;
    void *driver_data;
    void *stream;
    bool is_capturing, was_captured; /* into a CUDA graph of the caller's */
    TempraError error;

    TempraBinding *bindings; /* the inputs, then the outputs */
    int64_t *addresses;      /* that kernels use for them */
    int64_t *inferred_shapes;
    TempraPlan *ready;  /* the plan that `addresses` suit, until a binding changes */
    bool keeps_on_host; /* where it allocates outputs */
    bool has_results;

    int64_t *symbols;
    int32_t *bound, bound_count; /* the symbols that have values, in the order they got them */
    bool *is_bound;
    bool has_overflowed;

    TempraPlan **plans; /* for each stage, the most recently used first */
    TempraMemory arena, persistent, status;
    TempraState *state;

    TempraValue **slots;
    TempraBlock *free_blocks[128]; /* by size class */
    TempraGenerator *generators;
    void **plugin_states;
    int32_t plugins_created;
};

static inline bool tempra_is_kept(const TempraContext *context, const TempraPort *port) {
    return context->state && port->is_state;
}

/* errors.c. Those that return a bool return false, so that a caller can return their result. */

void tempra_begin_error(TempraError *error, TempraStatus status);
__attribute__((format(printf, 3, 4))) bool tempra_fail(TempraError *error, TempraStatus status,
                                                       const char *format, ...);
__attribute__((format(printf, 2, 3))) bool tempra_append(TempraError *error, const char *format,
                                                         ...);
void tempra_append_shape(TempraError *error, int32_t rank, const int64_t *shape);
TempraStatus tempra_finish(bool succeeded, const TempraError *failure, TempraError *error);
TempraStatus tempra_null_argument(const char *function, TempraError *error);
bool tempra_check_index(const char *kind, int32_t index, int32_t count, TempraError *error);

/* shapes.c */

int64_t tempra_bytes_of(TempraType type, int32_t rank, const int64_t *shape); /* -1 if too many */
int32_t tempra_total_rank(int32_t count, const TempraPort *ports);
bool tempra_bind_inputs(TempraContext *context);
bool tempra_check_overflow(TempraContext *context);
bool tempra_append_symbols(TempraContext *context, int32_t limit);

/* memory.c */

void *tempra_calloc(TempraError *error, int64_t count, size_t size);
bool tempra_allocate(TempraContext *context, TempraMemory *memory, int64_t bytes, bool is_on_host,
                     const char *purpose);
bool tempra_reserve(TempraContext *context, TempraMemory *memory, int64_t bytes, bool is_on_host,
                    const char *purpose);
void tempra_release(TempraContext *context, TempraMemory *memory);
bool tempra_copy(TempraContext *context, void *target, const void *source, int64_t bytes);

/* plans.c */

TempraPlan *tempra_find_plan(TempraContext *context, int32_t stage, int64_t rounds);
void tempra_drop_plans(TempraContext *context);
bool tempra_start(TempraContext *context, TempraPlan *plan, const int64_t *addresses);
bool tempra_wait(TempraContext *context);

/* context.c, weights.c and checksum.c */

TempraContext *tempra_new_context(TempraEngine *engine, TempraError *error);
bool tempra_map_weights(TempraEngine *engine, const TempraModel *model, const char *path,
                        TempraError *error);
bool tempra_prepare_weights(TempraContext *context);
void tempra_unmap_weights(TempraEngine *engine);
uint64_t tempra_checksum(const char *data, int64_t bytes);

#endif
