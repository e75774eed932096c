#include "speech/usage.h"

#include <stdio.h>

#include "text/json_text.h"

enum { LONGEST_LANGUAGE = 64, LONGEST_FILTER = 1 << 10 };

const Json *setting_of_kind(Trap *trap, const Json *value, JsonKind kind) {
  if (!value || value->kind != kind) damaged(trap, "a speech setting is missing");
  return value;
}

int32_t integer_setting(Trap *trap, const Json *value, int32_t least) {
  int64_t integer;
  if (!read_int64(setting_of_kind(trap, value, JSON_NUMBER)->text, &integer) || integer < least ||
      integer > INT32_MAX)
    damaged(trap, "a speech setting is out of range");
  return (int32_t)integer;
}

static Filter read_filter(Trap *trap, Arena *arena, const Json *settings) {
  const Json *values = setting_of_kind(trap, member(settings, "values"), JSON_ARRAY);
  float one = (float)integer_setting(trap, member(settings, "one"), 1);
  Filter filter = {.values = keep(trap, arena, values->count, sizeof(float)),
                   .steps = (size_t)integer_setting(trap, member(settings, "steps"), 1)};
  for (const Json *value = values->first; value; value = value->next)
    filter.values[filter.count++] = (float)integer_setting(trap, value, INT32_MIN) / one;
  if (filter.steps > filter.count || filter.count / filter.steps > LONGEST_FILTER)
    damaged(trap, "the resampling filter is too short or too long");
  return filter;
}

// Takes a code (de), a locale (de_AT), an English name or a token (<|de|>).
static Bytes code_for(const char *language, const Json *names, char *spelled) {
  language += strspn(language, "<|> ");
  size_t size = strlen(language);
  while (size && strchr("<|> ", language[size - 1])) size--;
  size = smaller(size, LONGEST_LANGUAGE - 1);
  for (size_t i = 0; i < size; i++)
    spelled[i] = language[i] >= 'A' && language[i] <= 'Z' ? language[i] - 'A' + 'a' : language[i];
  spelled[size] = '\0';
  const Json *code = member(names, spelled);
  return code ? code->text : (Bytes){(const uint8_t *)spelled, strcspn(spelled, "_-")};
}

static _Noreturn void refuse_language(Trap *trap, const Json *languages, const char *language) {
  if (!languages->count)
    fail(trap, SKD_INVALID,
         "this model has one language, so '%.60s' cannot be chosen. Leave the language out, or "
         "build a multilingual model such as openai/whisper-tiny",
         language);
  char codes[SKD_MESSAGE_SIZE];
  size_t size = 0;
  for (const Json *each = languages->first; each && size < sizeof codes; each = each->next)
    size += (size_t)snprintf(codes + size, sizeof codes - size, " %.*s", TEXT(each->key));
  fail(trap, SKD_INVALID, "the model does not know the language '%.60s'. Use one of:%s", language,
       codes);
}

// Returns NULL for a model of one language.
static const Json *language_id(Trap *trap, const Json *settings, const char *language) {
  const Json *languages = member(settings, "languages");
  char spelled[LONGEST_LANGUAGE];
  Bytes code = code_for(language, member(settings, "language_names"), spelled);
  const Json *id = member_by_bytes(languages, code);
  if (languages->count ? !id : !equals(code, "en")) refuse_language(trap, languages, language);
  return id;
}

Usage read_usage(Trap *trap, Arena *arena, const Json *settings, const char *language) {
  const Json *speed = setting_of_kind(trap, member(settings, "tokens_per_second"), JSON_NUMBER);
  Usage usage = {
      .languages = setting_of_kind(trap, member(settings, "languages"), JSON_OBJECT),
      .first_timestamp = (uint32_t)integer_setting(trap, member(settings, "first_timestamp"), 0),
      .timestamp_end = (uint32_t)integer_setting(trap, member(settings, "timestamp_end"), 0),
      .tokens_per_second = read_double(speed->text),
      .filter = read_filter(trap, arena, member(settings, "filter")),
      .steering = member(settings, "steering"),
  };
  const Json *prompt = setting_of_kind(trap, member(settings, "prompt"), JSON_ARRAY);
  if (prompt->count > LONGEST_SPEECH_PROMPT ||
      !(usage.tokens_per_second > 0 && usage.tokens_per_second < 1000))
    damaged(trap, "a speech setting is out of range");
  usage.given_count = prompt->count;
  const Json *chosen = language ? language_id(trap, settings, language) : NULL;
  for (const Json *each = prompt->first; each; each = each->next) {
    size_t at = usage.prompt_count++;
    const Json *id = chosen && at == 1 ? chosen : each;
    if (id->kind == JSON_NULL)
      usage.given_count = smaller(usage.given_count, at);
    else
      usage.prompt[at] = integer_setting(trap, id, 0);
  }
  return usage;
}

Bytes language_in(const Usage *usage, const int32_t *prompt) {
  for (const Json *each = usage->languages->first; each; each = each->next) {
    int64_t id;
    if (usage->prompt_count > 1 && read_int64(each->text, &id) && id == prompt[1]) return each->key;
  }
  return (Bytes){0};
}
