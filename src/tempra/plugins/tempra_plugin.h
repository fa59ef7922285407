/* A Tempra plugin in a shared library. docs/plugins.md has an example.
 *
 * The library exports `tempra_plugins`, and links to nothing of Tempra's. A function that can
 * fail returns NULL, or a message that stays valid until the next call on the same state.
 * One state is used by one thread at a time: each context creates its own from the same fields.
 */
#ifndef TEMPRA_PLUGIN_H
#define TEMPRA_PLUGIN_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TEMPRA_PLUGIN_ABI 1
#define TEMPRA_MOST_DIMS 8

enum { TEMPRA_CPU = 1, TEMPRA_CUDA = 2 };

enum { /* of tensors */
    TEMPRA_FLOAT, TEMPRA_HALF, TEMPRA_INT8, TEMPRA_INT32, TEMPRA_BOOL, TEMPRA_UINT8, TEMPRA_FP8,
    TEMPRA_BF16, TEMPRA_INT64, TEMPRA_INT4, TEMPRA_FP4, TEMPRA_E8M0
};

enum { /* of fields */
    TEMPRA_FIELD_FLOAT16, TEMPRA_FIELD_FLOAT32, TEMPRA_FIELD_FLOAT64, TEMPRA_FIELD_INT8,
    TEMPRA_FIELD_INT16, TEMPRA_FIELD_INT32, TEMPRA_FIELD_CHAR, TEMPRA_FIELD_DIMS,
    TEMPRA_FIELD_UNKNOWN, TEMPRA_FIELD_BF16, TEMPRA_FIELD_INT64, TEMPRA_FIELD_FP8,
    TEMPRA_FIELD_INT4, TEMPRA_FIELD_FP4
};

enum { /* operations on sizes */
    TEMPRA_SUM, TEMPRA_PROD, TEMPRA_MAX, TEMPRA_MIN, TEMPRA_SUB, TEMPRA_EQUAL, TEMPRA_LESS,
    TEMPRA_FLOOR_DIV, TEMPRA_CEIL_DIV
};

/* One of the node's attributes. It stays valid until its state is destroyed. */
typedef struct {
    const char *name;
    const void *data;
    int64_t size; /* in elements; a string's final NUL counts */
    int32_t type;
} TempraField;

/* A row-major tensor. */
typedef struct {
    void *data; /* NULL, except in `enqueue` */
    int64_t shape[TEMPRA_MOST_DIMS];
    int32_t rank, type;
} TempraTensor;

typedef struct {
    const TempraTensor *inputs;
    TempraTensor *outputs;
    int32_t input_count, output_count;
} TempraTensors;

/* In `describe`, a size from 0 up is itself, and a negative one stands for a size that only a run
 * will tell. Copy those, or combine them through this function. */
typedef int64_t (*TempraCombine)(int32_t operation, int64_t a, int64_t b);

typedef struct {
    int32_t abi; /* TEMPRA_PLUGIN_ABI */
    int32_t devices; /* TEMPRA_CPU, TEMPRA_CUDA or both: in whose memory it can work */
    int32_t output_count;
    const char *name, *version, *name_space; /* NULL is version "1", and no namespace */
    const char *const *field_names; /* the attributes that it takes, then NULL; may be NULL */

    /* Optional. Fields that the node lacks are left out. */
    const char *(*create)(const TempraField *fields, int32_t count, void **state);
    /* Optional. */
    void (*destroy)(void *state);
    /* Check the inputs' types and ranks, and set those of the outputs, and their sizes. */
    const char *(*describe)(void *state, const TempraTensors *tensors, TempraCombine combine);
    /* Optional: the bytes of scratch memory that `enqueue` needs at these sizes or smaller ones. */
    int64_t (*workspace_size)(void *state, const TempraTensors *tensors);
    /* Compute, if `device` is TEMPRA_CPU, or else queue the work on the CUstream. */
    const char *(*enqueue)(void *state, const TempraTensors *tensors, void *workspace,
                           int32_t device, void *stream);
} TempraPlugin;

/* The library's plugins, then NULL. */
__attribute__((visibility("default"))) const TempraPlugin *const *tempra_plugins(void);

#ifdef __cplusplus
}
#endif
#endif
