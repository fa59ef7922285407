/* The names and sizes of element types. */
#include "tempra.h"

static const struct {
    const char *name;
    int32_t bytes;
} TYPES[] = {
    [TEMPRA_TYPE_FLOAT32] = {"float32", 4},
    [TEMPRA_TYPE_UINT8] = {"uint8", 1},
    [TEMPRA_TYPE_INT8] = {"int8", 1},
    [TEMPRA_TYPE_UINT16] = {"uint16", 2},
    [TEMPRA_TYPE_INT16] = {"int16", 2},
    [TEMPRA_TYPE_INT32] = {"int32", 4},
    [TEMPRA_TYPE_INT64] = {"int64", 8},
    [TEMPRA_TYPE_BOOL] = {"bool", 1},
    [TEMPRA_TYPE_FLOAT16] = {"float16", 2},
    [TEMPRA_TYPE_FLOAT64] = {"float64", 8},
    [TEMPRA_TYPE_UINT32] = {"uint32", 4},
    [TEMPRA_TYPE_UINT64] = {"uint64", 8},
    [TEMPRA_TYPE_BFLOAT16] = {"bfloat16", 2},
    [TEMPRA_TYPE_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1},
    [TEMPRA_TYPE_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", 1},
    [TEMPRA_TYPE_FLOAT8_E5M2] = {"float8_e5m2", 1},
    [TEMPRA_TYPE_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", 1},
    [TEMPRA_TYPE_UINT4] = {"uint4", 1},
    [TEMPRA_TYPE_INT4] = {"int4", 1},
    [TEMPRA_TYPE_FLOAT4_E2M1FN] = {"float4_e2m1fn", 1},
    [TEMPRA_TYPE_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", 1},
    [TEMPRA_TYPE_UINT2] = {"uint2", 1},
    [TEMPRA_TYPE_INT2] = {"int2", 1},
    [TEMPRA_TYPE_FLOAT6_E2M3FN] = {"float6_e2m3fn", 1},
    [TEMPRA_TYPE_FLOAT6_E3M2FN] = {"float6_e3m2fn", 1},
};

int32_t tempra_type_bytes(TempraType type) {
    return (unsigned)type < sizeof TYPES / sizeof *TYPES ? TYPES[type].bytes : 0;
}

const char *tempra_type_name(TempraType type) {
    return tempra_type_bytes(type) ? TYPES[type].name : "unknown";
}
