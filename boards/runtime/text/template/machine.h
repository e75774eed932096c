// What the parts of the template interpreter share: Python's values, and the limits of one run.
//
// Every operation gives what Python gives, or fails. It fails where Python would raise, and also
// where the exact result is not implemented.
#pragma once

#include "text/characters.h"
#include "text/json_text.h"
#include "text/template/table.h"

enum {
  MOST_TEMPLATE_STEPS = 30000000,
  DEEPEST_TEMPLATE = 600,
  LONGEST_TEMPLATE_TEXT = 8 << 20,
  MOST_TEMPLATE_MEMORY = 64 << 20,
  MOST_BUILTIN_ARGUMENTS = 5,
};

typedef enum {
  MISSING,  // a macro's parameter that was not given; no expression has this value
  UNDEFINED,
  NONE,
  BOOLEAN,
  INTEGER,
  REAL,
  HUGE_INTEGER,  // It has over 64 bits, and can only be printed.
  STRING,
  MARKUP,  // a string that went through `safe`, and now escapes what is added to it
  LIST,
  TUPLE,
  DICT_KEYS,
  DICT_VALUES,
  DICT_ITEMS,
  RANGE,
  DICT,
  NAMESPACE,
  GENERATOR,
  METHOD,  // such as `schema.items`, looked up but not called
  FUNCTION,
  MACRO,
  LAMBDA,  // what a filter does with each item
} ValueKind;

// Sets of kinds.
enum {
  NUMBERS = 1 << BOOLEAN | 1 << INTEGER | 1 << REAL | 1 << HUGE_INTEGER,
  INTEGERS = 1 << BOOLEAN | 1 << INTEGER,
  STRINGS = 1 << STRING | 1 << MARKUP,
  ROWS = 1 << LIST | 1 << TUPLE,
  VIEWS = 1 << DICT_KEYS | 1 << DICT_VALUES | 1 << DICT_ITEMS,
  SEQUENCES = 1 << UNDEFINED | STRINGS | ROWS | 1 << RANGE | 1 << DICT,
  SIZED = SEQUENCES | VIEWS,
  ITERABLES = SIZED | 1 << GENERATOR,
  CALLABLES = 1 << UNDEFINED | 1 << METHOD | 1 << FUNCTION | 1 << MACRO,
};

// Only a namespace and a generator ever change. Values live until the run ends.
typedef struct Value {
  ValueKind kind;
  union {
    uint32_t count;  // of items, or of a dict's pairs
    uint32_t index;  // of a function's builtin, or of a macro's or a lambda's node
    bool has_room;   // for a string: whether it lies in a buffer that may grow
  };
  union {
    int64_t integer;
    double real;
    Bytes text;            // also a huge integer's digits, and the name of what is undefined
    struct Value *items;   // A dict has keys and values in turn; a lambda has its captured value.
    struct Value *fields;  // a namespace's dict
    struct Generator *generator;
    struct {
      int64_t start, step;
    };
  };
} Value;

typedef struct Machine Machine;

// Every builtin has the same parameters, whether or not it needs them all.
#define UNUSED __attribute__((unused))

// A filter, test, method, operator or global function. `variant` tells similar ones apart.
typedef struct {
  const char *name;
  Value (*run)(Machine *machine, const Value *given, int variant);
  uint32_t arity;
  int variant;
} Builtin;

// Each list ends with a null name.
extern const Builtin access_builtins[], comparison_builtins[], global_builtins[], json_builtins[],
    number_builtins[], printing_builtins[], sequence_builtins[], string_builtins[],
    unicode_builtins[];

struct Machine {
  Trap *trap;
  const Template *template;
  const Json *settings;
  Bytes nodes, texts;
  const Builtin **builtins;  // in the table's order
  Value globals, *slots;
  size_t builtin_count, slot_count;
  Arena arena;
  Array output;       // Texts that are being put together use its end, too.
  Array saved_slots;  // of the macros that are running
  struct Loop *loop;  // the innermost whose body is running
  enum { GOING_ON, BREAKING, CONTINUING } flow;
  size_t steps, depth, memory;
  int64_t now;
};

