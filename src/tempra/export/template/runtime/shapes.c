/* From the inputs' shapes to the values of the symbols, checked against the profiles. */
#include "runtime.h"
#include "state/state.h"

int64_t tempra_bytes_of(TempraType type, int32_t rank, const int64_t *shape) {
    if (rank < 0) return -1;
    TempraSize bytes = tempra_type_bytes(type);
    for (int32_t axis = 0; axis < rank; axis++) {
        if (shape[axis] < 0) return -1;
        bytes *= shape[axis];
        if (bytes > MOST_BYTES) bytes = MOST_BYTES + 1; /* A later size may still be 0. */
    }
    return bytes > MOST_BYTES ? -1 : (int64_t)bytes;
}

int32_t tempra_total_rank(int32_t count, const TempraPort *ports) {
    int32_t total = 0;
    for (int32_t n = 0; n < count; n++) total += ports[n].rank > 0 ? ports[n].rank : 0;
    return total;
}

void tempra_bind(TempraContext *context, int32_t symbol, int64_t value) {
    if (!context->is_bound[symbol]) context->bound[context->bound_count++] = symbol;
    context->is_bound[symbol] = true;
    context->symbols[symbol] = value;
}

/* Lists the symbols with numbers below `limit` that have values. */
bool tempra_append_symbols(TempraContext *context, int32_t limit) {
    const char *separator = "";
    for (int32_t n = 0; n < context->bound_count; n++) {
        int32_t symbol = context->bound[n];
        if (symbol >= limit) continue;
        tempra_append(&context->error, "%s%s = %" PRId64, separator,
                      context->program->symbol_names[symbol], context->symbols[symbol]);
        separator = ", ";
    }
    return false;
}

bool tempra_check_overflow(TempraContext *context) {
    if (!context->has_overflowed) return true;
    tempra_fail(&context->error, TEMPRA_ERROR_SHAPE, "a size is too large with ");
    return tempra_append_symbols(context, INT32_MAX);
}

bool tempra_report_guard(TempraContext *context, const char *text, const TempraSize *numbers) {
    TRY(tempra_check_overflow(context));
    tempra_report(context, TEMPRA_ERROR_SHAPE, text, numbers);
    int32_t ranged = context->program->ranged_count;
    for (int32_t symbol = 0; symbol < ranged; symbol++) {
        if (context->is_bound[symbol]) {
            tempra_append(&context->error, "\n  the inputs have ");
            return tempra_append_symbols(context, ranged);
        }
    }
    return false;
}

static void append_axis(TempraContext *context, int32_t input, int32_t axis, int32_t symbol) {
    const TempraProgram *program = context->program;
    tempra_append(&context->error, "input %s has %s = %" PRId64 " (axis %d)",
                  program->labels[input], program->symbol_names[symbol],
                  context->bindings[input].shape[axis], axis);
}

/* Says which input gave a symbol its value. */
static void append_source(TempraContext *context, int32_t symbol) {
    const TempraProgram *program = context->program;
    const int32_t *symbols = program->input_symbols;
    for (int32_t input = 0; input < program->input_count; input++) {
        for (int32_t axis = 0; axis < program->inputs[input].rank; axis++) {
            int64_t size = context->bindings[input].shape[axis];
            if (*symbols++ != symbol || size != context->symbols[symbol]) continue;
            append_axis(context, input, axis, symbol);
            return;
        }
    }
    tempra_append(&context->error, "the inputs have %s = %" PRId64, program->symbol_names[symbol],
                  context->symbols[symbol]);
}

/* The first symbol whose value lies outside a profile, or -1. */
static int32_t misfit(const TempraContext *context, int32_t profile) {
    int32_t count = context->program->ranged_count;
    for (int32_t symbol = 0; symbol < count; symbol++) {
        TempraRange range = context->program->ranges[profile * count + symbol];
        int64_t size = context->symbols[symbol];
        if (context->is_bound[symbol] && (size < range.low || size > range.high)) return symbol;
    }
    return -1;
}

bool tempra_check_profiles(TempraContext *context) {
    const TempraProgram *program = context->program;
    for (int32_t profile = 0; profile < program->profile_count; profile++)
        if (misfit(context, profile) < 0) return true;

    TempraError *error = &context->error;
    tempra_begin_error(error, TEMPRA_ERROR_SHAPE);
    for (int32_t profile = 0; profile < program->profile_count; profile++) {
        int32_t symbol = misfit(context, profile);
        TempraRange range = program->ranges[profile * program->ranged_count + symbol];
        append_source(context, symbol);
        tempra_append(error, ", but profile %d was built for %" PRId64, profile, range.low);
        if (range.high == INT64_MAX) tempra_append(error, " or more\n");
        else tempra_append(error, " to %" PRId64 "\n", range.high);
    }
    tempra_append(error, "  rebuild with a profile that includes ");
    return tempra_append_symbols(context, INT32_MAX);
}

static bool bind_input(TempraContext *context, int32_t input, const int32_t *symbols) {
    const TempraBinding *binding = &context->bindings[input];
    if (!binding->is_set) {
        return tempra_fail(&context->error, TEMPRA_ERROR_INPUT, "no array was given for input %s",
                           context->program->labels[input]);
    }
    for (int32_t axis = 0; axis < context->program->inputs[input].rank; axis++) {
        int32_t symbol = symbols[axis];
        if (symbol < 0) continue;
        if (context->is_bound[symbol] && context->symbols[symbol] != binding->shape[axis]) {
            tempra_begin_error(&context->error, TEMPRA_ERROR_SHAPE);
            append_axis(context, input, axis, symbol);
            tempra_append(&context->error, ", but ");
            append_source(context, symbol);
            return tempra_append(&context->error,
                                 "\n  they must agree; if one is meant to broadcast, "
                                 "name them apart with build's input_shapes");
        }
        tempra_bind(context, symbol, binding->shape[axis]);
    }
    return true;
}

/* Binds either the inputs that the context's state keeps, or the caller's own. */
static bool bind_some(TempraContext *context, bool are_kept) {
    const TempraProgram *program = context->program;
    const int32_t *symbols = program->input_symbols;
    for (int32_t n = 0; n < program->input_count; symbols += program->inputs[n++].rank)
        if (tempra_is_kept(context, &program->inputs[n]) == are_kept)
            TRY(bind_input(context, n, symbols));
    return true;
}

bool tempra_bind_inputs(TempraContext *context) {
    while (context->bound_count) context->is_bound[context->bound[--context->bound_count]] = false;
    context->has_overflowed = false;
    /* The capacity is set without tempra_bind, so that messages do not list it. */
    int64_t *capacity = &context->symbols[context->program->capacity_symbol];
    *capacity = 0;
    TRY(bind_some(context, false));
    if (context->state) {
        *capacity = context->state->capacity > 0 ? context->state->capacity : 1;
        tempra_shape_state_inputs(context);
        TRY(bind_some(context, true));
    }
    return tempra_check_profiles(context);
}
