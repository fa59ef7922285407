/* The tensors and sequences that a script holds between its stages. */
#ifndef TEMPRA_SCRIPT_H
#define TEMPRA_SCRIPT_H

#include "../runtime.h"

/* Sequences share a list of tensors where they can, so that appending to one is cheap. */
typedef struct {
    int64_t references, length, capacity;
    TempraValue **items;
} TempraList;

/* A row-major tensor, or the first shape[0] items of a list. It never changes once it is stored. */
struct TempraValue {
    int64_t references;
    TempraType type;
    int32_t rank;
    int64_t bytes;
    char *address;
    const void *host;   /* the same elements, if the host has them without waiting */
    uint64_t scalar;    /* room for those, in a scalar that the host made */
    TempraBlock *block; /* NULL if the memory is the caller's */
    TempraList *list;
    int64_t shape[];
};

/* values.c. A new value has one reference, which tempra_store takes over. */

TempraValue *tempra_new_value(TempraContext *context, TempraType type, int32_t rank,
                              const int64_t *shape);
TempraValue *tempra_empty(TempraContext *context, TempraType type, int32_t rank,
                          const int64_t *shape);
TempraValue *tempra_retain(TempraValue *value);
void tempra_drop(TempraContext *context, TempraValue *value);
void tempra_store(TempraContext *context, int32_t slot, TempraValue *value);
void tempra_clear_slots(TempraContext *context);
void tempra_release_blocks(TempraContext *context);

/* random.c and plugins.c */

bool tempra_seed_generators(TempraContext *context);
bool tempra_load_plugins(TempraEngine *engine, const char *const *paths, TempraError *error);
void tempra_unload_plugins(TempraEngine *engine);
bool tempra_create_plugins(TempraContext *context);
void tempra_destroy_plugins(TempraContext *context);

#endif
