// Streams a reply as token ids, then starts a second reply and cancels it from another thread.
//
//   make -C boards/runtime install
//   cc examples/stream_ids.c $(pkg-config --cflags --libs skd) -pthread -o stream_ids
//   ./stream_ids BUNDLE MAX_TOKENS ID...
#include <pthread.h>
#include <skd.h>
#include <stdio.h>
#include <stdlib.h>

// Prints the rest of the session's reply, each token as soon as it is made.
static skd_status stream(skd_session *session, skd_error *error) {
  skd_event event = {.size = sizeof event};
  do {
    skd_status status = skd_next(session, &event, error);
    if (status != SKD_OK) return status;
    if (event.kind == SKD_TOKEN) printf("%d ", (int)event.token);
    fflush(stdout);
  } while (event.kind != SKD_END);
  printf("(%s; %zu ids were cached)\n", event.finish == SKD_CANCELLED ? "cancelled" : "finished",
         event.cached_count);
  return SKD_OK;
}

// Stands for your program's stop button.
static void *cancel(void *session) {
  skd_cancel(session);
  return NULL;
}

static skd_status reply_twice(skd_session *session, skd_request request, skd_error *error) {
  skd_status status = skd_start(session, &request, error);
  if (status == SKD_OK) status = stream(session, error);
  if (status != SKD_OK) return status;

  // This reply would go on until the context is full. Its prompt is in the session's cache.
  request.max_tokens = 0;
  request.flags = SKD_IGNORE_STOPS;
  status = skd_start(session, &request, error);
  if (status != SKD_OK) return status;
  pthread_t thread;
  if (pthread_create(&thread, NULL, cancel, session) != 0) {
    snprintf(error->message, sizeof error->message, "cannot start a thread");
    return SKD_NO_MEMORY;
  }
  status = stream(session, error);
  pthread_join(thread, NULL);
  return status;
}

int main(int argc, char **argv) {
  if (argc < 4) {
    fprintf(stderr, "usage: %s BUNDLE MAX_TOKENS ID...\n", argv[0]);
    return 2;
  }
  size_t count = (size_t)argc - 3;
  int32_t ids[count];
  for (size_t i = 0; i < count; i++) ids[i] = atoi(argv[3 + i]);
  skd_request request = {.size = sizeof request,
                         .ids = ids,
                         .id_count = count,
                         .max_tokens = strtoul(argv[2], NULL, 10)};

  skd_error error = {.size = sizeof error};
  skd_model *model;
  skd_session *session;
  skd_status status = skd_model_open(argv[1], NULL, &model, &error);
  if (status == SKD_OK) status = skd_session_open(model, &session, &error);
  if (status == SKD_OK) status = reply_twice(session, request, &error);
  if (status != SKD_OK) fprintf(stderr, "%s\n", error.message);
  skd_model_close(model);  // and with it the session
  return status != SKD_OK;
}
