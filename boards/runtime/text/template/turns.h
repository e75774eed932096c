// Works on messages and tools that read_messages and read_tools have checked.
#pragma once

#include "text/json_text.h"
#include "text/template/table.h"

const Json *new_turn(Trap *trap, Arena *arena, Bytes role, Bytes content);
bool has_role(const Json *message, const char *role);

// Whether the first message, the system prompt, lists the tools itself.
bool names_all_tools(const Json *messages, const Json *tools);

// Returns the conversation with the default tool prompt, whose wording is in `words`.
const Json *with_tool_prompt(Trap *trap, Arena *arena, const Json *words, const Json *messages,
                             const Json *tools, Array *scratch);
