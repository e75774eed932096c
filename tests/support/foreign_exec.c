// Preloaded into a test board's shell: runs a program for another CPU under qemu, as binfmt_misc
// would, with no change to the machine. BOARD_QEMU is the emulator's path; it reads QEMU_CPU.
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int execve(const char *path, char *const arguments[], char *const environment[]) {
  syscall(SYS_execve, path, arguments, environment);
  if (errno != ENOEXEC) return -1;
  int count = 0;
  while (arguments[count]) count++;
  const char *emulated[count + 2];
  emulated[0] = getenv("BOARD_QEMU");
  emulated[1] = path;
  for (int i = 1; i <= count; i++) emulated[i + 1] = arguments[i];
  return syscall(SYS_execve, emulated[0], emulated, environment);
}
