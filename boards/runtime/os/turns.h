// A lock that threads get in the order in which they asked for it. A plain mutex would let a thread
// that calls skd_next in a loop take it back before any other has woken, for a whole reply.
#pragma once

#include <pthread.h>

typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t changed;
  unsigned next_ticket, serving;
} Turns;

static inline void open_turns(Turns *turns) {
  *turns = (Turns){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0, 0};
}

static inline void close_turns(Turns *turns) {
  pthread_cond_destroy(&turns->changed);
  pthread_mutex_destroy(&turns->mutex);
}

static inline void take_turn(Turns *turns) {
  pthread_mutex_lock(&turns->mutex);
  unsigned ticket = turns->next_ticket++;
  while (turns->serving != ticket) pthread_cond_wait(&turns->changed, &turns->mutex);
  pthread_mutex_unlock(&turns->mutex);
}

static inline void end_turn(Turns *turns) {
  pthread_mutex_lock(&turns->mutex);
  turns->serving++;
  pthread_cond_broadcast(&turns->changed);
  pthread_mutex_unlock(&turns->mutex);
}
