// The fine test of a module's quantised kernels. boards/probe.py defines its entry.
#pragma once

#include "include/skd.h"

// Succeeds at once for a module without that entry.
skd_status probe_kernels(skd_model *model, skd_error *error);
