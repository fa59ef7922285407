/* A context's plans: what follows from a stage's sizes, worked out once and kept. */
#include "runtime.h"

#define MOST_PLANS 64 /* for each stage */

static void free_plans(TempraContext *context, TempraPlan **list) {
    while (*list) {
        TempraPlan *plan = *list;
        *list = plan->next;
        context->driver->forget(plan);
        free(plan);
    }
}

void tempra_drop_plans(TempraContext *context) {
    context->ready = NULL;
    for (int32_t stage = 0; context->plans && stage < context->program->stage_count; stage++)
        free_plans(context, &context->plans[stage]);
}

bool tempra_reserve_arena(TempraContext *context, TempraPlan *plan, TempraSize bytes,
                          int64_t *address) {
    TempraError *error = &context->error;
    TRY(tempra_check_overflow(context));
    const int64_t *shape = plan->shapes;
    for (int32_t n = 0; n < plan->stage->output_count; n++) {
        const TempraPort *output = &plan->stage->outputs[n];
        if (tempra_bytes_of(output->type, output->rank, shape) < 0) {
            tempra_fail(error, TEMPRA_ERROR_SHAPE, "output '%s' is too large with ", output->name);
            return tempra_append_symbols(context, INT32_MAX);
        }
        shape += output->rank;
    }
    if (bytes > MOST_BYTES) {
        tempra_fail(error, TEMPRA_ERROR_SHAPE, "the activations are too large with ");
        return tempra_append_symbols(context, INT32_MAX);
    }
    if (bytes > context->arena.bytes) tempra_drop_plans(context); /* They point into the old one. */
    TRY(tempra_reserve(context, &context->arena, (int64_t)bytes, false, "the activations"));
    *address = (intptr_t)context->arena.address;
    return true;
}

void tempra_add_launch(TempraPlan *plan, TempraLaunch launch) {
    if (launch.blocks[0] > 0) plan->launches[plan->launch_count++] = launch;
}

static TempraPlan *new_plan(TempraContext *context, const TempraStage *stage, int64_t rounds) {
    int32_t sizes = tempra_total_rank(stage->output_count, stage->outputs);
    int32_t words = stage->symbol_count + stage->cell_count + sizes;
    size_t tables = stage->step_count * sizeof(TempraLaunch) + words * sizeof(int64_t);
    TempraPlan *plan = tempra_calloc(&context->error, 1, sizeof *plan + tables);
    if (!plan) return NULL;
    plan->stage = stage;
    plan->rounds = rounds;
    plan->launches = (TempraLaunch *)(plan + 1);
    plan->key = (int64_t *)(plan->launches + stage->step_count);
    plan->cells = plan->key + stage->symbol_count;
    plan->shapes = plan->cells + stage->cell_count;

    for (int32_t n = 0; n < stage->symbol_count; n++)
        plan->key[n] = context->symbols[stage->symbols[n]];
    int64_t *cell = plan->cells + stage->input_count + stage->output_count;
    *cell++ = (intptr_t)context->status.address;
    for (int32_t n = 0; n < stage->buffer_count; n++) {
        const TempraBuffer *buffer = &context->program->buffers[stage->buffers[n]];
        *cell++ = (intptr_t)(buffer->storage == TEMPRA_PERSISTENT
                                 ? context->persistent.address + buffer->offset
                                 : context->engine->addresses[stage->buffers[n]]);
    }
    if (stage->plan(context, plan) && tempra_check_overflow(context)) return plan;
    free(plan);
    return NULL;
}

static bool suits(const TempraContext *context, const TempraPlan *plan, int64_t rounds) {
    for (int32_t n = 0; n < plan->stage->symbol_count; n++)
        if (plan->key[n] != context->symbols[plan->stage->symbols[n]]) return false;
    return plan->rounds == rounds;
}

/* The plan for the symbols' present values. It is valid until the next call. */
TempraPlan *tempra_find_plan(TempraContext *context, int32_t stage, int64_t rounds) {
    if (!tempra_check_overflow(context)) return NULL;
    TempraPlan **link = &context->plans[stage];
    for (int32_t seen = 1; *link && !suits(context, *link, rounds); seen++) {
        if (seen == MOST_PLANS) free_plans(context, link);
        else link = &(*link)->next;
    }
    TempraPlan *plan = *link;
    if (plan) *link = plan->next;
    else plan = new_plan(context, &context->program->stages[stage], rounds);
    if (!plan) return NULL;
    plan->next = context->plans[stage];
    return context->plans[stage] = plan;
}

/* A kernel whose check fails writes its fault's number and the offending value. A GPU's threads
 * race, so there each fault has a word of its own for the value. */
static bool check_status(TempraContext *context) {
    int64_t *words = (int64_t *)context->status.address, code = words[0];
    if (code == 0) return true;
    words[0] = 0;
    return context->program->report_fault(context, code,
                                          words[context->driver->is_host ? 1 : code]);
}

bool tempra_start(TempraContext *context, TempraPlan *plan, const int64_t *addresses) {
    TRY(context->driver->start(context, plan, addresses));
    return !context->driver->is_host || check_status(context);
}

bool tempra_wait(TempraContext *context) {
    return context->driver->wait(context, &context->error) && check_status(context);
}
