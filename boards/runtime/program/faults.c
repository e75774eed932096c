// Turns the signals that a module can cause into messages.
#include <signal.h>
#include <unistd.h>

#include "program/program.h"

static Device *const *watched;

static void say(const char *text) {
  if (write(STDERR_FILENO, text, strlen(text)) < 0) _exit(1);
}

static void on_fault(int number, siginfo_t *details, void *context) {
  (void)context;
  const char *running_kernel = *watched ? (*watched)->running_kernel : NULL;
  if (number == SIGBUS && details->si_code == BUS_ADRERR) {
    say("skd: a mapped file could not be read: it was cut short, or its disk failed\n");
    _exit(1);
  }
  if (!running_kernel) {
    // Our own bug, which no message should disguise.
    signal(number, SIG_DFL);
    raise(number);
    return;
  }
  say(number == SIGILL ? "skd: Illegal instruction in " : "skd: fault in ");
  say(running_kernel);
  say(number == SIGILL ? ": this CPU lacks a feature that the module needs; build it for a board "
                         "that matches\n"
                       : ": the module is damaged, or an input is out of its range\n");
  _exit(1);
}

void report_faults(Device *const *device) {
  watched = device;
  static const int faults[] = {SIGILL, SIGSEGV, SIGBUS, SIGFPE, SIGTRAP};
  struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
  for (size_t i = 0; i < COUNT(faults); i++) sigaction(faults[i], &action, NULL);
}
