// A bundle's tables for text. They are all mapped when the model opens, from the folder of its
// weights, and never change, so nothing here needs the model's lock.
#pragma once

#include "text/conversation.h"
#include "text/json.h"
#include "text/tokenizer.h"

typedef struct Tables Tables;

// A table that is missing or unusable fails only those who ask for it. `folder` may be NULL.
void open_tables(skd_model *model, const char *folder);
void close_tables(skd_model *model);

// Each fails with the reason, if `build` found that the board cannot do that part exactly.
const Tokenizer *tokenizer_of(Trap *trap, const skd_model *model);
const Template *template_of(Trap *trap, const skd_model *model);
const Json *settings_of(Trap *trap, const skd_model *model, const char *key);

// Compares the tokenizer and the template with the host's answers, and fails at a difference.
// A part that `build` refused has none. Returns how many answers were compared.
size_t check_text_answers(Trap *trap, const skd_model *model);
