/* Runs the model once on inputs of zeros, and describes its outputs.
 *
 *     example weights.bin [SIZE]      SIZE is that of every free dimension, 1 by default
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "tempra_model_NAME.h"

static TempraError error;

static void check(TempraStatus status) {
    if (status == TEMPRA_OK) return;
    fprintf(stderr, "%s\n", error.message);
    exit(EXIT_FAILURE);
}

/* The context keeps the address, so the memory must outlive its runs. */
static void *set_zeros(TempraContext *context, int32_t index, const TempraPort *port,
                       int64_t size) {
    int64_t shape[port->rank + 1], count = 1;
    for (int32_t axis = 0; axis < port->rank; axis++)
        count *= shape[axis] = port->shape[axis] < 0 ? size : port->shape[axis];
    void *zeros = calloc((size_t)count, (size_t)tempra_type_bytes(port->type));
    check(tempra_set_input(context, index, port->type, zeros, shape, port->rank, &error));
    return zeros;
}

int main(int argc, char **argv) {
    TempraEngine *engine;
    TempraContext *context;
    check(tempra_open(tempra_model_NAME(), argc > 1 ? argv[1] : "weights.bin", NULL, &engine,
                      &error));
    check(tempra_create_context(engine, &context, &error));
    printf("On %s, as %s:\n", tempra_device(engine), tempra_target(engine));

    void *inputs[tempra_input_count(engine) + 1];
    for (int32_t n = 0; n < tempra_input_count(engine); n++) {
        const TempraPort *port = tempra_input(engine, n);
        printf("  input  %s: %s%s\n", port->name, tempra_type_name(port->type), port->shape_text);
        inputs[n] = set_zeros(context, n, port, argc > 2 ? atoi(argv[2]) : 1);
    }
    check(tempra_run(context, &error));
    for (int32_t n = 0; n < tempra_output_count(engine); n++) {
        TempraView output;
        check(tempra_get_output(context, n, &output, &error));
        printf("  output %s: %s[", tempra_output(engine, n)->name, tempra_type_name(output.type));
        for (int32_t axis = 0; axis < output.rank; axis++)
            printf("%s%" PRId64, axis ? ", " : "", output.shape[axis]);
        printf("]\n");
    }

    tempra_destroy_context(context);
    for (int32_t n = 0; n < tempra_input_count(engine); n++) free(inputs[n]);
    tempra_close(engine);
    return EXIT_SUCCESS;
}