static inline bool is_among(Value value, int kinds) { return (unsigned)kinds >> value.kind & 1; }
static inline Value none_value(void) { return (Value){.kind = NONE}; }
static inline Value boolean_value(bool truth) { return (Value){BOOLEAN, .integer = truth}; }
static inline Value integer_value(int64_t integer) { return (Value){INTEGER, .integer = integer}; }
static inline Value string_value(Bytes text) { return (Value){STRING, .text = text}; }
static inline Value undefined_value(Bytes name) { return (Value){UNDEFINED, .text = name}; }

// machine.c
_Noreturn void raise_error(Machine *machine, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
_Noreturn void raise_unsupported(Machine *machine, const char *what);
// Returns the value if it is of one of the kinds. `use` completes "a list cannot be …".
Value expect_kind(Machine *machine, Value value, int kinds, const char *use);
_Noreturn void raise_misuse(Machine *machine, Value value, const char *use);
void spend_steps(Machine *machine, size_t steps);
static inline void spend_on_bytes(Machine *machine, size_t size) {
  spend_steps(machine, 1 + size / 8);
}
void go_deeper(Machine *machine);  // The caller lowers `depth` again.
void *take_memory(Machine *machine, size_t count, size_t size);
void check_text_size(Machine *machine, uint64_t size);
void emit_bytes(Machine *machine, Bytes text);
static inline void emit_text(Machine *machine, const char *text) {
  emit_bytes(machine, bytes_of(text));
}
// Takes what was emitted since `output.count` was `start` out of the output.
Value take_emitted(Machine *machine, size_t start);
// Cuts a text for an error message, between characters.
Bytes excerpt_of(Bytes text);

// values.c
Value value_from_json(Machine *machine, const Json *json);
bool is_true_value(Value value);
// Returns an empty list, tuple, view or dict with room for `count` items or pairs.
Value new_container(Machine *machine, ValueKind kind, size_t count);
// `list` must have started as {LIST}, with no room.
void grow_list(Machine *machine, Value *list, Value item);
Value *find_in_dict(Machine *machine, Value dict, Value key);
void put_in_dict(Machine *machine, Value *dict, Value key, Value value);  // It must have room.
Value copy_dict(Machine *machine, Value dict, size_t spare_pairs);
bool is_hashable(Machine *machine, Value value);

// comparisons.c
bool are_equal_values(Machine *machine, Value a, Value b);
int order_values(Machine *machine, Value a, Value b);
// Returns where `word` first is, or SIZE_MAX.
size_t find_in_text(Machine *machine, Bytes text, Bytes word);

// iteration.c
typedef struct {
  Value source;
  size_t at;
} Iterator;
typedef enum { YIELD_ALL, YIELD_MAPPED, YIELD_SELECTED, YIELD_UNIQUE } Yield;
bool next_item(Machine *machine, Iterator *iterator, Value *item);
Value remaining_items(Machine *machine, Iterator iterator);  // a new list
Value new_generator(Machine *machine, Value source, Yield yield, Value lambda);

// interpreter.c
Value apply_lambda(Machine *machine, Value lambda, Value argument);

// access.c
size_t count_characters(Machine *machine, Bytes text);
Value get_item(Machine *machine, Value object, Value key);

// arithmetic.c
Value add_values(Machine *machine, Value a, Value b);
double real_of(Machine *machine, Value number);

// sequences.c
// Sorts a dict's pairs by their keys, in place. Equal keys keep their order.
void sort_pairs(Machine *machine, Value pairs, bool descends);

// strings.c
Bytes indentation_of(Machine *machine, Value width);  // a string, or a number of spaces

// printing.c
void emit_str(Machine *machine, Value value);
Value str_of(Machine *machine, Value value);

// unicode.c
Bytes next_character(Bytes *text, uint32_t *point);
bool is_printable(Machine *machine, uint32_t point);
