/* Run a model that `tempra export` wrote, with no Python in the process.
 *
 * An engine may be used from any number of threads. A context is for one thread at a time.
 * A function that can fail returns a status, and describes the failure in `error` unless that is
 * NULL. The engine and the context stay usable after it. Nothing aborts or prints.
 */
#ifndef TEMPRA_H
#define TEMPRA_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TEMPRA_API __attribute__((visibility("default")))

typedef enum {
    TEMPRA_OK = 0,
    TEMPRA_ERROR_SHAPE = 1,  /* Shapes do not fit each other, or do not fit the engine. */
    TEMPRA_ERROR_INPUT = 2,  /* An argument or an input has the wrong name, type or value. */
    TEMPRA_ERROR_FILE = 3,   /* The weights are missing, damaged or those of another export. */
    TEMPRA_ERROR_DEVICE = 4, /* The device is missing, is out of memory, or failed. */
    TEMPRA_ERROR_PLUGIN = 5,
} TempraStatus;

typedef struct {
    TempraStatus status;
    char message[1020]; /* UTF-8: what is wrong, and on a second line what to do */
} TempraError;

/* The numbers are ONNX's. Types of fewer than 8 bits take a byte for each element. */
typedef enum {
    TEMPRA_TYPE_FLOAT32 = 1,
    TEMPRA_TYPE_UINT8 = 2,
    TEMPRA_TYPE_INT8 = 3,
    TEMPRA_TYPE_UINT16 = 4,
    TEMPRA_TYPE_INT16 = 5,
    TEMPRA_TYPE_INT32 = 6,
    TEMPRA_TYPE_INT64 = 7,
    TEMPRA_TYPE_BOOL = 9,
    TEMPRA_TYPE_FLOAT16 = 10,
    TEMPRA_TYPE_FLOAT64 = 11,
    TEMPRA_TYPE_UINT32 = 12,
    TEMPRA_TYPE_UINT64 = 13,
    TEMPRA_TYPE_BFLOAT16 = 16,
    TEMPRA_TYPE_FLOAT8_E4M3FN = 17,
    TEMPRA_TYPE_FLOAT8_E4M3FNUZ = 18,
    TEMPRA_TYPE_FLOAT8_E5M2 = 19,
    TEMPRA_TYPE_FLOAT8_E5M2FNUZ = 20,
    TEMPRA_TYPE_UINT4 = 21,
    TEMPRA_TYPE_INT4 = 22,
    TEMPRA_TYPE_FLOAT4_E2M1FN = 23,
    TEMPRA_TYPE_FLOAT8_E8M0FNU = 24,
    TEMPRA_TYPE_UINT2 = 25,
    TEMPRA_TYPE_INT2 = 26,
    TEMPRA_TYPE_FLOAT6_E2M3FN = 27,
    TEMPRA_TYPE_FLOAT6_E3M2FN = 28,
} TempraType;

TEMPRA_API const char *tempra_type_name(TempraType type); /* as NumPy's; "unknown" if it is none */
TEMPRA_API int32_t tempra_type_bytes(TempraType type);    /* 0 if it is none */

/* Engines */

typedef struct TempraModel TempraModel; /* Each export's own header declares how to get its one. */
typedef struct TempraEngine TempraEngine;

/* Zero or NULL is the default of each. */
typedef struct {
    const char *device; /* "cpu", "cuda" or "cuda:N"; by default a GPU if the export runs on one */
    const char *target; /* one of the export's targets; by default the best that runs here */
    int32_t threads;    /* the most CPU threads that one run uses; by default one for each core */
    const char *const *plugins; /* the paths of the model's plugin libraries, then NULL */
} TempraOptions;

/* The targets that the export holds, best first, and NULL past the last. */
TEMPRA_API const char *tempra_target_name(const TempraModel *model, int32_t index);

/* `weights` is the path of the export's weights.bin. The engine needs it no longer once it is
 * open. `options` may be NULL. */
TEMPRA_API TempraStatus tempra_open(const TempraModel *model, const char *weights,
                                    const TempraOptions *options, TempraEngine **engine,
                                    TempraError *error);
/* The engine is freed once its last context is destroyed too. NULL is ignored. */
TEMPRA_API void tempra_close(TempraEngine *engine);

TEMPRA_API const char *tempra_device(const TempraEngine *engine);
TEMPRA_API const char *tempra_target(const TempraEngine *engine);

/* An input or an output. */
typedef struct {
    const char *name;
    TempraType type;
    int32_t rank;           /* -1 for an output whose rank depends on a branch */
    const int64_t *shape;   /* -1 where the size varies */
    const char *shape_text; /* such as "[batch, 3, 224, 224]" */
    bool is_state;          /* A context that has a state keeps it there, away from the caller. */
} TempraPort;

TEMPRA_API int32_t tempra_input_count(const TempraEngine *engine);
TEMPRA_API int32_t tempra_output_count(const TempraEngine *engine);
/* NULL if there is no such index. */
TEMPRA_API const TempraPort *tempra_input(const TempraEngine *engine, int32_t index);
TEMPRA_API const TempraPort *tempra_output(const TempraEngine *engine, int32_t index);
TEMPRA_API TempraStatus tempra_find_input(const TempraEngine *engine, const char *name,
                                          int32_t *index, TempraError *error);
TEMPRA_API TempraStatus tempra_find_output(const TempraEngine *engine, const char *name,
                                           int32_t *index, TempraError *error);

/* Python's `tempra.Summary`. The memory sizes are those of one context at a profile's largest
 * shapes. A size that has no bound reads 0, and counts as a diagnostic. */
