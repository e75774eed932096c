// Runs a dispatch's workgroups on all threads.
//
// A token is some 150 short dispatches, so threads spin between them and sleep only after a real
// pause. The caller waits for work to finish, never for a thread to show up: one that has lost
// its core to another process claims nothing and so delays nothing.
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "machine.h"

enum { FUTEX_WAIT_PRIVATE = 128, FUTEX_WAKE_PRIVATE = 129, SPINS_PER_CLOCK_CHECK = 512 };

// A number that threads can wait on, in a cache line of its own.
typedef struct {
  _Alignas(64) atomic_uint value;
  atomic_uint sleepers;
} Counter;

static Counter unclaimed, unfinished;
static unsigned thread_count = 1;
static int64_t spin_nanoseconds;

// Changes only when nothing is unfinished, and is read only after a successful claim.
static struct {
  Work work;
  void *context;
  uint32_t count;
} job;

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static bool spin_for_change(Counter *counter, unsigned value) {
  for (int i = 0; i < SPINS_PER_CLOCK_CHECK; i++) {
    if (atomic_load_explicit(&counter->value, memory_order_relaxed) != value) return true;
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
  }
  return false;
}

// May return early. An idle worker gives way to other processes; the caller, who is awaited, not.
static void wait_for_change(Counter *counter, unsigned value, bool give_way) {
  if (spin_for_change(counter, value)) return;
  for (int64_t deadline = nanoseconds() + spin_nanoseconds; nanoseconds() < deadline;) {
    if (give_way) sched_yield();
    if (spin_for_change(counter, value)) return;
  }
  counter->sleepers++;
  syscall(SYS_futex, &counter->value, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
  counter->sleepers--;
}

static void wake(Counter *counter) {
  if (counter->sleepers) syscall(SYS_futex, &counter->value, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

// Claims shrink as the job ends: long runs suit the prefetcher, and short ones even out the finish.
static void work_while_unclaimed(unsigned thread) {
  for (unsigned left = unclaimed.value; left > 0; left = unclaimed.value) {
    unsigned claim = (left - 1) / (2 * thread_count) + 1;
    if (!atomic_compare_exchange_weak(&unclaimed.value, &left, left - claim)) continue;
    job.work(job.context, job.count - left, claim, thread);
    if (atomic_fetch_sub(&unfinished.value, claim) == claim) wake(&unfinished);
  }
}

static void *run_worker(void *thread) {
  flush_denormals();
  for (;;) {
    wait_for_change(&unclaimed, 0, true);
    work_while_unclaimed((unsigned)(uintptr_t)thread);
  }
  return NULL;
}

void start_pool(unsigned threads, size_t stack_size, unsigned spin_microseconds) {
  thread_count = threads;
  spin_nanoseconds = (int64_t)spin_microseconds * 1000;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack_size);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  for (uintptr_t thread = 1; thread < threads; thread++) {
    pthread_t handle;
    int error = pthread_create(&handle, &attributes, run_worker, (void *)thread);
    if (error) fail("cannot start %u threads: %s", threads, strerror(error));
  }
  pthread_attr_destroy(&attributes);
}

unsigned pool_size(void) { return thread_count; }

void parallel_for(uint32_t count, Work work, void *context) {
  if (count == 0) return;
  if (count == 1 || thread_count == 1) {
    work(context, 0, count, 0);
    return;
  }
  job.work = work;
  job.context = context;
  job.count = count;
  unfinished.value = count;
  unclaimed.value = count;
  wake(&unclaimed);
  work_while_unclaimed(0);
  for (unsigned left; (left = unfinished.value) > 0;) wait_for_change(&unfinished, left, false);
}
