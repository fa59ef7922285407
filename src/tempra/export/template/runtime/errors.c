/* Composing messages. One that is too long is cut short. */
#include <stdarg.h>
#include <stdio.h>

#include "runtime.h"

static void append_formatted(TempraError *error, const char *format, va_list arguments) {
    size_t used = strlen(error->message);
    vsnprintf(error->message + used, sizeof error->message - used, format, arguments);
}

void tempra_begin_error(TempraError *error, TempraStatus status) {
    error->status = status;
    error->message[0] = '\0';
}

bool tempra_fail(TempraError *error, TempraStatus status, const char *format, ...) {
    tempra_begin_error(error, status);
    va_list arguments;
    va_start(arguments, format);
    append_formatted(error, format, arguments);
    va_end(arguments);
    return false;
}

bool tempra_append(TempraError *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append_formatted(error, format, arguments);
    va_end(arguments);
    return false;
}

void tempra_append_shape(TempraError *error, int32_t rank, const int64_t *shape) {
    tempra_append(error, "[");
    for (int32_t axis = 0; axis < rank; axis++)
        tempra_append(error, "%s%" PRId64, axis ? ", " : "", shape[axis]);
    tempra_append(error, "]");
}

/* printf has no conversion for 128 bits. */
static void append_size(TempraError *error, TempraSize size) {
    if (size / 10) append_size(error, size / 10);
    else if (size < 0) tempra_append(error, "-");
    tempra_append(error, "%d", abs((int)(size % 10)));
}

bool tempra_report(TempraContext *context, TempraStatus status, const char *text,
                   const TempraSize *numbers) {
    TempraError *error = &context->error;
    tempra_begin_error(error, status);
    for (; *text; text++) {
        if (*text == '%' && *++text == 'd') append_size(error, *numbers++);
        else tempra_append(error, "%c", *text);
    }
    return false;
}

TempraStatus tempra_finish(bool succeeded, const TempraError *failure, TempraError *error) {
    if (succeeded) return TEMPRA_OK;
    if (error) *error = *failure;
    return failure->status;
}

TempraStatus tempra_null_argument(const char *function, TempraError *error) {
    if (error) tempra_fail(error, TEMPRA_ERROR_INPUT, "%s was given a null pointer", function);
    return TEMPRA_ERROR_INPUT;
}

bool tempra_check_index(const char *kind, int32_t index, int32_t count, TempraError *error) {
    if (index >= 0 && index < count) return true;
    return tempra_fail(error, TEMPRA_ERROR_INPUT,
                       "the engine has no %s %d\n  it has %d, numbered from 0", kind, index, count);
}
