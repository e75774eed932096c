#include "engine/chooser.h"

#include <math.h>
#include <stdlib.h>

#include "text/reply.h"

enum {
  MOST_FORCED_BYTES = 128,
  // A walk of the trie that goes further is in a string, where nearly any token will do.
  SHORT_WALK = 4096,
  MOST_REDRAWS = 16,
  // Each costs a step, after which the exact head is cheaper.
  MOST_MISSES = 3,
};

static void check_range(Trap *trap, const char *name, float value, float least, float most) {
  if (!(value >= least && value <= most))
    fail(trap, SKD_INVALID, "%s must be from %g to %g", name, least, most);
}

static void check_sampling(Trap *trap, const skd_request *request) {
  check_range(trap, "temperature", request->temperature, 0, 1000);
  check_range(trap, "top_p", request->top_p, 0, 1);
  check_range(trap, "min_p", request->min_p, 0, 1);
  if (request->repetition_penalty)
    check_range(trap, "repetition_penalty", request->repetition_penalty, 0.001f, 1000);
  check_range(trap, "presence_penalty", request->presence_penalty, -1000, 1000);
  check_range(trap, "frequency_penalty", request->frequency_penalty, -1000, 1000);
  if (request->alternative_count > SKD_MOST_ALTERNATIVES)
    fail(trap, SKD_INVALID, "alternative_count must be at most %d", SKD_MOST_ALTERNATIVES);
}

static uint32_t *uses_of(Chooser *chooser, int32_t token) {
  uint32_t *uses = (uint32_t *)chooser->uses.items + token;
  if (!*uses) append(&chooser->model->trap, &chooser->used, &token, 1, sizeof token);
  *uses += !*uses;
  return uses;
}

static void start_penalties(Chooser *chooser, const skd_request *request) {
  chooser->repetition_penalty = request->repetition_penalty ? request->repetition_penalty : 1;
  chooser->presence_penalty = request->presence_penalty;
  chooser->frequency_penalty = request->frequency_penalty;
  chooser->has_penalties =
      chooser->repetition_penalty != 1 || request->presence_penalty || request->frequency_penalty;
  if (!chooser->has_penalties) return;
  chooser->uses.items =
      allocate(&chooser->model->trap, chooser->model->vocab_size, sizeof(uint32_t));
  for (size_t i = 0; i < request->id_count; i++) uses_of(chooser, request->ids[i]);
}

static void start_grammar(Chooser *chooser, const skd_request *request) {
  skd_model *model = chooser->model;
  if (request->forced_count || request->flags & SKD_IGNORE_STOPS)
    fail(&model->trap, SKD_INVALID,
         "a schema or a tool call cannot go with forced ids or SKD_IGNORE_STOPS");
  if (!model->vocabulary.file.data)
    fail(&model->trap, SKD_UNSUPPORTED,
         "a schema or a tool call needs the bundle's vocabulary.trie; build it again");
  Matcher *matcher = &chooser->matcher;
  matcher->grammar = (Grammar){&model->trap, .may_be_loose = request->flags & SKD_LOOSE_SCHEMA};
  compile_reply(&matcher->grammar, request->schema, request->reply_form);
  start_matcher(matcher);
  if (request->begun && !accept_text(matcher, bytes_of(request->begun)))
    fail(&model->trap, SKD_INVALID, "no reply that the schema allows begins with the given text");
  if (must_end(matcher))
    fail(&model->trap, SKD_INVALID, "the schema allows nothing after the given text");
  chooser->has_grammar = true;
}

void start_chooser(skd_model *model, Chooser *chooser, const skd_request *request) {
  Trap *trap = &model->trap;
  free_chooser(chooser);
  check_sampling(trap, request);
  chooser->model = model;
  chooser->filters =
      (Filters){request->temperature, request->top_p, request->min_p, request->top_k};
  chooser->seed = mix_seed(request->seed, 0);
  chooser->position = request->id_count;
  chooser->alternative_count = smaller(request->alternative_count, model->vocab_size);
  start_penalties(chooser, request);
  append(trap, &chooser->suppressed, request->suppressed_ids, request->suppressed_count,
         sizeof(int32_t));
  append(trap, &chooser->suppressed, request->first_suppressed_ids, request->first_suppressed_count,
         sizeof(int32_t));
  chooser->always_suppressed = request->suppressed_count;
  if (request->schema || request->reply_form) start_grammar(chooser, request);
  if (request->flags & SKD_WITH_TIMESTAMPS) chooser->timestamps = start_timestamps(model);
  if (!model->encode) return;
  if (request->temperature || chooser->has_penalties || chooser->has_grammar)
    fail(trap, SKD_UNSUPPORTED, "a speech model decodes greedily");
  chooser->overrules = chooser->suppressed.count || chooser->timestamps.end;
}

