// A voice command: audio in, a checked tool call out.
//
//   cc examples/voice_command.c $(pkg-config --cflags --libs skd) -o voice_command
//   arecord -t raw -f S16_LE -r 16000 | ./voice_command SPEECH_BUNDLE LANGUAGE_BUNDLE
#define _GNU_SOURCE
#include <fcntl.h>
#include <skd.h>
#include <stdio.h>
#include <stdlib.h>

static const char OPTIONS[] =
    "{\"tool_choice\": \"required\", \"parallel_tool_calls\": false, \"tools\": [{"
    " \"name\": \"set_light\", \"description\": \"Turns a room's light on or off.\","
    " \"parameters\": {\"type\": \"object\", \"required\": [\"room\", \"on\"], \"properties\": {"
    "  \"room\": {\"enum\": [\"kitchen\", \"hall\"]}, \"on\": {\"type\": \"boolean\"}}}}]}";

static skd_error error = {.size = sizeof error};

static void check(skd_status status) {
  if (status == SKD_OK) return;
  fprintf(stderr, "%s\n", error.message);
  exit(1);
}

// The arguments have been checked against the tool's schema, so a program can act on them.
static void obey(skd_session *session, const char *words) {
  check(skd_start_text(session, words, OPTIONS, &error));
  for (skd_event event = {.size = sizeof event}; event.kind != SKD_END;) {
    check(skd_next(session, &event, &error));
    if (event.kind == SKD_TOOL_CALL) printf("%s %s\n", event.call_name, event.call_arguments);
  }
  fflush(stdout);
}

int main(int argc, char **argv) {
  if (argc != 3) return fprintf(stderr, "usage: %s SPEECH_BUNDLE LANGUAGE_BUNDLE\n", argv[0]), 2;
  skd_model *speech, *language;
  skd_listener *listener;
  skd_session *session;
  check(skd_model_open(argv[1], NULL, &speech, &error));
  check(skd_model_open(argv[2], NULL, &language, &error));
  check(skd_listener_open(speech, NULL, &listener, &error));
  check(skd_session_open(language, &session, &error));
  fcntl(0, F_SETPIPE_SZ, 1 << 20);  // Room for half a minute of audio, while the models compute.

  for (skd_event event = {.size = sizeof event}; event.kind != SKD_END;) {
    check(skd_listener_next(listener, &event, &error));
    if (event.kind == SKD_NEEDS_AUDIO) {
      int16_t samples[1600];
      size_t count = fread(samples, sizeof *samples, 1600, stdin);
      check(skd_listener_feed(listener, samples, count, &error));
    } else if (event.kind == SKD_SEGMENT && event.text_size) {
      printf("heard: %s\n", event.text);
      obey(session, event.text);
    }
  }
  skd_listener_close(listener);
  skd_model_close(speech);
  skd_model_close(language);
  return 0;
}
