// Checks a module's target against this CPU, and sets the floating-point mode.
#include <stdio.h>

#include "hal/cpu/cpu.h"

#if defined(__x86_64__) || defined(__i386__)
#include <cpuid.h>
#include <xmmintrin.h>

enum { EAX, EBX, ECX, EDX };
enum { SAVES_AVX = 0x06, SAVES_AVX512 = 0xe6 };  // the registers that Linux must preserve

// LLVM's names. Features that generated code never uses are left out.
static const struct Feature {
  const char *name;
  unsigned leaf, subleaf, word, bit, state;
} features[] = {
    {"sse3", 1, 0, ECX, 0, 0},
    {"ssse3", 1, 0, ECX, 9, 0},
    {"sse4.1", 1, 0, ECX, 19, 0},
    {"sse4.2", 1, 0, ECX, 20, 0},
    {"bmi", 7, 0, EBX, 3, 0},
    {"bmi2", 7, 0, EBX, 8, 0},
    {"fma", 1, 0, ECX, 12, SAVES_AVX},
    {"avx", 1, 0, ECX, 28, SAVES_AVX},
    {"f16c", 1, 0, ECX, 29, SAVES_AVX},
    {"avx2", 7, 0, EBX, 5, SAVES_AVX},
    {"avxvnni", 7, 1, EAX, 4, SAVES_AVX},
    {"avx512f", 7, 0, EBX, 16, SAVES_AVX512},
    {"avx512dq", 7, 0, EBX, 17, SAVES_AVX512},
    {"avx512bw", 7, 0, EBX, 30, SAVES_AVX512},
    {"avx512vl", 7, 0, EBX, 31, SAVES_AVX512},
    {"avx512vnni", 7, 0, ECX, 11, SAVES_AVX512},
    {"avx512bf16", 7, 1, EAX, 5, SAVES_AVX512},
};

static unsigned cpuid_word(unsigned leaf, unsigned subleaf, unsigned word) {
  unsigned words[4] = {0};
  __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]);
  return words[word];
}

static bool cpu_has(const struct Feature *feature) {
  unsigned state = 0, high;
  bool has_xgetbv = cpuid_word(1, 0, ECX) >> 27 & 1;
  if (has_xgetbv) __asm__ volatile("xgetbv" : "=a"(state), "=d"(high) : "c"(0));
  return (state & feature->state) == feature->state &&
         cpuid_word(feature->leaf, feature->subleaf, feature->word) >> feature->bit & 1;
}

#define KERNEL_MODE 0x9fc0
static uintptr_t float_mode(void) { return _mm_getcsr(); }
void set_float_mode(uintptr_t mode) { _mm_setcsr((unsigned)mode); }

#else
#include <sys/auxv.h>

// LLVM's names, and the bits that Linux reports them in.
static const struct Feature {
  const char *name;
  unsigned long entry, bit;
} features[] = {
#ifdef __aarch64__
    {"lse", AT_HWCAP, 8},    {"fullfp16", AT_HWCAP, 10}, {"dotprod", AT_HWCAP, 20},
    {"sve", AT_HWCAP, 22},   {"fp16fml", AT_HWCAP, 23},  {"sve2", AT_HWCAP2, 1},
    {"i8mm", AT_HWCAP2, 13}, {"bf16", AT_HWCAP2, 14},
#else
    // Linux before 6.2 does not report dotprod to 32-bit programs, so that is left to SIGILL.
    {"neon", AT_HWCAP, 12},
    {"vfp4", AT_HWCAP, 16},
    {"hwdiv-arm", AT_HWCAP, 17},
#endif
};

static bool cpu_has(const struct Feature *feature) {
  return getauxval(feature->entry) >> feature->bit & 1;
}

#ifdef __aarch64__
#define KERNEL_MODE 0x1080000
#define READ_MODE "mrs %0, fpcr"
#define WRITE_MODE "msr fpcr, %0"
#else
#define KERNEL_MODE 0x1000000
#define READ_MODE "vmrs %0, fpscr"
#define WRITE_MODE "vmsr fpscr, %0"
#endif

static uintptr_t float_mode(void) {
  uintptr_t mode;
  __asm__ volatile(READ_MODE : "=r"(mode));
  return mode;
}

void set_float_mode(uintptr_t mode) { __asm__ volatile(WRITE_MODE : : "r"(mode)); }
#endif

// Whatever the caller's thread has chosen: round to nearest, trap nothing, and flush denormals.
uintptr_t set_kernel_float_mode(void) {
  uintptr_t previous = float_mode();
  set_float_mode(KERNEL_MODE);
  return previous;
}

// The list reads "+avx,+avx2,-avx512f".
static bool is_enabled(Bytes list, const char *name) {
  while (list.size) {
    Bytes item = take_until(&list, ',');
    if (item.size && item.data[0] == '+' && equals((Bytes){item.data + 1, item.size - 1}, name))
      return true;
  }
  return false;
}

static void check_features(Trap *trap, Bytes list) {
  char missing[16 * COUNT(features)];
  size_t length = 0;
  for (size_t i = 0; i < COUNT(features); i++)
    if (is_enabled(list, features[i].name) && !cpu_has(&features[i]))
      length +=
          (size_t)snprintf(missing + length, 16, "%s%s", length ? ", " : "", features[i].name);
  if (length)
    fail(trap, SKD_UNSUPPORTED,
         "this CPU lacks %s, which the module needs; build it for a board that matches", missing);
}

void check_target(Trap *trap, Bytes target) {
  Bytes architecture = text_between(target, "\"embedded-elf-", '"');
  if (architecture.data && !equals(architecture, ARCHITECTURE))
    fail(trap, SKD_UNSUPPORTED,
         "the module was built for %.*s, and this board runs " ARCHITECTURE
         " programs; build it "
         "for this board",
         TEXT(architecture));
  check_features(trap, text_between(target, "cpu_features = \"", '"'));
}
