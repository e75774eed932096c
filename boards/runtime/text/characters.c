#include "text/characters.h"

#include "text/json.h"

enum { START, MULTIBYTE, ESCAPE, HEX, PAIR_BACKSLASH, PAIR_U, PAIR_HEX };
enum { HIGH_SURROGATE = 0xd800, LOW_SURROGATE = 0xdc00, PAST_SURROGATES = 0xe000 };

static bool has_any(const CharacterSet *set, uint32_t first, uint32_t last) {
  if (last >= 128 && set->has_others) return true;
  for (uint32_t point = first; point <= last && point < 128; point++)
    if (set->ascii[point / 64] >> point % 64 & 1) return true;
  return false;
}

static Outcome finish_as(Character *character, const CharacterSet *set, uint32_t point) {
  character->point = point;
  return has_any(set, point, point) ? FINISHED : REFUSED;
}

static Outcome go_on(Character *character, uint8_t stage, uint8_t left) {
  character->stage = stage;
  character->left = left;
  return UNFINISHED;
}

// The second byte's range rules out long forms, surrogates and what is past Unicode.
static Outcome begin_multibyte(Character *character, uint8_t byte) {
  if (byte < 0xc2 || byte > 0xf4) return REFUSED;
  uint8_t left = (uint8_t)(1 + (byte >= 0xe0) + (byte >= 0xf0));
  character->point = byte & 0x3fu >> left;
  character->low = byte == 0xe0 ? 0xa0 : byte == 0xf0 ? 0x90 : 0x80;
  character->high = byte == 0xed ? 0x9f : byte == 0xf4 ? 0x8f : 0xbf;
  return go_on(character, MULTIBYTE, left);
}

static Outcome add_hex(Character *character, const CharacterSet *set, uint8_t byte) {
  int digit = hex_digit(byte);
  if (digit < 0) return REFUSED;
  character->point = character->point << 4 | (uint32_t)digit;
  unsigned unread_bits = 4u * --character->left;
  uint32_t first = character->point << unread_bits & 0xffff, last = first + (1u << unread_bits) - 1;
  if (character->stage == PAIR_HEX) {
    if (last < LOW_SURROGATE || first >= PAST_SURROGATES) return REFUSED;
    if (character->left) return UNFINISHED;
    return finish_as(character, set,
                     0x10000 + ((character->point >> 16 & 0x3ff) << 10 | (first & 0x3ff)));
  }
  if (!has_any(set, first, last) || (first >= LOW_SURROGATE && last < PAST_SURROGATES))
    return REFUSED;
  if (character->left) return UNFINISHED;
  return first >= HIGH_SURROGATE && first < LOW_SURROGATE ? go_on(character, PAIR_BACKSLASH, 0)
                                                          : FINISHED;
}

Outcome add_to_character(Character *character, const CharacterSet *set, uint8_t byte) {
  static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
  switch (character->stage) {
    case START:
      if (byte >= 128) return set->has_others ? begin_multibyte(character, byte) : REFUSED;
      if (!set->is_raw && byte == '\\') return go_on(character, ESCAPE, 0);
      if (!set->is_raw && (byte == '"' || byte < ' ')) return REFUSED;
      return finish_as(character, set, byte);
    case MULTIBYTE:
      if (byte < character->low || byte > character->high) return REFUSED;
      *character = (Character){character->point << 6 | (byte & 0x3f), MULTIBYTE,
                               (uint8_t)(character->left - 1), 0x80, 0xbf};
      return character->left ? UNFINISHED : FINISHED;
    case ESCAPE: {
      if (byte == 'u') return go_on(character, HEX, 4);
      const char *found = byte ? strchr(escapes, byte) : NULL;
      return found ? finish_as(character, set, (uint8_t)meanings[found - escapes]) : REFUSED;
    }
    case PAIR_BACKSLASH: return byte == '\\' ? go_on(character, PAIR_U, 0) : REFUSED;
    case PAIR_U: return byte == 'u' ? go_on(character, PAIR_HEX, 4) : REFUSED;
    default: return add_hex(character, set, byte);
  }
}

uint32_t take_character(Bytes *text) {
  static const CharacterSet all = {{UINT64_MAX, UINT64_MAX}, .has_others = true, .is_raw = true};
  Character character = {0};
  Outcome outcome = UNFINISHED;
  for (; text->size && outcome == UNFINISHED; text->size--)
    outcome = add_to_character(&character, &all, *text->data++);
  return outcome == FINISHED ? character.point : UINT32_MAX;
}

bool is_python_space(uint32_t point) {
  return (point >= '\t' && point <= '\r') || (point >= 0x1c && point <= ' ') || point == 0x85 ||
         point == 0xa0 || point == 0x1680 || (point >= 0x2000 && point <= 0x200a) ||
         point == 0x2028 || point == 0x2029 || point == 0x202f || point == 0x205f ||
         point == 0x3000;
}

Bytes without_outer_space(Bytes text) {
  Bytes inner = {text.data, 0};
  while (text.size) {
    const uint8_t *start = text.data;
    if (is_python_space(take_character(&text))) continue;
    if (!inner.size) inner.data = start;
    inner.size = (size_t)(text.data - inner.data);
  }
  return inner;
}
