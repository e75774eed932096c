// Runs a dispatch's workgroups on all threads.
//
// A token is some 150 short dispatches, so threads spin between them and sleep only after a real
// pause. The caller waits for work to finish, never for a thread to show up: one that has lost
// its core to another process claims nothing and so delays nothing.
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "os/threads.h"

enum { FUTEX_WAIT_PRIVATE = 128, FUTEX_WAKE_PRIVATE = 129, SPINS_PER_CLOCK_CHECK = 512 };
enum { CACHE_LINE = 64 };

// A number that threads can wait on, in a cache line of its own.
typedef struct {
  char before[CACHE_LINE];
  atomic_uint value, sleepers;
  char after[CACHE_LINE];
} Counter;

typedef struct {
  Pool *pool;
  pthread_t handle;
  unsigned number;
} Worker;

struct Pool {
  Counter unclaimed, unfinished;
  PoolOptions options;
  atomic_bool is_stopping;
  // The job changes only when nothing is unfinished, and is read only after a successful claim.
  Work work;
  void *context;
  uint32_t count;
  unsigned worker_count;
  Worker workers[MOST_THREADS];
};

int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static bool spin_for_change(Counter *counter, unsigned value) {
  for (int i = 0; i < SPINS_PER_CLOCK_CHECK; i++) {
    if (atomic_load_explicit(&counter->value, memory_order_relaxed) != value) return true;
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
  }
  return false;
}

// May return early. An idle worker gives way to other processes; the caller, who is awaited, not.
static void wait_for_change(const Pool *pool, Counter *counter, unsigned value, bool give_way) {
  if (spin_for_change(counter, value)) return;
  int64_t deadline = nanoseconds() + (int64_t)pool->options.spin_microseconds * 1000;
  while (nanoseconds() < deadline) {
    if (give_way) sched_yield();
    if (spin_for_change(counter, value)) return;
  }
  counter->sleepers++;
  syscall(SYS_futex, &counter->value, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
  counter->sleepers--;
}

static void wake(Counter *counter) {
  if (counter->sleepers)
    syscall(SYS_futex, &counter->value, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

// Claims shrink as the job ends: long runs suit the prefetcher, and short ones even out the finish.
static void work_while_unclaimed(Pool *pool, unsigned thread) {
  for (unsigned left; (left = pool->unclaimed.value) > 0 && !pool->is_stopping;) {
    unsigned claim = (left - 1) / (2 * pool->options.threads) + 1;
    if (!atomic_compare_exchange_weak(&pool->unclaimed.value, &left, left - claim)) continue;
    pool->work(pool->context, pool->count - left, claim, thread);
    if (atomic_fetch_sub(&pool->unfinished.value, claim) == claim) wake(&pool->unfinished);
  }
}

static void *run_worker(void *context) {
  const Worker *worker = context;
  Pool *pool = worker->pool;
  // Workers share the set and are not pinned one to a CPU, so Linux can move one off a busy core.
  sched_setaffinity(0, sizeof pool->options.cpus, &pool->options.cpus);
  while (!pool->is_stopping) {
    wait_for_change(pool, &pool->unclaimed, 0, true);
    work_while_unclaimed(pool, worker->number);
  }
  return NULL;
}

// Returns the mask that this thread had. Threads that it now starts get none of the program's
// signals, only those that their own instructions raise.
static sigset_t block_signals(void) {
  static const int faults[] = {SIGILL, SIGSEGV, SIGBUS, SIGFPE, SIGTRAP};
  sigset_t blocked, before;
  sigfillset(&blocked);
  for (size_t i = 0; i < COUNT(faults); i++) sigdelset(&blocked, faults[i]);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  return before;
}

Pool *start_pool(Trap *trap, const PoolOptions *options) {
  Pool *pool = allocate(trap, 1, sizeof *pool);
  pool->options = *options;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, options->stack_size);
  sigset_t mask = block_signals();
  int error = 0;
  while (!error && pool->worker_count + 1 < options->threads) {
    Worker *worker = &pool->workers[pool->worker_count];
    *worker = (Worker){.pool = pool, .number = pool->worker_count + 1};
    error = pthread_create(&worker->handle, &attributes, run_worker, worker);
    pool->worker_count += !error;
  }
  pthread_sigmask(SIG_SETMASK, &mask, NULL);
  pthread_attr_destroy(&attributes);
  if (!error) return pool;
  stop_pool(pool);
  fail(trap, SKD_NO_MEMORY, "out of memory or of processes: cannot start %u threads: %s",
       options->threads, strerror(error));
}

void stop_pool(Pool *pool) {
  if (!pool) return;
  pool->is_stopping = true;
  pool->unclaimed.value = 1;
  wake(&pool->unclaimed);
  for (unsigned i = 0; i < pool->worker_count; i++) pthread_join(pool->workers[i].handle, NULL);
  free(pool);
}

unsigned pool_size(const Pool *pool) { return pool->options.threads; }

void parallel_for(Pool *pool, uint32_t count, Work work, void *context) {
  if (count == 0) return;
  if (count == 1 || pool->worker_count == 0) {
    work(context, 0, count, 0);
    return;
  }
  pool->work = work;
  pool->context = context;
  pool->count = count;
  pool->unfinished.value = count;
  pool->unclaimed.value = count;
  wake(&pool->unclaimed);
  work_while_unclaimed(pool, 0);
  for (unsigned left; (left = pool->unfinished.value) > 0;)
    wait_for_change(pool, &pool->unfinished, left, false);
}
