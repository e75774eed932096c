// `skd serve`. One thread waits on every idle connection, and starts another for each request.
// Those take turns at a model, in the order in which they came.
//
// It computes only through skd.h. It borrows the library's JSON and WAV readers, and looks into a
// model's tables for three things that skd.h does not give: the text of one token, the tags of
// reasoning and a speech model's languages.
#pragma once

#include <limits.h>
#include <pthread.h>

#include "program/serve/settings.h"

typedef enum { LANGUAGE, SPEECH, KIND_COUNT } ModelKind;
extern const char KIND_NAMES[KIND_COUNT][9];
typedef enum { HTTP, WYOMING, PROTOCOL_COUNT } Protocol;

enum { MOST_CONNECTIONS = 256, CHAT_SLOTS = 5, HASH_TEXT_SIZE = 65 };

// A session, and the conversation that it last answered.
typedef struct {
  skd_session *session;
  size_t message_count;
  uint64_t hash, last_used;
  bool was_continued;
} ChatSlot;

// What a listing says of a model.
typedef struct {
  char name[256];        // empty if there is none
  char release[17];      // its bundle's id
  char languages[1024];  // a speech model's codes, with a space after each
} ModelFacts;

typedef struct {
  // The server's lock guards these.
  struct Waiter *waiters;  // The first has the turn.
  size_t waiter_count;
  ModelFacts facts;

  // These belong to whoever has the turn.
  skd_model *model;
  char folder[PATH_MAX], failed_folder[PATH_MAX];
  int64_t failed_at;
  bool is_on_gpu;
  uint32_t threads, prefill_threads;
  ChatSlot chats[CHAT_SLOTS];
  uint64_t clock;
} Served;

typedef enum {
  REQUESTS,
  REFUSALS,
  FAILURES,
  HANG_UPS,
  PROMPT_TOKENS,
  CACHED_TOKENS,
  REPLY_TOKENS,
  AUDIO_MICROSECONDS,
  FIRST_TOKENS,
  FIRST_TOKEN_MICROSECONDS,
  LOADS,
  COUNTER_COUNT
} Counter;

typedef enum { UNDECIDED, KEPT, ENDED } Fate;

typedef struct {
  int socket;
  Protocol protocol;
  enum { FREE, IDLE, BUSY } state;
  Fate fate;  // Its thread sets this, with the server's lock.
  int64_t idle_since;
  pthread_t thread;
  struct Server *server;
} Connection;

typedef struct Server {
  // These never change once it serves.
  Settings settings;
  Bytes key;  // empty if there is none
  bool checks_host;
  const char *cache_dir, *folders[KIND_COUNT];  // The second is for bundles that are no releases.
  int listeners[PROTOCOL_COUNT];                // or -1
  int stop[2], wake[2];                         // pipes; the first stays readable after SIGTERM
  int64_t started;                              // in seconds after 1970
  char own_hash[HASH_TEXT_SIZE];

  pthread_mutex_t lock;
  pthread_cond_t turn_changed;
  Served served[KIND_COUNT];
  Connection connections[MOST_CONNECTIONS];
  uint64_t counters[COUNTER_COUNT];
  size_t utterance_count;             // on Wyoming's connections
  size_t body_bytes;                  // of all requests
  char next_hash[HASH_TEXT_SIZE];     // of a runtime that is to replace this one, or empty
  char refused_hash[HASH_TEXT_SIZE];  // of one that could not
} Server;

// loop.c
void adopt_connection(Server *server, int socket, Protocol protocol);
// Returns, with no request in progress, after SIGTERM (false) or to change the runtime (true).
bool serve_until_told(Server *server);
void wake_server(Server *server);

// successor.c

// Takes the sockets and the key of the runtime that this one replaces. False if there was none.
bool inherit(Trap *trap, Arena *arena, Server *server);
// Sets `next_hash` if the live releases came with another runtime.
void look_for_successor(Trap *trap, Arena *arena, Server *server);
void mask_stop_signals(int how);
// Replaces this process by that runtime, or else says why not and returns.
void become_successor(Server *server);

// metrics.c
void add_count(Server *server, Counter counter, uint64_t amount);
