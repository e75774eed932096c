// Answers commands about chat templates and JSON. A command is a letter, a 32-bit size and that
// many bytes. An answer is a 32-bit status, a size, and the text or the error's message.
//
//   T table     opens it, and answers whether it has a template and mentions "developer"
//   R request   renders its messages, tools and arguments at a fixed time; N does so at this time
//   C request   answers its messages and tools as they were read
//   J text      reads JSON and writes it again
//   P text      does so with the value that the text starts with, then answers the rest
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/conversation.h"
#include "text/json_text.h"

enum { FIXED_TIME = 1770091506, STACK_SIZE = 512 << 10 };

static Trap trap;
static Arena arena;
static Array answer;
static Template template;
static uint8_t *table;
static Bytes given;

static void open_table(void) {
  template = (Template){0};
  free(table);
  table = (uint8_t *)given.data;
  given.data = NULL;
  open_template(&trap, &template, (Bytes){table, given.size});
  write_text(&trap, has_template(&template) ? "1" : "0", &answer);
  write_text(&trap, template_mentions(&template, bytes_of("developer")) ? "1" : "0", &answer);
}

static void converse(int letter) {
  const Json *request = read_json_bytes(&trap, &arena, "the request", given);
  const Json *messages = read_messages(&trap, &arena, member(request, "messages"));
  const Json *tools = read_tools(&trap, &arena, member(request, "tools"));
  template.fixed_time = letter == 'R' ? FIXED_TIME : 0;
  if (letter != 'C') {
    render_conversation(&trap, &template, messages, tools, member(request, "arguments"), &answer);
    return;
  }
  write_json(&trap, messages, &answer);
  write_json(&trap, tools, &answer);
}

static void obey(void *context) {
  int letter = *(int *)context;
  Bytes rest = given;
  if (letter == 'T') {
    open_table();
  } else if (letter == 'J') {
    write_json(&trap, read_json_bytes(&trap, &arena, "the text", given), &answer);
  } else if (letter == 'P') {
    write_compact_json(&trap, take_json(&trap, &arena, "the text", &rest), &answer);
    write_bytes(&trap, rest, &answer);
  } else {
    converse(letter);
  }
}

static void *serve(void *failure) {
  for (int letter; (letter = getchar()) != EOF; fflush(stdout)) {
    uint32_t size;
    if (!fread(&size, sizeof size, 1, stdin)) return failure;
    uint8_t *bytes = malloc(size);  // no larger, so that ASan sees a read past the end
    if (fread(bytes, 1, size, stdin) != size) return failure;
    given = (Bytes){bytes, size};
    skd_status status = attempt(&trap, obey, &letter);
    Bytes text = status ? bytes_of(trap.message) : bytes_in(&answer);
    fwrite((int32_t[]){status, (int32_t)text.size}, sizeof(int32_t), 2, stdout);
    fwrite(text.data, 1, text.size, stdout);
    answer.count = 0;
    free((void *)given.data);
    free_arena(&arena);
  }
  return NULL;
}

int main(void) {
  pthread_attr_t attributes;
  pthread_t thread;
  void *failure;
  pthread_attr_init(&attributes);
#ifdef __SANITIZE_ADDRESS__
  pthread_attr_setstacksize(&attributes, 4 * STACK_SIZE);  // ASan pads every frame.
#else
  pthread_attr_setstacksize(&attributes, STACK_SIZE);
#endif
  return pthread_create(&thread, &attributes, serve, &failure) || pthread_join(thread, &failure) ||
         failure;
}
