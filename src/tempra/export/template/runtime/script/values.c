/* Reference-counted values, the slots that hold them, and a pool for their memory.
 *
 * A block goes back to the pool at once, even if queued kernels still read it: whatever takes it
 * next is queued after them.
 */
#include "script.h"

struct TempraBlock {
    TempraMemory memory;
    int32_t size_class;
    TempraBlock *next;
};

/* There are two size classes for each doubling. */
static int64_t class_bytes(int32_t size_class) {
    return (int64_t)(2 + size_class % 2) << size_class / 2;
}

static TempraBlock *take_block(TempraContext *context, int64_t bytes) {
    int32_t size_class = 0;
    while (class_bytes(size_class) < (bytes < ALIGNMENT ? ALIGNMENT : bytes)) size_class++;
    TempraBlock *block = context->free_blocks[size_class];
    if (block) {
        context->free_blocks[size_class] = block->next;
        return block;
    }
    block = tempra_calloc(&context->error, 1, sizeof *block);
    if (!block) return NULL;
    block->size_class = size_class;
    if (tempra_allocate(context, &block->memory, class_bytes(size_class), false, "a tensor"))
        return block;
    free(block);
    return NULL;
}

void tempra_release_blocks(TempraContext *context) {
    for (size_t n = 0; n < sizeof context->free_blocks / sizeof *context->free_blocks; n++) {
        while (context->free_blocks[n]) {
            TempraBlock *block = context->free_blocks[n];
            context->free_blocks[n] = block->next;
            tempra_release(context, &block->memory);
            free(block);
        }
    }
}

TempraValue *tempra_new_value(TempraContext *context, TempraType type, int32_t rank,
                              const int64_t *shape) {
    TempraValue *value = tempra_calloc(&context->error, 1, sizeof *value + rank * sizeof *shape);
    if (!value) return NULL;
    value->references = 1;
    value->type = type;
    value->rank = rank;
    value->bytes = tempra_bytes_of(type, rank, shape);
    for (int32_t axis = 0; axis < rank; axis++) value->shape[axis] = shape[axis];
    return value;
}

TempraValue *tempra_empty(TempraContext *context, TempraType type, int32_t rank,
                          const int64_t *shape) {
    context->has_overflowed |= tempra_bytes_of(type, rank, shape) < 0;
    if (!tempra_check_overflow(context)) return NULL;
    TempraValue *tensor = tempra_new_value(context, type, rank, shape);
    if (!tensor || !(tensor->block = take_block(context, tensor->bytes))) {
        free(tensor);
        return NULL;
    }
    tensor->address = tensor->block->memory.address;
    tensor->host = context->driver->is_host ? tensor->address : NULL;
    return tensor;
}

TempraValue *tempra_retain(TempraValue *value) {
    value->references++;
    return value;
}

void tempra_drop(TempraContext *context, TempraValue *value) {
    if (!value || --value->references) return;
    if (value->block) {
        value->block->next = context->free_blocks[value->block->size_class];
        context->free_blocks[value->block->size_class] = value->block;
    }
    TempraList *list = value->list;
    if (list && --list->references == 0) {
        for (int64_t n = 0; n < list->length; n++) tempra_drop(context, list->items[n]);
        free(list->items);
        free(list);
    }
    free(value);
}

void tempra_store(TempraContext *context, int32_t slot, TempraValue *value) {
    tempra_drop(context, context->slots[slot]);
    context->slots[slot] = value;
}

/* The last slots go first, so that the next run finds its blocks in the order that this one did.
 * A GPU's graphs then need no new addresses. */
void tempra_clear_slots(TempraContext *context) {
    for (int32_t slot = context->program->slot_count; slot--;) tempra_store(context, slot, NULL);
}

/* All at once, since a loop's body may swap its states. */
void tempra_assign(TempraContext *context, int32_t count, const int32_t *targets,
                   const int32_t *sources) {
    TempraValue *values[count + 1];
    for (int32_t n = 0; n < count; n++) values[n] = tempra_retain(context->slots[sources[n]]);
    for (int32_t n = 0; n < count; n++) tempra_store(context, targets[n], values[n]);
}

int64_t tempra_size_of(const TempraContext *context, int32_t slot, int32_t axis) {
    return context->slots[slot]->shape[axis];
}

bool tempra_new_tensor(TempraContext *context, int32_t slot, TempraType type, int32_t rank,
                       const int64_t *shape) {
    tempra_store(context, slot, NULL); /* so that a loop's next round can use the same block */
    return (context->slots[slot] = tempra_empty(context, type, rank, shape)) != NULL;
}

bool tempra_new_scalar(TempraContext *context, int32_t slot, TempraType type, uint64_t bits) {
    TRY(tempra_new_tensor(context, slot, type, 0, NULL));
    TempraValue *tensor = context->slots[slot];
    tensor->scalar = bits;
    tensor->host = &tensor->scalar;
    return tempra_copy(context, tensor->address, tensor->host, tensor->bytes);
}

static int64_t integer_at(const char *data, TempraType type) {
    int32_t bytes = tempra_type_bytes(type), spare_bits = 64 - 8 * bytes;
    uint64_t bits = 0;
    memcpy(&bits, data, (size_t)bytes);
    if (type == TEMPRA_TYPE_BOOL) return bits != 0;
    bool is_signed = type == TEMPRA_TYPE_INT8 || type == TEMPRA_TYPE_INT16 ||
                     type == TEMPRA_TYPE_INT32 || type == TEMPRA_TYPE_INT64;
    if (is_signed) return (int64_t)(bits << spare_bits) >> spare_bits;
    return bits > INT64_MAX ? INT64_MAX : (int64_t)bits;
}

/* The elements of a small tensor of integers or booleans. */
bool tempra_read(TempraContext *context, int32_t slot, int64_t *elements) {
    const TempraValue *tensor = context->slots[slot];
    const char *data = tensor->host;
    char downloaded[tensor->bytes + 1];
    if (!data) {
        TRY(tempra_copy(context, downloaded, tensor->address, tensor->bytes));
        TRY(tempra_wait(context));
        data = downloaded;
    }
    for (int64_t at = 0; at < tensor->bytes; at += tempra_type_bytes(tensor->type))
        *elements++ = integer_at(data + at, tensor->type);
    return true;
}
