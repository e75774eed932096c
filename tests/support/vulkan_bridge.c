// Gives a 64-bit ARM program under qemu-user this computer's Vulkan. The two share their addresses
// and the layout of every structure, so a call needs only to cross over. It does so as the system
// call sethostname, which qemu makes through the C library.
//
// With GUEST, this is the program's libvulkan. Without, it is preloaded into qemu.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <unistd.h>

typedef uintptr_t Word;
typedef struct {
  Word function, result, words[10];  // A function of 0 is vkGetInstanceProcAddr.
} Call;

#ifdef GUEST
// Android 11 puts a tag in the top byte of malloc's pointers, which this computer cannot follow.
__attribute__((weak)) _Bool android_mallopt(int option, void *value, size_t size);
__attribute__((constructor)) static void stop_tagging(void) {
  enum { SET_HEAP_TAGGING_LEVEL = 8 };
  int errors = dup(STDERR_FILENO);  // bionic would report the change there.
  close(STDERR_FILENO);
  if (android_mallopt) android_mallopt(SET_HEAP_TAGGING_LEVEL, &(int){0}, sizeof(int));
  dup2(errors, STDERR_FILENO);
  close(errors);
}

static Word cross(Call call) {
  sethostname((const char *)&call, sizeof call);
  return *(volatile Word *)&call.result;
}

#define EIGHT(m, x) m(x##0) m(x##1) m(x##2) m(x##3) m(x##4) m(x##5) m(x##6) m(x##7)
#define EACH(m) \
  EIGHT(m, 00) EIGHT(m, 01) EIGHT(m, 02) EIGHT(m, 03) EIGHT(m, 04) EIGHT(m, 05) EIGHT(m, 06)
#define THUNK(n)                                                                               \
  static Word thunk##n(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, \
                       Word j) {                                                               \
    return cross((Call){functions[n], 0, {a, b, c, d, e, f, g, h, i, j}});                     \
  }
#define ADDRESS(n) thunk##n,

static Word functions[7 * 8];
EACH(THUNK)
static void *const thunks[] = {EACH(ADDRESS)};

void *vkGetInstanceProcAddr(Word instance, const char *name) {
  Word function = cross((Call){.words = {instance, (Word)name}});
  for (unsigned i = 0; function && i < sizeof thunks / sizeof *thunks; i++) {
    if (!functions[i]) functions[i] = function;
    if (functions[i] == function) return thunks[i];
  }
  return NULL;
}
#else
int sethostname(const char *name, size_t size) {
  if (size != sizeof(Call)) return -1;
  Call *call = (Call *)name;
  Word (*function)() = (Word (*)())call->function, *w = call->words;
  if (!function) function = dlsym(dlopen("libvulkan.so.1", RTLD_NOW), "vkGetInstanceProcAddr");
  call->result = function(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9]);
  return 0;
}
#endif
