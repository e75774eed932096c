// Regular expressions, as far as ECMAScript's and Python's agree: literals, classes of ASCII
// characters, groups, alternatives, repeats, and anchors at the ends.
#include "text/grammar.h"

enum { DEEPEST_GROUP = 16, MOST_REPEATS = 1000, NOTHING = -1, MANY = -2 };

typedef struct {
  Grammar *grammar;
  const CharacterSet *spelling;
  Bytes rest;
  bool is_unknown;
} Reader;

// It is built forwards, so it ends with a hole.
typedef struct {
  NodeId start, end;
} Piece;

static int peek(const Reader *reader) {
  return reader->rest.size && !reader->is_unknown ? *reader->rest.data : NOTHING;
}

static int next_byte(Reader *reader) {
  int byte = peek(reader);
  if (byte == NOTHING)
    reader->is_unknown = true;
  else
    reader->rest = (Bytes){reader->rest.data + 1, reader->rest.size - 1};
  return byte;
}

static bool take(Reader *reader, char byte) { return peek(reader) == byte && next_byte(reader); }

static bool is_among(int byte, const char *bytes) { return byte > 0 && strchr(bytes, byte); }

static void add_range(CharacterSet *set, int first, int last) {
  for (int ascii = first; ascii <= last; ascii++) add_character(set, (unsigned)ascii);
}

// The two languages differ on the rest of Unicode, so a class such as \W has none of it.
static void add_class(CharacterSet *set, int letter) {
  const char *ranges = (letter | 0x20) == 'd'   ? "09"
                       : (letter | 0x20) == 'w' ? "09AZaz__"
                                                : "\t\r  ";
  CharacterSet class = {0};
  for (; *ranges; ranges += 2) add_range(&class, ranges[0], ranges[1]);
  if (letter == 'S') add_range(&class, 0x1c, 0x1f);
  for (int i = 0; i < 2; i++) set->ascii[i] |= letter & 0x20 ? class.ascii[i] : ~class.ascii[i];
}

// Returns an ASCII character, or MANY after adding a class to the set.
static int read_member(Reader *reader, CharacterSet *set) {
  static const char escapes[] = "tnrfv", meanings[] = "\t\n\r\f\v";
  int byte = next_byte(reader);
  if (byte == '\\') {
    byte = next_byte(reader);
    if (is_among(byte, escapes)) return meanings[strchr(escapes, byte) - escapes];
    if (is_among(byte, "dDwWsS")) {
      add_class(set, byte);
      return MANY;
    }
    reader->is_unknown |= !is_among(byte, "^$\\.*+?()[]{}|/-_ #&~:@!%,;<=>'\"`");
  }
  reader->is_unknown |= byte >= 128;
  return reader->is_unknown ? MANY : byte;
}

static void read_set(Reader *reader, CharacterSet *set) {
  bool is_negated = take(reader, '^'), has_class = false;
  reader->is_unknown |= peek(reader) == ']';
  while (!take(reader, ']') && !reader->is_unknown) {
    int first = read_member(reader, set), last = first;
    if (reader->rest.size > 1 && reader->rest.data[1] != ']' && take(reader, '-')) {
      last = read_member(reader, set);
      reader->is_unknown |= first == MANY || last < first;
    }
    has_class |= first == MANY;
    if (first != MANY) add_range(set, first, last);
  }
  if (!is_negated) return;
  for (int i = 0; i < 2; i++) set->ascii[i] = ~set->ascii[i];
  set->has_others = !has_class;
}

static Piece empty_piece(Reader *reader) {
  NodeId hole = add_hole(reader->grammar);
  return (Piece){hole, hole};
}

static Piece then(Reader *reader, Piece first, Piece second) {
  fill_hole(reader->grammar, first.end, second.start, NOWHERE);
  return (Piece){first.start, second.end};
}

static Piece read_alternatives(Reader *reader, int depth);

static Piece read_atom(Reader *reader, int depth) {
  Grammar *grammar = reader->grammar;
  if (take(reader, '(')) {
    reader->is_unknown |= depth == DEEPEST_GROUP || (take(reader, '?') && !take(reader, ':'));
    Piece group = read_alternatives(reader, depth + 1);
    reader->is_unknown |= !take(reader, ')');
    return group;
  }
  NodeId end = add_hole(grammar);
  Bytes start = reader->rest;
  if (peek(reader) >= 128) {
    reader->is_unknown |= take_character(&reader->rest) == UINT32_MAX;
    return (Piece){add_text(grammar, (Bytes){start.data, start.size - reader->rest.size}, end),
                   end};
  }
  CharacterSet set = {.is_raw = reader->spelling->is_raw, .end = reader->spelling->end};
  if (take(reader, '[')) {
    read_set(reader, &set);
  } else if (take(reader, '.')) {
    set = *reader->spelling;
    set.ascii[0] &= ~(UINT64_C(1) << '\n' | UINT64_C(1) << '\r');
  } else {
    reader->is_unknown |= is_among(peek(reader), "^$*+?{");
    int ascii = read_member(reader, &set);
    // As text, it can be drafted.
    if (ascii >= ' ' && ascii != '"' && ascii != '\\')
      return (Piece){add_text(grammar, (Bytes){reader->rest.data - 1, 1}, end), end};
    if (ascii != MANY) add_range(&set, ascii, ascii);
  }
  spend(grammar, start.size - reader->rest.size);
  const CharacterSet *kept = keep_copy(grammar, &set, sizeof set);
  return (Piece){add_node(grammar, (Node){NODE_CHARACTER, .next = end, .characters = kept}), end};
}

