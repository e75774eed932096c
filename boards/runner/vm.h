// The bytecode interpreter.
#pragma once

#include "module.h"

// Takes over the references in `arguments`, and gives those in `results`.
void run_function(Module *module, const Function *function, const Value *arguments, Value *results);
