// Checks of libskd that need threads, signals or a failing allocator. test_library.py runs them.
//
//   library_checks CHECK BUNDLE CACHE_DIR PROMPT_LENGTH ID...
//
// The ids are a prompt and its right reply, so any longer start of them is a prompt with a known
// reply too.
#include <dirent.h>
#include <errno.h>
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <skd.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static const char *bundle, *cache_dir;
static int32_t ids[1024];
static size_t prompt_length;
static _Thread_local skd_error error = {.size = sizeof error};

// Allocation, through --wrap

typedef enum { HEAP = 1, PAGES = 2 } Resource;  // A thread counts as pages.

typedef struct {
  Resource resource;
  long first, seen;
  bool lasts;  // until a call has reported it
  int reports;
} Failure;
static Failure failure;
static atomic_long mapped_bytes, live_threads;

#define CHECK(condition) check(condition, #condition, __LINE__)

static void check(bool holds, const char *condition, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s; failing allocation %ld; last error: %s\n", line, condition,
          failure.first, error.message);
  _exit(1);
}

static bool runs_out(Resource resource) {
  if (failure.resource != resource || failure.reports) return false;
  long number = failure.seen++;
  if (number < failure.first || (number > failure.first && !failure.lasts)) return false;
  errno = ENOMEM;
  return true;
}

void *__real_calloc(size_t, size_t), *__real_realloc(void *, size_t);
void *__real_mmap64(void *, size_t, int, int, int, off_t);
int __real_munmap(void *, size_t), __real_pthread_join(pthread_t, void **);
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

void *__wrap_calloc(size_t count, size_t size) {
  return runs_out(HEAP) ? NULL : __real_calloc(count, size);
}

void *__wrap_realloc(void *memory, size_t size) {
  return runs_out(HEAP) ? NULL : __real_realloc(memory, size);
}

void *__wrap_mmap64(void *at, size_t size, int protection, int flags, int file, off_t offset) {
  if (runs_out(PAGES)) return MAP_FAILED;
  void *pages = __real_mmap64(at, size, protection, flags, file, offset);
  if (pages != MAP_FAILED) mapped_bytes += size;
  return pages;
}

int __wrap_munmap(void *pages, size_t size) {
  mapped_bytes -= size;
  return __real_munmap(pages, size);
}

