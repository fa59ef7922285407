/* Compares the outputs of each target that runs here with those that Python computed.
 *
 *     check weights.bin samples.bin [PLUGIN_LIBRARY...]
 *
 * The target that computed the samples gives the same bits, if the C library's math functions are
 * the same too. Other targets round differently, and must be within the samples' tolerances.
 */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tempra_model_NAME.h"

enum { SKIPPED = 77 };
typedef enum { SAME_BITS, CLOSE, FAILED } Verdict;

typedef struct {
    double tolerance;
    int64_t rank;
    const int64_t *shape;
    int64_t bytes;
    const char *data;
} Tensor;

static const int64_t *file_end;

static const int64_t *take(const int64_t **cursor, int64_t words) {
    if (words < 0 || words > file_end - *cursor) {
        puts("the samples are damaged");
        exit(EXIT_FAILURE);
    }
    return (*cursor += words) - words;
}

static Tensor next_tensor(const int64_t **cursor) {
    Tensor tensor;
    memcpy(&tensor.tolerance, take(cursor, 1), sizeof(double));
    tensor.rank = *take(cursor, 1);
    tensor.shape = take(cursor, tensor.rank);
    tensor.bytes = *take(cursor, 1);
    tensor.data = (const char *)take(cursor, tensor.bytes / 8 + (tensor.bytes % 8 != 0));
    return tensor;
}

static double from_half(uint16_t bits, int fraction_bits) {
    int top = 0x7FFF >> fraction_bits, exponent = (bits & 0x7FFF) >> fraction_bits;
    double fraction = ldexp(bits & ((1 << fraction_bits) - 1), -fraction_bits);
    double size = exponent == top ? (fraction ? NAN : INFINITY)
                  : exponent      ? ldexp(1 + fraction, exponent - top / 2)
                                  : ldexp(fraction, 1 - top / 2);
    return bits >> 15 ? -size : size;
}

/* Floats of 8 bits or fewer are compared by their codes, which rise with their sizes. */
static double element(const void *data, TempraType type, int64_t n) {
    switch (type) {
    case TEMPRA_TYPE_FLOAT16: return from_half(((const uint16_t *)data)[n], 10);
    case TEMPRA_TYPE_BFLOAT16: return from_half(((const uint16_t *)data)[n], 7);
    case TEMPRA_TYPE_FLOAT32: return ((const float *)data)[n];
    case TEMPRA_TYPE_FLOAT64: return ((const double *)data)[n];
    case TEMPRA_TYPE_INT8: return ((const int8_t *)data)[n];
    case TEMPRA_TYPE_INT16: return ((const int16_t *)data)[n];
    case TEMPRA_TYPE_INT32: return ((const int32_t *)data)[n];
    case TEMPRA_TYPE_INT64: return (double)((const int64_t *)data)[n];
    case TEMPRA_TYPE_UINT16: return ((const uint16_t *)data)[n];
    case TEMPRA_TYPE_UINT32: return ((const uint32_t *)data)[n];
    case TEMPRA_TYPE_UINT64: return (double)((const uint64_t *)data)[n];
    default: return ((const uint8_t *)data)[n];
    }
}

static Verdict compare(const char *name, TempraView actual, Tensor expected) {
    if (isinf(expected.tolerance)) return CLOSE; /* The model draws numbers without a seed. */
    if (actual.bytes != expected.bytes || actual.rank != expected.rank ||
        memcmp(actual.shape, expected.shape, actual.rank * sizeof(int64_t)) != 0) {
        printf("output '%s' has another shape than in Python\n", name);
        return FAILED;
    }
    if (memcmp(actual.data, expected.data, (size_t)actual.bytes) == 0) return SAME_BITS;

    int64_t count = actual.bytes / tempra_type_bytes(actual.type);
    double rms = 0;
    for (int64_t n = 0; n < count; n++) {
        double wanted = element(expected.data, actual.type, n);
        if (isfinite(wanted)) rms += wanted * wanted / (double)count;
    }
    rms = sqrt(rms);
    for (int64_t n = 0; n < count; n++) {
        double got = element(actual.data, actual.type, n);
        double wanted = element(expected.data, actual.type, n);
        if (got == wanted || (isnan(got) && isnan(wanted))) continue;
        if (isfinite(wanted) && fabs(got - wanted) <= expected.tolerance * (fabs(wanted) + rms))
            continue;
        printf("element %" PRId64 " of output '%s' is %.9g, not %.9g\n", n, name, got, wanted);
        return FAILED;
    }
    return CLOSE;
}