void free_chooser(Chooser *chooser) {
  Array *arrays[] = {&chooser->uses,          &chooser->used,    &chooser->suppressed,
                     &chooser->scores,        &chooser->weights, &chooser->allowed,
                     &chooser->allowed_scores};
  for (size_t i = 0; i < COUNT(arrays); i++) free(arrays[i]->items);
  free_matcher(&chooser->matcher);
  *chooser = (Chooser){0};
}

static bool is_greedy(const Chooser *chooser) {
  return !chooser->filters.temperature && !chooser->has_penalties && !chooser->overrules;
}

// A prompt's step cannot be run again, and nor can any step of a model that checks no drafts.
bool wants_logits(const Chooser *chooser) {
  bool may_refuse = chooser->has_grammar || chooser->suppressed.count;
  return !is_greedy(chooser) || (may_refuse && (!chooser->made || chooser->misses >= MOST_MISSES ||
                                                !chooser->model->checks_drafts));
}

static size_t suppressed_now(const Chooser *chooser) {
  return chooser->made ? chooser->always_suppressed : chooser->suppressed.count;
}

static bool is_suppressed(const Chooser *chooser, int32_t token) {
  for (size_t i = 0; i < suppressed_now(chooser); i++)
    if (((const int32_t *)chooser->suppressed.items)[i] == token) return true;
  return false;
}

static bool grammar_allows(Chooser *chooser, int32_t token) {
  Matcher *matcher = &chooser->matcher;
  if (!chooser->has_grammar) return true;
  if (is_stop(chooser->model, token)) return can_end(matcher);
  Bytes text = token_text(&chooser->model->vocabulary, (uint32_t)token);
  return text.size ? after_text(matcher, matcher->place, text).count > 0 : is_free_text(matcher);
}

// Returns -1 if the model has a say: nothing is forced, or a token could reach past what is.
static int32_t forced_token(Chooser *chooser) {
  const Vocabulary *vocabulary = &chooser->model->vocabulary;
  uint8_t bytes[MOST_FORCED_BYTES];
  Bytes text = {bytes,
                chooser->has_grammar ? forced_text(&chooser->matcher, bytes, sizeof bytes) : 0};
  if (!text.size || has_longer_token(vocabulary, &chooser->matcher, text)) return -1;
  int32_t token = longest_token(vocabulary, text);
  return token >= 0 && !is_suppressed(chooser, token) ? token : -1;
}

static Scores copy_logits(Chooser *chooser, const float *logits) {
  Scores scores =
      reserve_scores(&chooser->model->trap, &chooser->scores, chooser->model->vocab_size);
  memcpy(scores.items, logits, scores.count * sizeof(float));
  return scores;
}

// The repetition penalty is transformers', and counts the prompt. The other two are OpenAI's.
static Scores score(Chooser *chooser, const float *logits) {
  Scores scores = copy_logits(chooser, logits);
  for (size_t i = 0; i < chooser->used.count; i++) {
    int32_t token = ((const int32_t *)chooser->used.items)[i];
    uint32_t times = ((const uint32_t *)chooser->uses.items)[token] - 1;
    float *each = &scores.items[token];
    *each = *each < 0 ? *each * chooser->repetition_penalty : *each / chooser->repetition_penalty;
    if (times) *each -= chooser->presence_penalty + (float)times * chooser->frequency_penalty;
  }
  for (size_t i = 0; i < suppressed_now(chooser); i++)
    scores.items[((const int32_t *)chooser->suppressed.items)[i]] = -INFINITY;
  if (chooser->timestamps.end) restrict_to_timestamps(&chooser->timestamps, scores);
  return scores;
}

