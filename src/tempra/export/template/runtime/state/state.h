/* Tensors that stay on the device from run to run, such as a decoder's cache. */
#ifndef TEMPRA_STATE_H
#define TEMPRA_STATE_H

#include "../runtime.h"

/* Unless a tensor is updated in place, a change is written to its spare memory. Nothing else
 * changes until tempra_commit_state, so whatever fails before that leaves the state as it was. */
typedef struct {
    const TempraPair *pair;
    const TempraPort *port; /* the input's */
    int64_t *shape, *next_shape;
    TempraMemory current, spare;
    bool is_in_spare; /* Its next contents are. */
} TempraKept;

struct TempraState {
    atomic_int references;
    TempraContext *context; /* its own, for copying and freeing between runs */
    int64_t capacity;
    bool has_contents;
    bool is_busy; /* A run that uses it may still be queued on `stream`. */
    void *stream;
    int64_t *shapes; /* of all the tensors, and then their next shapes */
    int32_t count;
    TempraKept tensors[];
};

/* state.c */

bool tempra_wait_for_state(TempraContext *context, TempraState *state);
void tempra_commit_state(TempraState *state);

/* runs.c. These are for a context that has a state. */

void tempra_shape_state_inputs(TempraContext *context);
bool tempra_lend_state(TempraContext *context);
bool tempra_place_in_state(TempraContext *context, int32_t output, const int64_t *shape,
                           TempraMemory *memory);

#endif