// Always moves, so that a stale pointer faults. The sanitizers do not follow the real one.
void *__wrap_mremap(void *pages, size_t size, size_t new_size, int flags, ...) {
  CHECK(flags == MREMAP_MAYMOVE);
  void *moved =
      __wrap_mmap64(NULL, new_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (moved == MAP_FAILED) return moved;
  memcpy(moved, pages, size);
  __wrap_munmap(pages, size);
  return moved;
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *context) {
  int status = runs_out(PAGES) ? EAGAIN : __real_pthread_create(thread, attributes, run, context);
  live_threads += !status;
  return status;
}

int __wrap_pthread_join(pthread_t thread, void **result) {
  live_threads--;
  return __real_pthread_join(thread, result);
}

// Requests. Each is tried again if it reports the failure that was arranged.

static bool is_ok(skd_status status) {
  if (status == SKD_OK) return true;
  CHECK(status == SKD_NO_MEMORY && strstr(error.message, "out of memory"));
  CHECK(failure.seen > failure.first && !failure.reports++);
  return false;
}

static skd_model *open_model(size_t threads) {
  skd_model_options options = {.size = sizeof options, .cache_dir = cache_dir, .threads = threads};
  skd_model *model;
  while (!is_ok(skd_model_open(bundle, &options, &model, &error))) CHECK(!model);
  return model;
}

static skd_session *open_session(skd_model *model) {
  skd_session *session;
  while (!is_ok(skd_session_open(model, &session, &error))) CHECK(!session);
  return session;
}

static skd_status start(skd_session *session, skd_request request) {
  request.size = sizeof request;
  request.ids = ids;
  request.id_count += prompt_length;
  return skd_start(session, &request, &error);
}

// The prompt is `id_count` longer than the first. Returns the event of the last token checked.
static skd_event expect_tokens(skd_session *session, skd_request request, size_t count) {
  for (;;) {
    skd_event event = {.size = sizeof event};
    const int32_t *next = ids + prompt_length + request.id_count, *end = next + count;
    skd_status status = start(session, request);
    while (is_ok(status)) {
      if (next == end) return event;
      status = skd_next(session, &event, &error);
      if (status == SKD_OK && event.kind != SKD_PROGRESS)
        CHECK(event.kind == SKD_TOKEN && event.token == *next++);
    }
  }
}

// Failing each allocation in turn

static int count_files(const char *path, bool removes) {
  DIR *folder = opendir(path);
  if (!folder) return 0;
  int count = 0;
  for (struct dirent *file; (file = readdir(folder)); count++)
    if (removes) unlinkat(dirfd(folder), file->d_name, 0);
  closedir(folder);
  return count;
}

// Writes a prefix, marks, grows, copies another session's cache, and reads the prefix back.
static void use_every_path(void) {
  char prefixes[4096];
  snprintf(prefixes, sizeof prefixes, "%s/prefixes", cache_dir);
  count_files(prefixes, true);
  skd_model *model = open_model(2);
  skd_session *first = open_session(model), *second = open_session(model);
  expect_tokens(first, (skd_request){.shared_count = 3, .max_tokens = 1}, 1);
  expect_tokens(first, (skd_request){.id_count = 1, .threads = 3}, 2);
  expect_tokens(second, (skd_request){.max_tokens = 1}, 1);
  skd_session_reset(first);
  skd_session_reset(second);
  skd_event event = expect_tokens(second, (skd_request){.shared_count = 3, .max_tokens = 1}, 1);
  CHECK(event.cached_count == 3 || failure.seen > failure.first);
  skd_session_close(first);
  skd_session_close(second);
  skd_model_close(model);
}

// The leak sanitizer watches the heap. Pages that fail once are asked for again, or done without.
static void fail_in_turn(Resource resource, bool lasts) {
  int descriptors = count_files("/proc/self/fd", false);
  for (long first = 0;; first++) {
    failure = (Failure){resource, first, .lasts = lasts};
    use_every_path();
    CHECK(!mapped_bytes && !live_threads && count_files("/proc/self/fd", false) == descriptors);
    if (failure.seen <= first) break;
    CHECK(failure.reports || resource == PAGES);
  }
  printf("%ld\n", failure.first);
}

static void check_allocations(void) {
  fail_in_turn(HEAP, false);
  fail_in_turn(PAGES, false);
  fail_in_turn(PAGES, true);
}

// Text. CACHE_DIR/requests holds JSON requests, each with a NUL after it.

static void for_each_request(void (*use)(skd_session *, const char *)) {
  char path[4096], *request = NULL;
  snprintf(path, sizeof path, "%s/requests", cache_dir);
  FILE *file = fopen(path, "r");
  skd_model *model = open_model(1);
  skd_session *session = open_session(model);
  for (size_t size = 0; getdelim(&request, &size, 0, file) > 0;) use(session, request);
  skd_model_close(model);
  free(request);
  fclose(file);
}

// Sums up the first `most` events, and reads every string in them.
static skd_status digest_reply(skd_session *session, const char *request, int most,
                               uint64_t *digest) {
  skd_event event = {.size = sizeof event};
  skd_status status = skd_start_chat(session, request, &error);
  for (*digest = 0; status == SKD_OK && event.kind != SKD_END && most--;) {
    status = skd_next(session, &event, &error);
    if (status != SKD_OK || event.kind == SKD_PROGRESS) continue;
    CHECK(!event.text || (!event.text[event.text_size] && strlen(event.result)));
    *digest = 31 * *digest + (uint64_t)event.token + event.text_size + event.prompt_count;
    if (event.kind == SKD_TOOL_CALL) *digest += strlen(event.call_arguments);
  }
  return status;
}

static void print_status(skd_session *session, const char *request) {
  printf("%d\n", digest_reply(session, request, 3, &(uint64_t){0}));
}

static void check_requests(void) { for_each_request(print_status); }

static void fail_reply_in_turn(skd_session *session, const char *request) {
  uint64_t expected, digest;
  CHECK(digest_reply(session, request, INT32_MAX, &expected) == SKD_OK);
  for (long first = 0;; first++) {
    failure = (Failure){HEAP, .first = first};
    if (is_ok(digest_reply(session, request, INT32_MAX, &digest))) break;
  }
  CHECK(digest == expected && failure.seen <= failure.first);
  printf("%ld\n", failure.first);
  failure = (Failure){0};
}

static void check_text_allocations(void) { for_each_request(fail_reply_in_turn); }

// Cancelling

static _Atomic(skd_session *) to_cancel;

static long microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void on_alarm(int number) {
  (void)number;
  skd_cancel(to_cancel);
}

static void *cancel_after(void *delay) {
  usleep((useconds_t)(uintptr_t)delay);
  skd_cancel(to_cancel);
  return NULL;
}

// Returns whether the cancel came during the prefill.
static bool cancel_once(skd_request request, bool by_signal, long delay) {
  pthread_t thread;
  CHECK(start(to_cancel, request) == SKD_OK);
  if (by_signal)
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {delay / 1000000, delay % 1000000}}, 0);
  else
    CHECK(pthread_create(&thread, NULL, cancel_after, (void *)delay) == 0);
  skd_event event = {.size = sizeof event};
  while (event.kind != SKD_END) CHECK(skd_next(to_cancel, &event, &error) == SKD_OK);
  if (by_signal)
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
  else
    pthread_join(thread, NULL);
  CHECK(event.finish == (event.position < prompt_length ? SKD_CANCELLED : SKD_LENGTH));
  return event.finish == SKD_CANCELLED;
}

