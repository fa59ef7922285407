/* XXH64 with a seed of 0, for data that is a whole number of its 32-byte stripes. */
#include "runtime.h"

static const uint64_t PRIME1 = 0x9E3779B185EBCA87, PRIME2 = 0xC2B2AE3D27D4EB4F,
                      PRIME3 = 0x165667B19E3779F9, PRIME4 = 0x85EBCA77C2B2AE63;

static uint64_t rotated(uint64_t word, int bits) { return word << bits | word >> (64 - bits); }

static uint64_t mixed(uint64_t sum, uint64_t word) {
    return rotated(sum + word * PRIME2, 31) * PRIME1;
}

uint64_t tempra_checksum(const char *data, int64_t bytes) {
    uint64_t a = PRIME1 + PRIME2, b = PRIME2, c = 0, d = -PRIME1;
    for (const char *end = data + bytes; data < end; data += 32) {
        uint64_t words[4];
        memcpy(words, data, sizeof words);
        a = mixed(a, words[0]);
        b = mixed(b, words[1]);
        c = mixed(c, words[2]);
        d = mixed(d, words[3]);
    }
    uint64_t hash = rotated(a, 1) + rotated(b, 7) + rotated(c, 12) + rotated(d, 18);
    uint64_t sums[] = {a, b, c, d};
    for (int n = 0; n < 4; n++) hash = (hash ^ mixed(0, sums[n])) * PRIME1 + PRIME4;
    hash += (uint64_t)bytes;
    hash = (hash ^ hash >> 33) * PRIME2;
    hash = (hash ^ hash >> 29) * PRIME3;
    return hash ^ hash >> 32;
}
