// From an OpenAI request's messages and tools to the text of a prompt, as the host's Prompter does.
#pragma once

#include "text/json.h"

// A view of a mapped template.table, which must outlive it. Threads may share it.
typedef struct {
  Bytes table;
  // Unless it is 0, templates see this many seconds after 1970, in UTC, and not the local time.
  // Set it in a copy, for a text that must be the same on any day.
  int32_t fixed_time;
} Template;

void open_template(Trap *trap, Template *template, Bytes table);
// False for a model without a chat template, which takes plain text.
bool has_template(const Template *template);
// Whether the source of one of the model's templates holds the word.
bool template_mentions(const Template *template, Bytes word);

// Takes a prompt, a message or a list of them. Returns a list in transformers' format.
const Json *read_messages(Trap *trap, Arena *arena, const Json *given);
// Takes a list of tools, bare or wrapped, and returns them wrapped. NULL or null gives an empty
// list.
const Json *read_tools(Trap *trap, Arena *arena, const Json *given);

// Whether the template leaves tools out, so that they get the default tool prompt.
bool ignores_tools(Trap *trap, const Template *template, const Json *tools);

// Appends the conversation, and the opening of the assistant's turn. `messages` and `tools` come
// from the readers above; `arguments` is an object of the template's own variables. The last two
// may be NULL.
void render_conversation(Trap *trap, const Template *template, const Json *messages,
                         const Json *tools, const Json *arguments, Array *text);