static void check_cancel(void) {
  skd_model *model = open_model(1);
  to_cancel = open_session(model);
  skd_session *other = open_session(model);
  signal(SIGALRM, on_alarm);
  long began = microseconds();
  expect_tokens(to_cancel, (skd_request){0}, 1);
  long span = microseconds() - began;
  for (int round = 0, hits = 0; hits < 16; round++) {
    CHECK(round < 2000);
    skd_session_reset(to_cancel);
    skd_session_reset(other);
    skd_request request = {.flags = SKD_PREFILL_ONLY, .stable_count = hits & 2 ? 40 : 0};
    bool is_hit = cancel_once(request, hits & 1, 1 + rand() % span);
    expect_tokens(hits & 4 ? other : to_cancel, (skd_request){0}, 3);
    hits += is_hit;
    span = is_hit ? span + span / 4 : span - span / 4;
  }
  skd_model_close(model);
}

// Threads

static void *make_requests(void *model) {
  for (size_t round = 0; round < 4; round++) {
    skd_session *session = open_session(model);
    skd_model_info info = {.size = sizeof info};
    expect_tokens(session, (skd_request){.id_count = 2 * round, .shared_count = 3}, 4);
    CHECK(skd_model_get_info(model, &info, &error) == SKD_OK && info.cache_bytes);
    if (round % 2) skd_session_reset(session);
    skd_session_close(session);
  }
  return NULL;
}

static void check_threads(void) {
  skd_model *models[] = {open_model(1), open_model(2)};
  pthread_t threads[5];
  for (int i = 0; i < 5; i++)
    CHECK(pthread_create(&threads[i], NULL, make_requests, models[i % 2]) == 0);
  for (int i = 0; i < 5; i++) pthread_join(threads[i], NULL);
  skd_model_close(models[0]);
  skd_model_close(models[1]);
}

// The caller's own settings

typedef struct {
  cpu_set_t cpus;
  bool is_blocked[NSIG];
  void (*handlers[NSIG])(int);
  int rounding, traps;
  bool keeps_denormals;
} Settings;

static void read_settings(Settings *settings) {
  memset(settings, 0, sizeof *settings);
  sched_getaffinity(0, sizeof settings->cpus, &settings->cpus);
  sigset_t mask;
  pthread_sigmask(SIG_BLOCK, NULL, &mask);
  for (int number = 1; number < NSIG; number++) {
    struct sigaction action;
    settings->is_blocked[number] = sigismember(&mask, number) == 1;
    if (sigaction(number, NULL, &action) == 0) settings->handlers[number] = action.sa_handler;
  }
  volatile float tiny = 1e-38f, third = 1;
  third /= 3;  // Arithmetic shows the vector unit's mode, which fegetround does not on x86.
  settings->rounding = fegetround() + (third < 1.0 / 3);
  settings->traps = fegetexcept();
  settings->keeps_denormals = tiny / 4 > 0;
}

static void first_logits(float logits[64]) {
  Settings before, during, after;
  read_settings(&before);
  skd_model *model = open_model(3);
  skd_event event = expect_tokens(open_session(model), (skd_request){.flags = SKD_WITH_LOGITS}, 1);
  memcpy(logits, event.logits, 64 * sizeof *logits);
  read_settings(&during);
  skd_model_close(model);
  read_settings(&after);
  CHECK(!memcmp(&before, &during, sizeof before) && !memcmp(&before, &after, sizeof before));
}

static void check_caller(void) {
  float usual[64], logits[64];
  first_logits(usual);
  sigset_t mask;
  sigemptyset(&mask);
  sigaddset(&mask, SIGUSR1);
  pthread_sigmask(SIG_BLOCK, &mask, NULL);
  signal(SIGPIPE, on_alarm);
  fesetround(FE_DOWNWARD);
  feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
  first_logits(logits);
  CHECK(!memcmp(usual, logits, sizeof usual));
}

int main(int count, char **arguments) {
  bundle = arguments[2];
  cache_dir = arguments[3];
  prompt_length = strtoul(arguments[4], NULL, 10);
  for (int i = 5; i < count; i++) ids[i - 5] = atoi(arguments[i]);
  static const struct {
    const char *name;
    void (*run)(void);
  } checks[] = {{"allocations", check_allocations},
                {"text-allocations", check_text_allocations},
                {"requests", check_requests},
                {"cancel", check_cancel},
                {"threads", check_threads},
                {"caller", check_caller},
                {0}};
  size_t index = 0;
  while (strcmp(checks[index].name, arguments[1])) CHECK(checks[++index].name);
  checks[index].run();
  CHECK(!mapped_bytes && !live_threads);
}
