#include "text/calls/forms.h"

#include "text/json_text.h"

enum { MOST_TOOLS = 512, LONGEST_NAME = 256 };

#define LIST(name) #name, offsetof(Forms, name)

static const struct {
  const char *key;
  uint16_t offset;
  bool may_have_empty;
} lists[] = {
    {LIST(markers), false},
    {LIST(reasoning_closers), false},
    {LIST(call_closers), true},
    {LIST(mentioned_openers), false},
    {LIST(raw_quotes), false},
    {LIST(null_words), false},
    {LIST(false_words), false},
    {LIST(true_words), false},
    {LIST(frames), true},
    {LIST(tags), true},
    {LIST(wrappers), false},
    {LIST(holding_keys), false},
    {LIST(name_keys), false},
    {LIST(argument_keys), false},
    {LIST(ignored_keys), false},
    {LIST(fences), false},
    {LIST(namespaces), false},
    {LIST(naming_fields), false},
    {LIST(argument_openers), false},
};

static _Noreturn void refuse_settings(Trap *trap) {
  damaged(trap, "its table of call formats is not whole");
}

static Texts read_list(Trap *trap, Arena *arena, const Json *list, bool may_have_empty) {
  if (!is_json(list, JSON_ARRAY)) refuse_settings(trap);
  Bytes *items = keep(trap, arena, list->count, sizeof *items), *next = items;
  for (const Json *each = list->first; each; each = each->next) {
    if (each->kind != JSON_STRING || !(each->text.size || may_have_empty)) refuse_settings(trap);
    *next++ = each->text;
  }
  return (Texts){items, list->count};
}

static Texts read_names(Trap *trap, Arena *arena, const Json *tools) {
  size_t count = tools ? tools->count : 0;
  if (count > MOST_TOOLS)
    fail(trap, SKD_TOO_LONG, "there are more tools than the limit of %d", MOST_TOOLS);
  Bytes *names = keep(trap, arena, count, sizeof *names), *next = names;
  for (const Json *tool = tools ? tools->first : NULL; tool; tool = tool->next) {
    const Json *name = member(member(tool, "function"), "name");
    if (!is_json(name, JSON_STRING) || !name->text.size)
      fail(trap, SKD_INVALID, "a tool has no name");
    if (name->text.size > LONGEST_NAME)
      fail(trap, SKD_TOO_LONG, "a tool's name is longer than the limit of %d bytes", LONGEST_NAME);
    *next++ = name->text;
  }
  return (Texts){names, count};
}

static Texts list_heads(Trap *trap, Arena *arena, const Forms *forms) {
  size_t count = 0;
  Bytes *heads = keep(trap, arena, forms->fences.count + 2 + 2 * forms->names.count, sizeof *heads);
  for (size_t i = 0; i < forms->fences.count; i++) heads[count++] = forms->fences.items[i];
  heads[count++] = bytes_of("{");
  heads[count++] = bytes_of("[");
  for (size_t i = 0; i < 2 * forms->names.count; i++) {
    Bytes name = forms->names.items[i / 2];
    uint8_t *head = memcpy(keep(trap, arena, name.size + 1, 1), name.data, name.size);
    head[name.size] = i % 2 ? '{' : '(';
    heads[count++] = (Bytes){head, name.size + 1};
  }
  return (Texts){heads, count};
}

void read_forms(Trap *trap, Arena *arena, const Json *settings, const Json *tools, Forms *forms) {
  for (size_t i = 0; i < COUNT(lists); i++)
    *(Texts *)((char *)forms + lists[i].offset) =
        read_list(trap, arena, member(settings, lists[i].key), lists[i].may_have_empty);
  size_t tags_of_reasoning = 2 * forms->reasoning_closers.count;
  if (!tags_of_reasoning || forms->markers.count != tags_of_reasoning + forms->call_closers.count ||
      forms->frames.count % FRAME_TEXTS || forms->tags.count % TAG_TEXTS)
    refuse_settings(trap);
  forms->names = read_names(trap, arena, tools);
  forms->heads = list_heads(trap, arena, forms);
  if (!forms->names.count) forms->markers.count = tags_of_reasoning;
}

MarkerKind kind_of_marker(const Forms *forms, const Bytes *marker) {
  size_t index = (size_t)(marker - forms->markers.items);
  return (MarkerKind)smaller(index / forms->reasoning_closers.count, OPENS_CALL);
}

Bytes closer_of_marker(const Forms *forms, const Bytes *marker) {
  size_t index = (size_t)(marker - forms->markers.items);
  switch (kind_of_marker(forms, marker)) {
    case OPENS_REASONING: return forms->reasoning_closers.items[index];
    case OPENS_CALL: return forms->call_closers.items[index - 2 * forms->reasoning_closers.count];
    default: return bytes_of("");
  }
}
