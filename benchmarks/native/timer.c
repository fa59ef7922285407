/* Loops over an exported engine's public calls, so that Python's own time is not counted. */
#include <time.h>

#include "tempra_model_timed.h"

#define BURST 8 /* enqueues between two waits, so that the stream's queue never fills */

typedef struct {
    const void *data;
    const int64_t *shape;
} Input;

static TempraEngine *engine;
static TempraContext *context;
static TempraError error;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static bool set_inputs(const Input *inputs) {
    for (int32_t n = 0; n < tempra_input_count(engine); n++) {
        const TempraPort *port = tempra_input(engine, n);
        const Input input = inputs[n];
        if (tempra_set_input(context, n, port->type, input.data, input.shape, port->rank, &error))
            return false;
    }
    return true;
}

const char *last_error(void) { return error.status ? error.message : NULL; }

void open_engine(const char *weights) {
    if (tempra_open(tempra_model_timed(), weights, NULL, &engine, &error) == TEMPRA_OK)
        tempra_create_context(engine, &context, &error);
}

void run(const Input *inputs, int count) {
    while (count-- && set_inputs(inputs) && tempra_run(context, &error) == TEMPRA_OK) {
    }
}

/* The host's seconds for one enqueue, with its inputs set each time. */
double enqueue_seconds(const Input *inputs, void *stream) {
    double began = now();
    for (int n = 0; n < BURST; n++)
        if (!set_inputs(inputs) || tempra_enqueue(context, stream, &error)) return 0;
    double seconds = (now() - began) / BURST;
    tempra_synchronize(context, &error);
    return seconds;
}
