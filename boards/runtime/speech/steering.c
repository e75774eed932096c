#include "speech/steering.h"

#include <stdlib.h>

#include "text/characters.h"
#include "text/json_text.h"
#include "text/utf8.h"

bool predates_steering(const Json *settings) {
  return is_truthy(member(settings, "first_timestamp")) && !member(settings, "steering");
}

static void add_id(Trap *trap, int32_t id, Array *ids) { append(trap, ids, &id, 1, sizeof id); }

static void add_ids(Trap *trap, const Json *list, Array *ids) {
  for (const Json *each = setting_of_kind(trap, list, JSON_ARRAY)->first; each; each = each->next)
    add_id(trap, integer_setting(trap, each, 0), ids);
}

static void add_prompt(Trap *trap, Arena *arena, Steered model, Bytes words, Array *ids) {
  add_id(trap, integer_setting(trap, member(model.usage->steering, "previous"), 0), ids);
  encode_text(trap, model.tokenizer, bytes_of(keep_text(trap, arena, " %.*s", TEXT(words))), false,
              ids);
  size_t most = model.max_positions / 2;
  if (ids->count > most)
    fail(trap, SKD_TOO_LONG, "the prompt has %zu tokens, but Whisper takes at most %zu. Shorten it",
         ids->count - 1, most ? most - 1 : 0);
  for (size_t i = 1; i < ids->count; i++) {
    int32_t id = ((const int32_t *)ids->items)[i];
    if (is_timestamp(model.usage, id) || is_hidden_token(trap, model.tokenizer, id))
      fail(trap, SKD_INVALID, "the prompt spells one of the model's special tokens. Take it out");
  }
}

static void ban_late_starts(Trap *trap, Steered model, Array *ids) {
  const Usage *usage = model.usage;
  const Json *latest = member(usage->steering, "latest_start");
  if (is_json(latest, JSON_NULL)) return;
  uint64_t id = (uint64_t)usage->first_timestamp + (uint64_t)integer_setting(trap, latest, 0);
  while (++id < smaller(usage->timestamp_end, model.vocab_size)) add_id(trap, (int32_t)id, ids);
}

void plan_steering(Trap *trap, Arena *arena, Steered model, const char *prompt, bool timestamps,
                   Steer *steer) {
  const Usage *usage = model.usage;
  Bytes words = bytes_of(prompt ? prompt : "");
  if (!is_utf8(words)) fail(trap, SKD_INVALID, "the prompt is not UTF-8 text");
  words = without_outer_space(words);
  timestamps &= usage->first_timestamp < smaller(usage->timestamp_end, model.vocab_size);
  if (!words.size && !timestamps) return;
  if (!usage->first_timestamp)
    fail(trap, SKD_INVALID, "this model takes no prompt with its audio. Only Whisper does");
  if (!is_json(usage->steering, JSON_OBJECT))
    fail(trap, SKD_UNSUPPORTED,
         "an earlier skdeploy built this bundle, so it cannot take %s. Build and push it again",
         words.size ? "a prompt" : "timestamps");
  if (usage->prompt_count < 2) damaged(trap, "its speech prompt is too short");
  if (words.size) add_prompt(trap, arena, model, words, &steer->opening);
  add_ids(trap, member(usage->steering, "suppressed"), &steer->suppressed);
  add_ids(trap, member(usage->steering, "first_suppressed"), &steer->first_suppressed);
  if (timestamps) ban_late_starts(trap, model, &steer->first_suppressed);
  steer->is_on = true;
  steer->has_timestamps = timestamps;
}

void free_steer(Steer *steer) {
  free(steer->opening.items);
  free(steer->suppressed.items);
  free(steer->first_suppressed.items);
}