typedef struct {
    const char *engine_name; /* valid for as long as the library is loaded */
    int64_t profile_index;
    int64_t io_tensor_count;
    int64_t layer_count;
    int64_t optimization_profile_count;
    int64_t auxiliary_stream_count;
    int64_t device_memory_size_in_bytes;
    int64_t device_memory_size_v2_in_bytes;
    int64_t profile_device_memory_size_in_bytes;
    int64_t profile_device_memory_size_v2_in_bytes;
    int64_t streamable_weights_size_in_bytes;
    int64_t weight_streaming_budget_v2_in_bytes;
    int64_t weight_streaming_automatic_budget_in_bytes;
    int64_t weight_streaming_scratch_memory_size_in_bytes;
    int64_t total_weights_size_in_bytes;
    int64_t stripped_weights_size_in_bytes;
    int64_t copied_tensor_count;
    int64_t copied_profile_tensor_value_count;
    int64_t diagnostic_count;
    bool is_refittable;
    bool copied_tensor_count_matches_reported_io_tensor_count;
    bool pointer_free_copied_summary;
    bool can_promote_runtime_proof;
    bool can_delete_deferred_record;
} TempraSummary;

TEMPRA_API TempraStatus tempra_summarize(const TempraEngine *engine, int32_t profile,
                                         TempraSummary *summary, TempraError *error);

/* Contexts */

typedef struct TempraContext TempraContext;

/* A context takes the shapes of any of the engine's profiles. */
TEMPRA_API TempraStatus tempra_create_context(TempraEngine *engine, TempraContext **context,
                                              TempraError *error);
/* Waits for whatever it has enqueued. NULL is ignored. */
TEMPRA_API void tempra_destroy_context(TempraContext *context);

/* Tensors are row-major. On a GPU, `data` may be the host's memory or the GPU's. The context keeps
 * the address, not the contents, for all later runs. */
TEMPRA_API TempraStatus tempra_set_input(TempraContext *context, int32_t index, TempraType type,
                                         const void *data, const int64_t *shape, int32_t rank,
                                         TempraError *error);
/* Have an output written to `data`, which has room for `capacity` bytes. With NULL, as at first,
 * the context allocates the output: on the host for tempra_run, and on the GPU for tempra_enqueue.
 * Such memory is valid until the next run, and may be an input of that run. */
TEMPRA_API TempraStatus tempra_set_output(TempraContext *context, int32_t index, void *data,
                                          int64_t capacity, TempraError *error);

/* Run, and wait for the results. On a GPU the run follows the work of CUDA's default stream. */
TEMPRA_API TempraStatus tempra_run(TempraContext *context, TempraError *error);
/* Queue a run on a CUstream or cudaStream_t. A model whose sizes or branches depend on data waits
 * for the stream wherever it must read those. */
TEMPRA_API TempraStatus tempra_enqueue(TempraContext *context, void *stream, TempraError *error);
/* Wait for the enqueued runs, and report what their kernels found, such as a bad index. A
 * later run reports that too, once the kernel has run. */
TEMPRA_API TempraStatus tempra_synchronize(TempraContext *context, TempraError *error);

typedef struct {
    void *data;
    TempraType type;
    int32_t rank;
    const int64_t *shape; /* the context's own, valid until its next call that sets or runs */
    int64_t bytes;
} TempraView;

/* An output of the last run. */
TEMPRA_API TempraStatus tempra_get_output(const TempraContext *context, int32_t index,
                                          TempraView *view, TempraError *error);
/* An output's shape for the inputs that are set, without running. `data` is NULL, and a size that
 * comes from data is -1, as is `bytes` then. So is a rank that depends on a branch. */
TEMPRA_API TempraStatus tempra_infer_output(TempraContext *context, int32_t index, TempraView *view,
                                            TempraError *error);

/* States
 *
 * A state holds a decoder's cache, or other outputs that the next run takes as inputs. It belongs
 * to no context, and is for one thread at a time. A run that fails, or that would pass the
 * capacity, leaves it as it was. An enqueued run counts once it is queued, whatever its kernels
 * find later.
 */

typedef struct TempraState TempraState;

/* `capacity` is the most entries that a cache can hold. It may be 0 if the model has no cache. The
 * first run allocates the memory, with the batch size of its inputs. */
TEMPRA_API TempraStatus tempra_create_state(TempraEngine *engine, int64_t capacity,
                                            TempraState **state, TempraError *error);
/* The state is freed once no context has it either. NULL is ignored. */
TEMPRA_API void tempra_destroy_state(TempraState *state);
/* Have all later runs read and update the state. With NULL, as at first, every input is the
 * caller's to set. */
TEMPRA_API TempraStatus tempra_set_state(TempraContext *context, TempraState *state,
                                         TempraError *error);

/* How many entries the caches hold. It is 0 if no tensor grows. */
TEMPRA_API int64_t tempra_state_length(const TempraState *state);
/* Start again, with empty caches and zeros, at any batch size. */
TEMPRA_API void tempra_reset_state(TempraState *state);
/* Keep only the first `length` entries of each cache, as when tokens are taken back. */
TEMPRA_API TempraStatus tempra_truncate_state(TempraState *state, int64_t length,
                                              TempraError *error);
/* Make another state with the same contents, as for a second continuation of one prompt. */
TEMPRA_API TempraStatus tempra_copy_state(TempraState *state, TempraState **copy,
                                          TempraError *error);

#ifdef __cplusplus
}
#endif
#endif
