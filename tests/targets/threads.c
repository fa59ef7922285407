/* Threads that share one engine of the model NETWORK, each with a context of its own. The engine is
 * closed while they run. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "tempra_model_case.h"

enum { THREADS = 4, ROUNDS = 150, MOST_ROWS = 600, WIDTH = 64, OUTPUTS = 72 };

static float x[MOST_ROWS * WIDTH], expected[MOST_ROWS * OUTPUTS];

static TempraStatus run(TempraContext *context, int64_t rows, int64_t width, TempraView *y) {
    TempraError error;
    tempra_set_input(context, 0, TEMPRA_TYPE_FLOAT32, x, (int64_t[]){rows, width}, 2, &error);
    return tempra_run(context, &error) ?: tempra_get_output(context, 0, y, &error);
}

static void *serve(void *context) {
    for (int64_t round = 0; round < ROUNDS; round++) {
        TempraView y;
        int64_t rows = round * 97 % MOST_ROWS;
        assert(run(context, rows, WIDTH + 1, &y) == TEMPRA_ERROR_INPUT);
        assert(run(context, rows, WIDTH, &y) == TEMPRA_OK && y.shape[0] == rows);
        for (int64_t n = 0; n < rows * OUTPUTS; n++)
            assert(__builtin_fabsf(((float *)y.data)[n] - expected[n]) < 1e-5f);
    }
    tempra_destroy_context(context);
    return NULL;
}

int main(void) {
    for (int n = 0; n < MOST_ROWS * WIDTH; n++) x[n] = (float)(n % 13) / 7;
    TempraEngine *engine;
    assert(tempra_open(tempra_model_case(), "samples.bin", NULL, &engine, NULL) ==
           TEMPRA_ERROR_FILE);
    assert(!tempra_open(tempra_model_case(), "weights.bin", &(TempraOptions){.threads = 3}, &engine,
                        NULL));
    TempraContext *contexts[THREADS];
    for (int n = 0; n < THREADS; n++) assert(!tempra_create_context(engine, &contexts[n], NULL));
    TempraView y;
    assert(run(contexts[0], MOST_ROWS, WIDTH, &y) == TEMPRA_OK);
    memcpy(expected, y.data, sizeof expected);

    pthread_t threads[THREADS];
    for (int n = 0; n < THREADS; n++) pthread_create(&threads[n], NULL, serve, contexts[n]);
    tempra_close(engine);
    for (int n = 0; n < THREADS; n++) pthread_join(threads[n], NULL);
    puts("done");
}
