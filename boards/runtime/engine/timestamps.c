#include "engine/timestamps.h"

#include <math.h>

Timestamps start_timestamps(skd_model *model) {
  Timestamps rules = {0};
  if (!parse_uint32(find_attribute(model->decode, "skd.first_timestamp"), &rules.first) ||
      !parse_uint32(find_attribute(model->decode, "skd.timestamp_end"), &rules.end) ||
      rules.first >= rules.end)
    fail(&model->trap, SKD_UNSUPPORTED,
         "the model has no timestamps: it is not Whisper, or an earlier skdeploy built it");
  if (!rules.first || rules.end > model->vocab_size || !model->stop_ids.count)
    damaged(&model->trap, "its timestamps are out of range");
  rules.stop = (uint32_t)smaller(model->stop_ids.items[0], rules.first);
  return rules;
}

static void ban(Scores scores, size_t start, size_t end) {
  for (size_t i = start; i < end; i++) scores.items[i] = -INFINITY;
}

static float best_among(Scores scores, size_t start, size_t end) {
  float best = -INFINITY;
  for (size_t i = start; i < end; i++) best = scores.items[i] > best ? scores.items[i] : best;
  return best;
}

// A time's probability is spread over its neighbours, so all timestamps count as one.
static bool prefers_timestamp(const Timestamps *rules, Scores scores) {
  float other =
      fmaxf(best_among(scores, 0, rules->first), best_among(scores, rules->end, scores.count));
  double share = 0;
  for (size_t i = rules->first; i < rules->end; i++) share += exp((double)scores.items[i] - other);
  return share > 1;
}

void restrict_to_timestamps(const Timestamps *rules, Scores scores) {
  ban(scores, rules->first - 1, rules->first);  // <|notimestamps|>
  bool has_closed = rules->since_text == 1 && rules->made > 1;
  if (has_closed) {  // The next segment opens, or the reply ends.
    ban(scores, 0, rules->stop);
    ban(scores, rules->end, scores.count);
  } else if (rules->since_text) {
    ban(scores, rules->first, rules->end);
  }
  // Time never runs backwards, and a segment cannot end where it began.
  if (rules->latest) ban(scores, rules->first, rules->latest + !has_closed);
  if (rules->made && !prefers_timestamp(rules, scores)) return;
  ban(scores, 0, rules->first);
  ban(scores, rules->end, scores.count);
}

void note_for_timestamps(Timestamps *rules, int32_t token) {
  bool is_timestamp = (uint32_t)token >= rules->first && (uint32_t)token < rules->end;
  rules->made++;
  rules->since_text = is_timestamp ? rules->since_text + 1 : 0;
  if (is_timestamp) rules->latest = (uint32_t)token;
}
