// What users give `skd run` in files and on stdin.
#include <errno.h>

#include "program/run_text.h"
#include "text/tokenizer.h"

#define TOOL_EXAMPLE                                                                              \
  "{\"type\": \"function\", \"function\": {\"name\": ..., \"description\": ..., \"parameters\": " \
  "...}}"

Bytes without_bom(Bytes text) {
  bool has_bom = text.size >= 3 && memcmp(text.data, "\xef\xbb\xbf", 3) == 0;
  return has_bom ? (Bytes){text.data + 3, text.size - 3} : text;
}

void open_input(Run *run, const char *path, const char *kind) {
  run->file = fopen(path, "re");
  if (!run->file)
    fail(&run->trap, SKD_UNREADABLE, "Cannot read the %s file %.300s: %s.", kind, path,
         strerror(errno));
}

// Stops once it has more than `most`.
static Bytes read_all(Run *run, FILE *file, const char *name, size_t most) {
  char block[4096];
  run->input.count = 0;
  for (size_t size; run->input.count <= most && (size = fread(block, 1, sizeof block, file));)
    append(&run->trap, &run->input, block, size, 1);
  if (ferror(file))
    fail(&run->trap, SKD_UNREADABLE, "Cannot read %.300s: %s.", name, strerror(errno));
  return without_bom(bytes_in(&run->input));
}

// A NUL is valid UTF-8, but here it means UTF-16.
static bool is_text(Bytes text) { return !memchr(text.data, 0, text.size) && is_utf8(text); }

// Returns NULL for an empty file.
static const Json *load_json(Run *run, const char *path, const char *kind) {
  const char *name = keep_text(&run->trap, &run->arena, "the %s file %.300s", kind, path);
  open_input(run, path, kind);
  Bytes text = read_all(run, run->file, name, LARGEST_JSON + 3);
  fclose(run->file);
  run->file = NULL;
  if (text.size <= LARGEST_JSON && !is_text(text))
    fail(&run->trap, SKD_INVALID, "%s is not UTF-8. Save it as UTF-8.", name);
  return text.size ? read_json_bytes(&run->trap, &run->arena, name, text) : NULL;
}

const Json *load_tools(Run *run, const char *path) {
  const Json *tools = load_json(run, path, "tool");
  if (member(tools, "tools")) {
    tools = member(tools, "tools");
  } else if (is_json(tools, JSON_OBJECT)) {
    JsonBuilder list = build_json(&run->trap, &run->arena, JSON_ARRAY);
    add_json_item(&list, tools);
    tools = list.json;
  }
  if (!is_json(tools, JSON_ARRAY) || !tools->count)
    fail(&run->trap, SKD_INVALID, "The tool file %.300s must hold a list of tools like %s.", path,
         TOOL_EXAMPLE);
  return tools;
}

const Json *load_schema(Run *run, const char *path) {
  const Json *schema = load_json(run, path, "schema");
  if (!is_json(schema, JSON_OBJECT))
    fail(&run->trap, SKD_INVALID, "The schema file %.300s must hold a JSON object.", path);
  return schema;
}

const char *read_piped_prompt(Run *run, bool is_raw) {
  enum { MOST_BYTES = 4 * MAX_TEXT_CHARACTERS + 8 };
  Bytes text = read_all(run, stdin, "stdin", MOST_BYTES);
  if (text.size > MOST_BYTES)
    fail(&run->trap, SKD_TOO_LONG, "The prompt on stdin is longer than the limit of %d characters.",
         MAX_TEXT_CHARACTERS);
  if (!is_text(text))
    fail(&run->trap, SKD_INVALID,
         "The prompt on stdin is not UTF-8 text. Convert it, for example with `iconv`.");
  char *prompt = keep(&run->trap, &run->arena, text.size + 1, 1), *end = prompt;
  for (size_t i = 0; i < text.size; i++)
    if (text.data[i] != '\n' || !i || text.data[i - 1] != '\r')
      *end++ = text.data[i] == '\r' ? '\n' : (char)text.data[i];
  // `echo hi | skd run` should equal `skd run hi`; raw text keeps its last break.
  if (!is_raw && end > prompt && end[-1] == '\n') end[-1] = 0;
  return prompt;
}

bool read_line(Run *run, FILE *file, size_t most) {
  run->input.count = 0;
  int byte = 0;
  while (run->input.count < most && (byte = getc(file)) != EOF && byte != '\n' && byte != '\r')
    append(&run->trap, &run->input, &(char){(char)byte}, 1, 1);
  if (byte == '\r' && (byte = getc(file)) != '\n') {
    ungetc(byte, file);
    return true;
  }
  if (byte == EOF && ferror(file) && errno != EINTR)
    fail(&run->trap, SKD_UNREADABLE, "Cannot read the input: %s.", strerror(errno));
  return !was_interrupted && (byte != EOF || run->input.count);
}
