#include "flags.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

static const char usage[] =
    "Runs a CPU module built by skdeploy. It takes these of iree-run-module's flags:\n"
    "  --module=FILE --function=NAME --parameters=SCOPE=FILE --device=local-sync|local-task\n"
    "  --input=NUMBER|2x3xf32[=VALUES|=@FILE]|@FILE.npy --output=[-|@FILE|@FILE.npy]\n"
    "  --task_topology_cpu_ids=0,1 --task_topology_group_count=N\n"
    "  --task_topology_max_group_count=N --task_topology_performance_level=any|high|low\n"
    "  --task_worker_stack_size=BYTES --task_worker_spin_us=N --output_max_element_count=N\n"
    "It accepts and ignores --module_mode, --parameter_mode and --device_allocator.\n";

// Generous, because kernels keep up to 256 KiB there and unused stack costs nothing.
enum { LEAST_STACK_SIZE = 1 << 20, SPIN_MICROSECONDS = 500, MOST_PRINTED = 1024 };

static _Noreturn void refuse(const char *argument) {
  fail("cannot use %s; --help lists what this runner takes", argument);
}

static unsigned take_number(const char **text, unsigned most, const char *argument) {
  char *end;
  unsigned long long number = strtoull(*text, &end, 10);
  if (!isdigit((unsigned char)**text) || number > most) refuse(argument);
  *text = end;
  return (unsigned)number;
}

static unsigned parse_number(const char *text, unsigned most, const char *argument) {
  unsigned number = take_number(&text, most, argument);
  if (*text) refuse(argument);
  return number;
}

static void parse_cpus(const char *text, cpu_set_t *cpus, const char *argument) {
  do {
    unsigned cpu = take_number(&text, CPU_SETSIZE - 1, argument);
    CPU_SET(cpu, cpus);
  } while (*text++ == ',');
  if (text[-1]) refuse(argument);
}

static CoreKind parse_core_kind(Bytes value, const char *argument) {
  if (equals(value, "high") || equals(value, "performance")) return FAST_CORES;
  if (equals(value, "low") || equals(value, "efficiency")) return SLOW_CORES;
  if (!equals(value, "any")) refuse(argument);
  return ANY_CORES;
}

static bool is_one_thread(Bytes device) {
  if (!equals(device, "local-sync") && !equals(device, "local-task"))
    fail("this runner has only the devices local-sync and local-task, not %.*s", TEXT(device));
  return equals(device, "local-sync");
}

static void add(Repeated *list, const char *value) {
  list->items = reallocate(list->items, list->count + 1, sizeof *list->items);
  list->items[list->count++] = value;
}

static void parse_flag(Flags *flags, const char *argument) {
  Bytes name = {(const uint8_t *)argument, strcspn(argument, "=")};
  if (!argument[name.size]) refuse(argument);
  const char *value = argument + name.size + 1;
  if (equals(name, "--module")) flags->module = value;
  else if (equals(name, "--function")) flags->function = value;
  else if (equals(name, "--parameters")) add(&flags->parameters, value);
  else if (equals(name, "--input")) add(&flags->inputs, value);
  else if (equals(name, "--output")) add(&flags->outputs, value);
  else if (equals(name, "--device")) flags->one_thread = is_one_thread(bytes_of(value));
  else if (equals(name, "--task_topology_cpu_ids")) parse_cpus(value, &flags->cpus, argument);
  else if (equals(name, "--task_topology_performance_level"))
    flags->core_kind = parse_core_kind(bytes_of(value), argument);
  else if (equals(name, "--task_topology_group_count"))
    flags->threads = parse_number(value, MOST_THREADS, argument);
  else if (equals(name, "--task_topology_max_group_count"))
    flags->most_threads = parse_number(value, INT32_MAX, argument);
  else if (equals(name, "--task_worker_stack_size"))
    flags->stack_size = parse_number(value, INT32_MAX, argument);
  else if (equals(name, "--task_worker_spin_us"))
    flags->spin_microseconds = parse_number(value, INT32_MAX, argument);
  else if (equals(name, "--output_max_element_count"))
    flags->most_printed = parse_number(value, INT32_MAX, argument);
  // Files are always mapped, and buffers always reused.
  else if (!equals(name, "--module_mode") && !equals(name, "--parameter_mode") &&
           !equals(name, "--device_allocator"))
    refuse(argument);
}

void parse_flags(Flags *flags, int count, char **arguments) {
  *flags = (Flags){.spin_microseconds = SPIN_MICROSECONDS, .most_printed = MOST_PRINTED};
  for (int i = 1; i < count; i++) {
    if (strcmp(arguments[i], "--help") == 0) {
      fputs(usage, stdout);
      exit(0);
    }
    parse_flag(flags, arguments[i]);
  }
  if (!flags->module || !flags->function) fail("--module and --function are needed; see --help");
  if (flags->stack_size < LEAST_STACK_SIZE) flags->stack_size = LEAST_STACK_SIZE;
}
