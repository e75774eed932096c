#include "program/subtitles.h"

#include <stdio.h>

#include "text/json_text.h"

static void write_time(Trap *trap, bool is_srt, double seconds, const char *after, Array *output) {
  uint64_t ms = (uint64_t)(seconds * 1000 + 0.5);
  char time[48];
  snprintf(time, sizeof time, "%02" PRIu64 ":%02d:%02d%c%03d%s", ms / 3600000,
           (int)(ms / 60000 % 60), (int)(ms / 1000 % 60), is_srt ? ',' : '.', (int)(ms % 1000),
           after);
  write_text(trap, time, output);
}

void write_cue(Trap *trap, Subtitles *file, double start_s, double end_s, Bytes text,
               Array *output) {
  if (!text.size) return;
  char number[24];
  snprintf(number, sizeof number, "%zu\n", ++file->count);
  if (file->is_srt) write_text(trap, number, output);
  write_time(trap, file->is_srt, start_s, " --> ", output);
  write_time(trap, file->is_srt, end_s, "\n", output);
  // A cue ends at a blank line, and WebVTT's are markup.
  for (size_t i = 0; i < text.size; i++) {
    uint8_t byte = text.data[i] < ' ' ? ' ' : text.data[i];
    if (!file->is_srt && strchr("&<>", byte))
      write_text(trap, byte == '&' ? "&amp;" : byte == '<' ? "&lt;" : "&gt;", output);
    else
      append(trap, output, &byte, 1, 1);
  }
  write_text(trap, "\n\n", output);
}
