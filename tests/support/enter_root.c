// Preloaded into qemu, this moves it into $NEW_ROOT once its own libraries are loaded, and gives up
// every privilege. So the root needs to hold nothing of the emulator's.
#define _GNU_SOURCE
#include <linux/capability.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((constructor)) static void enter_root(void) {
  struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
  struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {{0}};
  if (chroot(getenv("NEW_ROOT")) || chdir("/") || syscall(SYS_capset, &header, none)) abort();
}
