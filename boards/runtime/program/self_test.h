// The model's known-answer test, as deploy/device/selftest.py makes it from the host.
#pragma once

#include "base.h"

// Fails unless the model gives the logits in `answers`, the contents of its bundle's answers.npz.
// It leaves a session open, which goes with the model.
void test_known_answer(Trap *trap, Arena *arena, skd_model *model, Bytes answers);
