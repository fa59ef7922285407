/* Running a stage from a script, once or many times. `slots` has its inputs, then its outputs. */
#include "script.h"

#define ROW_BYTES 16 /* The rows that a repeated stage writes are padded to multiples of this. */

bool tempra_run_stage(TempraContext *context, int32_t number, const int32_t *slots) {
    TempraPlan *plan = tempra_find_plan(context, number, 1);
    TRY(plan);
    const TempraStage *stage = plan->stage;
    const int64_t *shape = plan->shapes;
    for (int32_t n = 0; n < stage->output_count; shape += stage->outputs[n++].rank) {
        const TempraPort *port = &stage->outputs[n];
        TRY(tempra_new_tensor(context, slots[stage->input_count + n], port->type, port->rank,
                              shape));
    }
    int32_t ports = stage->input_count + stage->output_count;
    int64_t addresses[ports + 1];
    for (int32_t n = 0; n < ports; n++) addresses[n] = (intptr_t)context->slots[slots[n]]->address;
    return tempra_start(context, plan, addresses);
}

/* States take turns between a result and a spare tensor, so that the last round writes the result.
 * Matrices give and take one row in each round. */
static void fill_addresses(const TempraContext *context, const TempraPlan *plan,
                           const int32_t *slots, int32_t states, int32_t scanned,
                           TempraValue *const *spares, int64_t *addresses) {
    int32_t inputs = plan->stage->input_count, ports = inputs + plan->stage->output_count;
    for (int64_t round = 0; round < plan->rounds; round++, addresses += ports) {
        for (int32_t n = 0; n < ports; n++) {
            const TempraValue *tensor = context->slots[slots[n]];
            bool is_new_state = n >= inputs && n < inputs + states;
            if (is_new_state && (plan->rounds - round) % 2 == 0) tensor = spares[n - inputs];
            addresses[n] = (intptr_t)tensor->address;
            if (n < states && round > 0) addresses[n] = addresses[n + inputs - ports];
            else if ((n >= states && n < states + scanned) || n >= inputs + states)
                addresses[n] += round * tensor->shape[1] * tempra_type_bytes(tensor->type);
        }
    }
}

static bool repeat(TempraContext *context, TempraPlan *plan, const int32_t *slots, int32_t states,
                   int32_t scanned, TempraValue **spares) {
    int32_t inputs = plan->stage->input_count, ports = inputs + plan->stage->output_count;
    for (int32_t n = 0; n < states; n++) {
        const TempraValue *like = context->slots[slots[n]];
        TRY(tempra_new_tensor(context, slots[inputs + n], like->type, like->rank, like->shape));
        TRY(spares[n] = tempra_empty(context, like->type, like->rank, like->shape));
    }
    int64_t *addresses = tempra_calloc(&context->error, plan->rounds, ports * sizeof *addresses);
    TRY(addresses);
    fill_addresses(context, plan, slots, states, scanned, spares, addresses);
    bool is_started = tempra_start(context, plan, addresses);
    free(addresses);
    return is_started;
}

/* The inputs are states, matrices with a row for each round, and what every round reads. The
 * outputs are the last states, then matrices whose rows have `row_bytes`. */
bool tempra_repeat_stage(TempraContext *context, int32_t number, const int32_t *slots,
                         int64_t rounds, int32_t states, int32_t scanned,
                         const int64_t *row_bytes) {
    const TempraStage *stage = &context->program->stages[number];
    const int32_t *outputs = slots + stage->input_count;
    for (int32_t n = states; n < stage->output_count; n++) {
        TempraType type = stage->outputs[n].type;
        int64_t padded =
            tempra_narrow(context, ((TempraSize)*row_bytes++ + ROW_BYTES - 1) & -ROW_BYTES);
        int64_t shape[] = {rounds, padded / tempra_type_bytes(type)};
        TRY(tempra_new_tensor(context, outputs[n], type, 2, shape));
    }
    if (rounds == 0) {
        tempra_assign(context, states, outputs, slots);
        return true;
    }
    TempraPlan *plan = tempra_find_plan(context, number, rounds);
    TRY(plan);
    TempraValue *spares[states + 1];
    memset(spares, 0, sizeof spares);
    bool is_started = repeat(context, plan, slots, states, scanned, spares);
    for (int32_t n = states; n--;) tempra_drop(context, spares[n]);
    return is_started;
}
