/* What this machine's processor can do, and how much of it this process may use. */
#ifndef TEMPRA_HOST_H
#define TEMPRA_HOST_H

#include <stdbool.h>
#include <stdint.h>

bool tempra_has_feature(const char *name); /* by LLVM's names */
int32_t tempra_usable_cores(void);

#endif
