// The grammar of a whole reply: reasoning, then a schema's value or calls of tools.
#pragma once

#include "text/grammar.h"

// The texts are skd_request's `schema` and `reply_form`. Either may be NULL.
void compile_reply(Grammar *grammar, const char *schema, const char *form);
