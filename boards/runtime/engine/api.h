// What the functions of skd.h share: their errors, and structures that begin with their size.
#pragma once

#include "base.h"

// Both return the status that they describe.
skd_status describe_failure(skd_error *error, skd_status status, const char *message);
skd_status refuse_null(skd_error *error);

// A structure is no smaller than in the first release, which ended with `last`.
#define FIRST_SIZE(type, last) (offsetof(type, last) + sizeof(((type *)0)->last))

size_t size_of_struct(Trap *trap, const void *given, size_t first_size);
// Fields that the caller's version lacks stay zero. Those that ours lacks must be zero.
void read_struct(Trap *trap, void *ours, size_t our_size, const void *given, size_t first_size);
// size_of_struct must have accepted `given`.
void write_struct(void *given, const void *ours, size_t our_size);
