// Starts a program on Android, as the NDK's crtbegin_dynamic.o would.
#include <stdint.h>

// The dynamic linker has run the constructors, so bionic gets three empty lists, each {-1, 0}.
typedef struct {
  const intptr_t *early_constructors, *constructors, *destructors;
  uintptr_t counts[3];  // Only static programs use these.
} Lists;

int main(int count, char **arguments);
_Noreturn void __libc_init(void *stack, void (*unused)(void), int (*program)(int, char **),
                           const Lists *lists);

__attribute__((used)) static void start_program(void *stack) {
  static const intptr_t empty[] = {-1, 0};
  __libc_init(stack, 0, main, &(Lists){empty, empty, empty, {0}});
}

__attribute__((naked)) void _start(void) {
#if defined(__aarch64__)
  __asm__("mov x29, #0; mov x30, #0; mov x0, sp; b start_program");
#elif defined(__arm__)
  __asm__("mov r11, #0; mov lr, #0; mov r0, sp; b start_program");
#else
  __asm__("xor %ebp, %ebp; mov %rsp, %rdi; and $-16, %rsp; call start_program");
#endif
}
