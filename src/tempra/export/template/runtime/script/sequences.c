/* Sequences of tensors. Each function stores its result in `slot`. */
#include "script.h"

/* A sequence is a value whose one size is its length. Its element type means nothing. */
static bool store_sequence(TempraContext *context, int32_t slot, TempraList *list, int64_t length) {
    TempraValue *sequence = tempra_new_value(context, TEMPRA_TYPE_BOOL, 1, &length);
    if (!sequence && list->references == 0) free(list);
    TRY(sequence);
    sequence->list = list;
    list->references++;
    tempra_store(context, slot, sequence);
    return true;
}

static bool store_empty(TempraContext *context, int32_t slot) {
    TempraList *list = tempra_calloc(&context->error, 1, sizeof *list);
    return list && store_sequence(context, slot, list, 0);
}

/* The sequence in `slot` must be new, and must end where its list does. */
static bool append(TempraContext *context, int32_t slot, TempraValue *item) {
    TempraValue *sequence = context->slots[slot];
    TempraList *list = sequence->list;
    if (list->length == list->capacity) {
        int64_t capacity = 2 * list->capacity + 8;
        TempraValue **items = tempra_calloc(&context->error, capacity, sizeof *items);
        TRY(items);
        for (int64_t n = 0; n < list->length; n++) items[n] = list->items[n];
        free(list->items);
        list->items = items;
        list->capacity = capacity;
    }
    list->items[list->length++] = tempra_retain(item);
    sequence->shape[0] = list->length;
    return true;
}

static bool append_range(TempraContext *context, int32_t slot, const TempraValue *source,
                         int64_t start, int64_t stop) {
    for (int64_t n = start; n < stop; n++) TRY(append(context, slot, source->list->items[n]));
    return true;
}

/* Makes a negative index count from the start. `room` is 1 where the end is a position too. */
static bool check_position(TempraContext *context, const char *node, const TempraValue *sequence,
                           int64_t *index, int64_t room) {
    int64_t length = sequence->shape[0];
    if (*index < -length || *index >= length + room) {
        return tempra_fail(&context->error, TEMPRA_ERROR_INPUT,
                           "%s: position %" PRId64 " is out of range for %" PRId64 " tensor(s)",
                           node, *index, length);
    }
    if (*index < 0) *index += length;
    return true;
}

bool tempra_construct(TempraContext *context, int32_t slot, int32_t count, const int32_t *items) {
    TRY(store_empty(context, slot));
    for (int32_t n = 0; n < count; n++) TRY(append(context, slot, context->slots[items[n]]));
    return true;
}

bool tempra_insert(TempraContext *context, const char *node, int32_t slot, int32_t sequence,
                   int32_t item, int64_t index) {
    const TempraValue *old = context->slots[sequence];
    TRY(check_position(context, node, old, &index, 1));
    if (index == old->list->length) TRY(store_sequence(context, slot, old->list, index));
    else TRY(store_empty(context, slot) && append_range(context, slot, old, 0, index));
    TRY(append(context, slot, context->slots[item]));
    return append_range(context, slot, old, index, old->shape[0]);
}

bool tempra_erase(TempraContext *context, const char *node, int32_t slot, int32_t sequence,
                  int64_t index) {
    const TempraValue *old = context->slots[sequence];
    TRY(check_position(context, node, old, &index, 0));
    TRY(store_empty(context, slot) && append_range(context, slot, old, 0, index));
    return append_range(context, slot, old, index + 1, old->shape[0]);
}

bool tempra_at(TempraContext *context, const char *node, int32_t slot, int32_t sequence,
               int64_t index) {
    const TempraValue *source = context->slots[sequence];
    TRY(check_position(context, node, source, &index, 0));
    tempra_store(context, slot, tempra_retain(source->list->items[index]));
    return true;
}

static bool check_joinable(TempraContext *context, const char *node, const TempraValue *first,
                           const TempraValue *item, int64_t axis, bool stacks) {
    bool fits = item->rank == first->rank;
    for (int32_t n = 0; fits && n < first->rank; n++)
        fits = item->shape[n] == first->shape[n] || (n == axis && !stacks);
    if (fits) return true;
    TempraError *error = &context->error;
    tempra_fail(error, TEMPRA_ERROR_SHAPE, "%s: cannot join ", node);
    tempra_append_shape(error, first->rank, first->shape);
    tempra_append(error, " and ");
    tempra_append_shape(error, item->rank, item->shape);
    return tempra_append(error, " along axis %" PRId64, axis);
}

/* Concatenates along an axis, or stacks along a new one. An empty sequence gives `nothing`. */
bool tempra_join(TempraContext *context, const char *node, int32_t slot, int32_t sequence,
                 int32_t nothing, int64_t axis, int64_t stacks) {
    int64_t count = context->slots[sequence]->shape[0];
    if (count == 0) {
        tempra_assign(context, 1, &slot, &nothing);
        return true;
    }
    TempraValue *const *items = context->slots[sequence]->list->items, *first = items[0];
    int32_t rank = first->rank + (stacks != 0);
    int64_t shape[rank];
    for (int32_t n = 0; n < rank; n++)
        shape[n] = n == axis ? 0 : first->shape[n - (stacks && n > axis)];
    for (int64_t n = 0; n < count; n++) {
        TRY(check_joinable(context, node, first, items[n], axis, stacks));
        TempraSize length = (TempraSize)shape[axis] + (stacks ? 1 : items[n]->shape[axis]);
        shape[axis] = tempra_narrow(context, length);
    }
    TRY(tempra_new_tensor(context, slot, first->type, rank, shape));

    const TempraValue *joined = context->slots[slot];
    if (joined->bytes == 0) return true;
    int64_t rows = tempra_bytes_of(TEMPRA_TYPE_UINT8, (int32_t)axis, shape);
    char *target = joined->address;
    for (int64_t n = 0; n < count; n++) {
        int64_t bytes = items[n]->bytes / rows;
        TempraCopy copy = {target, items[n]->address, bytes, rows, joined->bytes / rows, bytes};
        TRY(bytes == 0 || context->driver->copy(context, copy));
        target += bytes;
    }
    return true;
}
