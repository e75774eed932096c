// What `skd run` writes, and how it hears Ctrl-C.
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "program/run.h"

volatile sig_atomic_t was_interrupted;
static void (*volatile cancel_work)(void *);
static void *volatile cancelled_target;

static void interrupt(int number) {
  (void)number;
  was_interrupted = true;
  if (cancel_work) cancel_work(cancelled_target);
}

void on_interrupt(void (*cancel)(void *target), void *target) {
  cancel_work = NULL;
  cancelled_target = target;
  cancel_work = cancel;
  struct sigaction action;
  // A shell has its background jobs ignore Ctrl-C.
  if (sigaction(SIGINT, NULL, &action) == 0 && action.sa_handler == SIG_IGN) return;
  sigaction(SIGINT, &(struct sigaction){.sa_handler = interrupt}, NULL);
}

static void write_all(int file, Bytes bytes) {
  while (bytes.size) {
    ssize_t count = write(file, bytes.data, bytes.size);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0 && file == STDERR_FILENO) return;
    if (count < 0 && errno == EPIPE) _exit(0);
    if (count < 0) {
      note("error: cannot write the output: %s", strerror(errno));
      _exit(1);
    }
    bytes = (Bytes){bytes.data + count, bytes.size - (size_t)count};
  }
}

// Returns how many bytes the control character at the start of `text` has, or 0.
static size_t control_size(Bytes text) {
  uint8_t first = text.data[0];
  if (first == 0xc2 && text.size > 1 && text.data[1] < 0xa0) return 2;
  return (first < ' ' && first != '\n' && first != '\t') || first == 0x7f;
}

// A model repeats what it reads, so its text must not be able to command a terminal.
static void write_text(int file, Bytes text) {
  size_t start = 0;
  bool is_terminal = isatty(file);
  for (size_t at = 0, size; is_terminal && at < text.size; at += size ? size : 1) {
    size = control_size((Bytes){text.data + at, text.size - at});
    if (!size) continue;
    write_all(file, (Bytes){text.data + start, at - start});
    start = at + size;
  }
  if (text.size) write_all(file, (Bytes){text.data + start, text.size - start});
}

void print_text(Bytes text) { write_text(STDOUT_FILENO, text); }

void print_json(const char *json) {
  char line[4096];
  size_t size = 0;
  for (const uint8_t *at = (const uint8_t *)json; *at;) {
    uint32_t point = *at++;
    int more = (point >= 0xc0) + (point >= 0xe0) + (point >= 0xf0);
    if (more) point &= 0x3fu >> more;
    while (more-- && *at) point = point << 6 | (*at++ & 0x3f);
    if (point < 0x7f)
      line[size++] = (char)point;
    else if (point < 0x10000)
      size += (size_t)sprintf(line + size, "\\u%04x", point);
    else
      size += (size_t)sprintf(line + size, "\\u%04x\\u%04x", 0xd7c0 + (point >> 10),
                              0xdc00 | (point & 0x3ff));
    if (size + 16 < sizeof line) continue;
    write_all(STDOUT_FILENO, (Bytes){(const uint8_t *)line, size});
    size = 0;
  }
  line[size++] = '\n';
  write_all(STDOUT_FILENO, (Bytes){(const uint8_t *)line, size});
}

void note(const char *format, ...) {
  char line[2048];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line - 1, format, arguments);
  va_end(arguments);
  write_text(STDERR_FILENO, bytes_of(strcat(line, "\n")));
}

void note_in_line(Bytes text) { write_text(STDERR_FILENO, take_until(&text, '\n')); }

int note_error(const char *message) {
  note("error: %s", message);
  return 1;
}