static Verdict failure(const TempraError *error) {
    puts(error->message);
    return FAILED;
}

static Verdict check_sample(TempraEngine *engine, TempraContext *context, const int64_t **cursor) {
    TempraError error;
    for (int32_t n = 0; n < tempra_input_count(engine); n++) {
        const TempraPort *port = tempra_input(engine, n);
        Tensor input = next_tensor(cursor);
        if (tempra_set_input(context, n, port->type, input.data, input.shape, (int32_t)input.rank,
                             &error))
            return failure(&error);
    }
    if (tempra_run(context, &error)) return failure(&error);
    Verdict worst = SAME_BITS;
    for (int32_t n = 0; n < tempra_output_count(engine); n++) {
        const TempraPort *port = tempra_output(engine, n);
        TempraView output;
        if (tempra_get_output(context, n, &output, &error)) return failure(&error);
        Verdict verdict = compare(port->name, output, next_tensor(cursor));
        if (verdict > worst) worst = verdict;
    }
    return worst;
}

static Verdict check_engine(TempraEngine *engine, const int64_t *file) {
    TempraError error;
    TempraContext *context;
    if (tempra_create_context(engine, &context, &error)) return failure(&error);
    Verdict worst = SAME_BITS;
    for (int64_t pass = 0; pass < file[0]; pass++) {
        const int64_t *cursor = file + 2;
        for (int64_t n = 0; n < file[1] && worst != FAILED; n++) {
            Verdict verdict = check_sample(engine, context, &cursor);
            if (verdict > worst) worst = verdict;
        }
    }
    tempra_destroy_context(context);
    return worst;
}

static int64_t *read_samples(const char *path) {
    FILE *file = fopen(path, "rb");
    long bytes = file && fseek(file, 0, SEEK_END) == 0 ? ftell(file) : 0;
    int64_t *words = bytes >= 16 ? malloc((size_t)bytes) : NULL;
    if (!words || fseek(file, 0, SEEK_SET) != 0 || fread(words, (size_t)bytes, 1, file) != 1) {
        printf("%s: cannot read the samples\n", path);
        exit(EXIT_FAILURE);
    }
    fclose(file);
    file_end = words + bytes / 8;
    return words;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        puts("usage: check weights.bin samples.bin [PLUGIN_LIBRARY...]");
        return EXIT_FAILURE;
    }
    int64_t *file = read_samples(argv[2]);
    bool has_samples = file[1] > 0;
    int opened = 0, failed = 0;
    TempraOptions options = {.plugins = (const char *const *)argv + 3};
    for (int32_t n = 0; (options.target = tempra_target_name(tempra_model_NAME(), n)); n++) {
        TempraEngine *engine;
        TempraError error;
        if (tempra_open(tempra_model_NAME(), argv[1], &options, &engine, &error)) {
            printf("%s: not run: %s\n", options.target, error.message);
            failed += error.status != TEMPRA_ERROR_DEVICE;
            continue;
        }
        static const char *const VERDICTS[] = {"the same bits", "within tolerance", "FAILED"};
        Verdict verdict = check_engine(engine, file);
        printf("%s: %s\n", options.target,
               has_samples ? VERDICTS[verdict] : "there are no samples");
        opened++;
        failed += verdict == FAILED;
        tempra_close(engine);
    }
    free(file);
    return failed || !opened ? EXIT_FAILURE : has_samples ? EXIT_SUCCESS : SKIPPED;
}