static int read_count(Reader *reader) {
  int count = NOTHING;
  while (is_among(peek(reader), "0123456789")) {
    count = 10 * (count == NOTHING ? 0 : count) + next_byte(reader) - '0';
    reader->is_unknown |= count > MOST_REPEATS;
  }
  return count;
}

// `most` is NOTHING for no limit.
static void read_repeat(Reader *reader, int *least, int *most) {
  *least = *most = 1;
  if (take(reader, '{')) {
    *least = read_count(reader);
    *most = take(reader, ',') ? read_count(reader) : *least;
    reader->is_unknown |=
        !take(reader, '}') || *least == NOTHING || (*most != NOTHING && *most < *least);
  } else if (is_among(peek(reader), "*+?")) {
    int sign = next_byte(reader);
    *least = sign == '+';
    *most = sign == '?' ? 1 : NOTHING;
  } else {
    return;
  }
  take(reader, '?');
}

// Each further copy of the atom comes from reading it again.
static Piece read_repeated(Reader *reader, int depth) {
  Grammar *grammar = reader->grammar;
  Reader before = *reader;
  Piece atom = read_atom(reader, depth);
  int least, most;
  read_repeat(reader, &least, &most);
  if (reader->is_unknown || (least == 1 && most == 1)) return atom;
  Piece whole = empty_piece(reader);
  NodeId end = add_hole(grammar);
  int copies = most != NOTHING ? most : least ? least : 1;
  for (int copy = 0; copy < copies; copy++) {
    Reader again = before;
    if (copy) atom = read_atom(&again, depth);
    fill_hole(grammar, whole.end, atom.start, copy < least ? NOWHERE : end);
    whole.end = atom.end;
  }
  fill_hole(grammar, whole.end, most == NOTHING ? atom.start : NOWHERE, end);
  return (Piece){whole.start, end};
}

static Piece anything(Reader *reader) {
  NodeId end = add_hole(reader->grammar);
  return (Piece){add_characters(reader->grammar, reader->spelling, 0, SIZE_MAX, end), end};
}

// Without an anchor, a pattern may match any part of the string.
static Piece read_sequence(Reader *reader, int depth) {
  Piece sequence = depth || take(reader, '^') ? empty_piece(reader) : anything(reader);
  while (peek(reader) != NOTHING && !is_among(peek(reader), depth ? "|)" : "|)$"))
    sequence = then(reader, sequence, read_repeated(reader, depth));
  return depth || take(reader, '$') ? sequence : then(reader, sequence, anything(reader));
}

static Piece read_alternatives(Reader *reader, int depth) {
  Piece all = {NOWHERE, add_hole(reader->grammar)};
  do {
    Piece sequence = read_sequence(reader, depth);
    fill_hole(reader->grammar, sequence.end, all.end, NOWHERE);
    all.start = add_split(reader->grammar, all.start, sequence.start);
  } while (take(reader, '|'));
  return all;
}

bool add_pattern(Grammar *grammar, Bytes pattern, const CharacterSet *spelling, NodeId next,
                 NodeId *start) {
  Reader reader = {grammar, spelling, pattern, false};
  Piece whole = read_alternatives(&reader, 0);
  if (reader.is_unknown || reader.rest.size) return false;
  fill_hole(grammar, whole.end, next, NOWHERE);
  *start = whole.start;
  return true;
}

#define LEAP "(0[48]|[2468][048]|[13579][26])"
#define DATE                                                                                      \
  "([1-9]\\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-" \
  "31)|([1-9]\\d" LEAP "|2[048]00)-02-29)"
#define TIME "([01]\\d|2[0-3]):[0-5]\\d:[0-5]\\d(\\.\\d{1,6})?(Z|[+-]([01]\\d|2[0-3]):[0-5]\\d)?"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"

Bytes pattern_of_format(Bytes format) {
  static const char *const patterns[][2] = {
      {"date", "^" DATE "$"},
      {"time", "^" TIME "$"},
      {"date-time", "^" DATE "T" TIME "$"},
      {"uuid", "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"},
      {"ipv4", "^" OCTET "(\\." OCTET "){3}$"},
  };
  for (size_t i = 0; i < COUNT(patterns); i++)
    if (equals(format, patterns[i][0])) return bytes_of(patterns[i][1]);
  return (Bytes){0};
}
