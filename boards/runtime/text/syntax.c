#include "text/syntax.h"

#include <stdio.h>

Bytes text_in(Grammar *grammar, const Json *row, const char *key, const char *otherwise) {
  const Json *given = member(row, key);
  if (given && (given->kind != JSON_STRING || given->text.size > UINT8_MAX))
    fail(grammar->trap, SKD_INVALID, "the call format's %s must be a short string", key);
  return given ? given->text : bytes_of(otherwise);
}

static bool flag_in(const Json *row, const char *key, bool otherwise) {
  return member(row, key) ? member(row, key)->kind == JSON_TRUE : otherwise;
}

const Syntax *read_syntax(Grammar *grammar, const Json *row) {
  Syntax syntax = {
      .object_open = text_in(grammar, row, "object_open", "{"),
      .object_close = text_in(grammar, row, "object_close", "}"),
      .key_open = text_in(grammar, row, "key_open", "\""),
      .key_close = text_in(grammar, row, "key_close", "\":"),
      .value_close = text_in(grammar, row, "value_close", ""),
      .comma = text_in(grammar, row, "comma", ","),
      .string_open = text_in(grammar, row, "string_open", "\""),
      .string_close = text_in(grammar, row, "string_close", "\""),
      .words = {text_in(grammar, row, "null", "null"), text_in(grammar, row, "false", "false"),
                text_in(grammar, row, "true", "true")},
      .has_spaces = flag_in(row, "has_spaces", true),
      .sorts_keys = flag_in(row, "sorts_keys", false),
      .strings = {{UINT64_MAX, UINT64_MAX}, true, .end = text_in(grammar, row, "string_end", "")},
  };
  syntax.strings.is_raw = syntax.strings.end.size > 0;
  if (equals(syntax.key_open, "\"")) {
    syntax.keys = (CharacterSet){{UINT64_MAX, UINT64_MAX}, .has_others = true};
  } else {
    syntax.keys.is_raw = true;
    for (const char *each = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_"; *each; each++)
      add_character(&syntax.keys, (unsigned)*each);
  }
  return keep_copy(grammar, &syntax, sizeof syntax);
}

// Without `data`, it only measures.
typedef struct {
  uint8_t *data;
  size_t size;
  bool has_failed;
} Writer;

static void put(Writer *writer, Bytes text) {
  if (writer->data && text.size) memcpy(writer->data + writer->size, text.data, text.size);
  writer->size += text.size;
}

static void put_string(Writer *writer, Bytes text, const CharacterSet *set) {
  static const char meanings[] = "\"\\\b\f\n\r\t", escapes[] = "\"\\bfnrt";
  if (set->end.size)
    writer->has_failed |= memmem(text.data, text.size, set->end.data, set->end.size) != NULL;
  for (size_t i = 0; i < text.size; i++) {
    char escape[8] = "";
    const char *found = text.data[i] ? strchr(meanings, text.data[i]) : NULL;
    if (found)
      snprintf(escape, sizeof escape, "\\%c", escapes[found - meanings]);
    else if (text.data[i] < ' ')
      snprintf(escape, sizeof escape, "\\u%04x", text.data[i]);
    put(writer, *escape && !set->is_raw ? bytes_of(escape) : (Bytes){text.data + i, 1});
  }
}

static void put_key(Writer *writer, Bytes key, const Syntax *syntax) {
  put(writer, syntax->key_open);
  put_string(writer, key, &syntax->keys);
  put(writer, syntax->key_close);
}

static void put_value(Writer *writer, const Json *value, Spelling spelling) {
  const Syntax *scalar = spelling.scalar, *container = spelling.container;
  bool is_object = value->kind == JSON_OBJECT;
  if (value->kind <= JSON_TRUE) {
    put(writer, scalar->words[value->kind]);
  } else if (value->kind == JSON_NUMBER) {
    put(writer, value->text);
  } else if (value->kind == JSON_STRING) {
    put(writer, scalar->string_open);
    put_string(writer, value->text, &scalar->strings);
    put(writer, scalar->string_close);
  } else {
    put(writer, is_object ? container->object_open : bytes_of("["));
    for (const Json *item = value->first; item; item = item->next) {
      if (is_object) put_key(writer, item->key, container);
      put_value(writer, item, spelling_within(spelling));
      if (is_object) put(writer, container->value_close);
      if (item->next) put(writer, container->comma);
    }
    put(writer, is_object ? container->object_close : bytes_of("]"));
  }
}

static void make_room(Grammar *grammar, Writer *writer) {
  spend(grammar, writer->size);
  *writer = (Writer){.data = keep(grammar->trap, &grammar->arena, writer->size + 1, 1)};
}

Bytes spell_value(Grammar *grammar, const Json *value, Spelling spelling) {
  Writer writer = {0};
  put_value(&writer, value, spelling);
  make_room(grammar, &writer);
  put_value(&writer, value, spelling);
  return writer.has_failed ? (Bytes){0} : (Bytes){writer.data, writer.size};
}

Bytes spell_key(Grammar *grammar, Bytes key, const Syntax *syntax) {
  Writer writer = {0};
  put_key(&writer, key, syntax);
  make_room(grammar, &writer);
  put_key(&writer, key, syntax);
  return (Bytes){writer.data, writer.size};
}
