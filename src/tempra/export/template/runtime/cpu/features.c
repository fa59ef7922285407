/* The processor's instruction sets. */
#include <string.h>

#include "host.h"

#if defined(__aarch64__)
#include <sys/auxv.h>

bool tempra_has_feature(const char *name) {
    unsigned long present = getauxval(AT_HWCAP);
    if (strcmp(name, "neon") == 0) return present & HWCAP_ASIMD;
    return strcmp(name, "dotprod") == 0 && present & HWCAP_ASIMDDP;
}

#else
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* The register states that the operating system must save, as bits of XCR0. */
enum { NO_STATE = 0, AVX_STATE = 0x06, AVX512_STATE = 0xE6 };

static const struct {
    const char *name;
    unsigned leaf, subleaf, reg, bit, state;
} FEATURES[] = {
    {"sse4.2", 1, 0, ECX, 20, NO_STATE},
    {"popcnt", 1, 0, ECX, 23, NO_STATE},
    {"fma", 1, 0, ECX, 12, AVX_STATE},
    {"f16c", 1, 0, ECX, 29, AVX_STATE},
    {"bmi", 7, 0, EBX, 3, NO_STATE},
    {"bmi2", 7, 0, EBX, 8, NO_STATE},
    {"avx2", 7, 0, EBX, 5, AVX_STATE},
    {"avxvnni", 7, 1, EAX, 4, AVX_STATE},
    {"avx512f", 7, 0, EBX, 16, AVX512_STATE},
    {"avx512dq", 7, 0, EBX, 17, AVX512_STATE},
    {"avx512bw", 7, 0, EBX, 30, AVX512_STATE},
    {"avx512vl", 7, 0, EBX, 31, AVX512_STATE},
    {"avx512vnni", 7, 0, ECX, 11, AVX512_STATE},
    {"avx512bf16", 7, 1, EAX, 5, AVX512_STATE},
};

static bool has_bit(unsigned leaf, unsigned subleaf, unsigned reg, unsigned bit) {
    unsigned words[4];
    return __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]) &&
           words[reg] >> bit & 1;
}

static unsigned saved_states(void) {
    unsigned low = 0, high;
    bool has_xgetbv = has_bit(1, 0, ECX, 27);
    if (has_xgetbv) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

bool tempra_has_feature(const char *name) {
    for (size_t n = 0; n < sizeof FEATURES / sizeof *FEATURES; n++) {
        if (strcmp(name, FEATURES[n].name) != 0) continue;
        return has_bit(FEATURES[n].leaf, FEATURES[n].subleaf, FEATURES[n].reg, FEATURES[n].bit) &&
               (saved_states() & FEATURES[n].state) == FEATURES[n].state;
    }
    return false;
}
#endif
