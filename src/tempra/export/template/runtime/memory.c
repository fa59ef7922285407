/* Blocks of the device's memory or the host's, through the driver. */
#include "runtime.h"

#define MOST_HEADROOM ((int64_t)1 << 28)

static bool out_of_memory(TempraError *error, const char *purpose, int64_t bytes) {
    return tempra_fail(error, TEMPRA_ERROR_DEVICE,
                       "there is not enough memory for %s: %" PRId64 " bytes are needed", purpose,
                       bytes);
}

void *tempra_calloc(TempraError *error, int64_t count, size_t size) {
    void *memory = calloc(count ? (size_t)count : 1, size);
    if (!memory) out_of_memory(error, "the runtime's tables", count * (int64_t)size);
    return memory;
}

bool tempra_allocate(TempraContext *context, TempraMemory *memory, int64_t bytes, bool is_on_host,
                     const char *purpose) {
    is_on_host |= context->driver->is_host;
    if (bytes < ALIGNMENT) bytes = ALIGNMENT;
    char *address = context->driver->allocate(bytes, is_on_host);
    if (!address) return out_of_memory(&context->error, purpose, bytes);
    *memory = (TempraMemory){address, bytes, is_on_host};
    return true;
}

/* Keeps a block that is large enough. One that had to grow gets room to grow further. */
bool tempra_reserve(TempraContext *context, TempraMemory *memory, int64_t bytes, bool is_on_host,
                    const char *purpose) {
    if (!memory->address) return tempra_allocate(context, memory, bytes, is_on_host, purpose);
    if (bytes <= memory->bytes && memory->is_on_host == (is_on_host || context->driver->is_host))
        return true;
    if (context->was_captured) {
        return tempra_fail(&context->error, TEMPRA_ERROR_SHAPE,
                           "%s would have to move, but a CUDA graph has captured this context\n"
                           "  use another context for these shapes",
                           purpose);
    }
    tempra_release(context, memory);
    int64_t roomy = bytes + (bytes / 2 < MOST_HEADROOM ? bytes / 2 : MOST_HEADROOM);
    return tempra_allocate(context, memory, roomy, is_on_host, purpose) ||
           tempra_allocate(context, memory, bytes, is_on_host, purpose);
}

void tempra_release(TempraContext *context, TempraMemory *memory) {
    if (!memory->address) return;
    TempraError ignored; /* A failed device fails the next call too, which reports it. */
    context->driver->wait(context, &ignored);
    context->driver->release(*memory);
    *memory = (TempraMemory){0};
}

bool tempra_copy(TempraContext *context, void *target, const void *source, int64_t bytes) {
    TempraCopy copy = {.target = target, .source = source, .bytes = bytes, .count = 1};
    return bytes == 0 || context->driver->copy(context, copy);
}
