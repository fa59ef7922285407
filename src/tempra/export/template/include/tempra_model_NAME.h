#pragma once

#include "tempra.h"

#ifdef __cplusplus
extern "C" {
#endif

/* This export's model, for tempra_open. */
TEMPRA_API const TempraModel *tempra_model_NAME(void);

#ifdef __cplusplus
}
#endif
