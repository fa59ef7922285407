/* The keys of random operators. Kernels hash a key with each element's position. */
#include <sys/random.h>

#include "script.h"

bool tempra_seed_generators(TempraContext *context) {
    int32_t count = context->program->generator_count;
    TRY(context->generators = tempra_calloc(&context->error, count, sizeof(TempraGenerator)));
    for (int32_t n = 0; n < count; n++) context->generators[n] = context->program->generators[n];
    return true;
}

static uint64_t next_key(TempraGenerator *generator) {
    typedef unsigned __int128 Word;
    const Word multiplier = (Word)TEMPRA_WIDE(0x2360ED051FC65DA4, 0x4385DF649FCCF645);
    Word state = (Word)generator->state * multiplier + (Word)generator->increment;
    generator->state = (TempraSize)state;
    uint64_t folded = (uint64_t)(state >> 64) ^ (uint64_t)state;
    unsigned turn = (unsigned)(state >> 122);
    return folded >> turn | folded << (-turn & 63);
}

/* With no seed each key comes from the system, so that forked processes do not draw alike. */
bool tempra_draw(TempraContext *context, int32_t slot, int32_t number) {
    uint64_t key;
    if (context->generators[number].increment) key = next_key(&context->generators[number]);
    else if (getentropy(&key, sizeof key) != 0)
        return tempra_fail(&context->error, TEMPRA_ERROR_DEVICE, "the system gave no random key");
    return tempra_new_scalar(context, slot, TEMPRA_TYPE_UINT64, key);
}