static size_t draw_from(Chooser *chooser, Scores scores, uint64_t attempt) {
  Trap *trap = &chooser->model->trap;
  Scores weights =
      chooser->filters.temperature ? reserve_scores(trap, &chooser->weights, scores.count) : scores;
  size_t drawn = draw(scores, weights, &chooser->filters,
                      mix_seed(mix_seed(chooser->seed, chooser->position), attempt));
  if (drawn == SIZE_MAX)
    fail(trap, SKD_INVALID,
         "no token of this model can go on with the reply that the schema allows");
  return drawn;
}

static int32_t draw_allowed(Chooser *chooser, Scores scores) {
  skd_model *model = chooser->model;
  Array *allowed = &chooser->allowed;
  if (!list_allowed(&model->vocabulary, &chooser->matcher, SHORT_WALK, allowed)) {
    for (uint64_t attempt = 2; attempt < MOST_REDRAWS; attempt++) {
      size_t token = draw_from(chooser, scores, attempt);
      if (grammar_allows(chooser, (int32_t)token)) return (int32_t)token;
      scores.items[token] = -INFINITY;
    }
    list_allowed(&model->vocabulary, &chooser->matcher, SIZE_MAX, allowed);
  }
  for (size_t i = 0; can_end(&chooser->matcher) && i < model->stop_ids.count; i++)
    if (model->stop_ids.items[i] < model->vocab_size)
      append(&model->trap, allowed, &model->stop_ids.items[i], 1, sizeof(int32_t));
  const int32_t *ids = allowed->items;
  Scores few = reserve_scores(&model->trap, &chooser->allowed_scores, allowed->count);
  for (size_t i = 0; i < few.count; i++) few.items[i] = scores.items[ids[i]];
  size_t drawn = draw_from(chooser, few, 1);
  return ids[drawn];
}

// A first choice that the grammar allows stands, so most tokens need no mask.
int32_t choose_token(Chooser *chooser, int32_t best, const float *logits) {
  Scores scores = {0};
  if (!is_greedy(chooser) || is_suppressed(chooser, best)) {
    chooser->misses += !logits;
    if (!logits) return NEEDS_LOGITS;
    scores = score(chooser, logits);
    best = (int32_t)draw_from(chooser, scores, 0);
  }
  if (grammar_allows(chooser, best)) return best;
  int32_t forced = forced_token(chooser);
  if (forced >= 0) return forced;
  chooser->misses += !logits;
  if (!logits) return NEEDS_LOGITS;
  if (!scores.items) scores = score(chooser, logits);
  scores.items[best] = -INFINITY;
  return draw_allowed(chooser, scores);
}

void note_token(Chooser *chooser, int32_t token) {
  skd_model *model = chooser->model;
  chooser->made++;
  chooser->position++;
  note_for_timestamps(&chooser->timestamps, token);
  if (chooser->has_penalties) ++*uses_of(chooser, token);
  if (!chooser->has_grammar || is_stop(model, token)) return;
  if (!accept_text(&chooser->matcher, token_text(&model->vocabulary, (uint32_t)token)))
    fail(&model->trap, SKD_DAMAGED, "the bundle's vocabulary.trie is damaged");
}

bool is_complete(const Chooser *chooser) {
  return chooser->has_grammar && must_end(&chooser->matcher);
}

size_t draft_forced_text(Chooser *chooser, int32_t *ids, size_t most) {
  const Vocabulary *vocabulary = &chooser->model->vocabulary;
  uint8_t bytes[MOST_FORCED_BYTES];
  Bytes rest = {bytes,
                chooser->has_grammar ? forced_text(&chooser->matcher, bytes, sizeof bytes) : 0};
  size_t count = 0;
  for (int32_t token;
       count < most && rest.size && (token = longest_token(vocabulary, rest)) >= 0;) {
    ids[count++] = token;
    size_t size = smaller(token_text(vocabulary, (uint32_t)token).size, rest.size);
    rest = (Bytes){rest.data + size, rest.size - size};
  }
  return count;
}

void describe_choice(Chooser *chooser, const float *logits, skd_event *event) {
  Scores scores = copy_logits(chooser, logits);
  float total =
      log_total(scores, reserve_scores(&chooser->model->trap, &chooser->weights, scores.count));
  list_best(scores, chooser->alternatives, chooser->alternative_count);
  for (size_t i = 0; i < chooser->alternative_count; i++) chooser->alternatives[i].logprob -= total;
  event->logprob = scores.items[event->token] - total;
  event->alternatives = chooser->alternatives;
  event->alternative_count = chooser->alternative_count;
}
