/* Checked arithmetic on sizes. Division rounds down, and gives 0 for a divisor of 0. */
#include "runtime.h"

static TempraSize overflow(TempraContext *context) {
    context->has_overflowed = true;
    return 0;
}

TempraSize tempra_symbol(const TempraContext *context, int32_t symbol) {
    return context->symbols[symbol];
}

TempraSize tempra_add(TempraContext *context, TempraSize a, TempraSize b) {
    TempraSize sum;
    return __builtin_add_overflow(a, b, &sum) ? overflow(context) : sum;
}

TempraSize tempra_multiply(TempraContext *context, TempraSize a, TempraSize b) {
    TempraSize product;
    return __builtin_mul_overflow(a, b, &product) ? overflow(context) : product;
}

TempraSize tempra_divide(TempraContext *context, TempraSize a, TempraSize b) {
    if (b == 0 || b == -1) return tempra_multiply(context, a, b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

TempraSize tempra_modulo(TempraContext *context, TempraSize a, TempraSize b) {
    if (b == 0 || b == -1) return 0;
    TempraSize rest = a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

TempraSize tempra_min(TempraContext *context, TempraSize a, TempraSize b) { return a < b ? a : b; }

TempraSize tempra_max(TempraContext *context, TempraSize a, TempraSize b) { return a > b ? a : b; }

/* The first aligned offset after a buffer in the arena. */
TempraSize tempra_end_of(TempraContext *context, TempraSize start, TempraSize bytes) {
    if (bytes < 0) return overflow(context);
    return tempra_add(context, start, tempra_add(context, bytes, ALIGNMENT - 1) & -ALIGNMENT);
}

int64_t tempra_narrow(TempraContext *context, TempraSize size) {
    return (int64_t)(size < INT64_MIN || size > INT64_MAX ? overflow(context) : size);
}
