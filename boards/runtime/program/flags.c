#include "program/flags.h"

#include <ctype.h>
#include <stdlib.h>

enum { MOST_PRINTED = 1024 };

static _Noreturn void refuse(Trap *trap, const char *argument) {
  fail(trap, SKD_INVALID, "cannot use %s; --help lists what this runner takes", argument);
}

static unsigned take_number(Trap *trap, const char **text, unsigned most, const char *argument) {
  char *end;
  unsigned long long number = strtoull(*text, &end, 10);
  if (!isdigit((unsigned char)**text) || number > most) refuse(trap, argument);
  *text = end;
  return (unsigned)number;
}

static unsigned parse_number(Trap *trap, const char *text, unsigned most, const char *argument) {
  unsigned number = take_number(trap, &text, most, argument);
  if (*text) refuse(trap, argument);
  return number;
}

static void parse_cpus(Trap *trap, const char *text, cpu_set_t *cpus, const char *argument) {
  do {
    unsigned cpu = take_number(trap, &text, CPU_SETSIZE - 1, argument);
    CPU_SET(cpu, cpus);
  } while (*text++ == ',');
  if (text[-1]) refuse(trap, argument);
}

static CoreKind parse_core_kind(Trap *trap, Bytes value, const char *argument) {
  if (equals(value, "high") || equals(value, "performance")) return BIG_CORES;
  if (equals(value, "low") || equals(value, "efficiency")) return LITTLE_CORES;
  if (!equals(value, "any")) refuse(trap, argument);
  return ANY_CORES;
}

static bool is_one_thread(Trap *trap, Bytes device) {
  if (!equals(device, "local-sync") && !equals(device, "local-task") && !equals(device, "vulkan"))
    fail(trap, SKD_INVALID,
         "this runner has only the devices local-sync, local-task and vulkan, not %.*s",
         TEXT(device));
  return equals(device, "local-sync");
}

static void add(Repeated *list, const char *value) { list->items[list->count++] = value; }

static void parse_flag(Trap *trap, Flags *flags, const char *argument) {
  Bytes name = {(const uint8_t *)argument, strcspn(argument, "=")};
  if (!argument[name.size]) refuse(trap, argument);
  const char *value = argument + name.size + 1;
  if (equals(name, "--module"))
    flags->module = value;
  else if (equals(name, "--function"))
    flags->function = value;
  else if (equals(name, "--parameters"))
    add(&flags->parameters, value);
  else if (equals(name, "--input"))
    add(&flags->inputs, value);
  else if (equals(name, "--output"))
    add(&flags->outputs, value);
  else if (equals(name, "--device"))
    flags->one_thread = is_one_thread(trap, bytes_of(value));
  else if (equals(name, "--task_topology_cpu_ids"))
    parse_cpus(trap, value, &flags->cpus, argument);
  else if (equals(name, "--task_topology_performance_level"))
    flags->core_kind = parse_core_kind(trap, bytes_of(value), argument);
  else if (equals(name, "--task_topology_group_count"))
    flags->threads = parse_number(trap, value, MOST_THREADS, argument);
  else if (equals(name, "--task_topology_max_group_count"))
    flags->most_threads = parse_number(trap, value, INT32_MAX, argument);
  else if (equals(name, "--task_worker_stack_size"))
    flags->stack_size = parse_number(trap, value, INT32_MAX, argument);
  else if (equals(name, "--task_worker_spin_us"))
    flags->spin_microseconds = (int)parse_number(trap, value, INT32_MAX, argument);
  else if (equals(name, "--output_max_element_count"))
    flags->most_printed = parse_number(trap, value, INT32_MAX, argument);
  // Files are always mapped, and buffers always reused.
  else if (!equals(name, "--module_mode") && !equals(name, "--parameter_mode") &&
           !equals(name, "--device_allocator"))
    refuse(trap, argument);
}

void parse_flags(Trap *trap, Arena *arena, Flags *flags, int count, char **arguments) {
  *flags = (Flags){.spin_microseconds = -1, .most_printed = MOST_PRINTED};
  Repeated *lists[] = {&flags->parameters, &flags->inputs, &flags->outputs};
  for (size_t i = 0; i < COUNT(lists); i++)
    lists[i]->items = keep(trap, arena, (size_t)count, sizeof(char *));
  for (int i = 0; i < count; i++) parse_flag(trap, flags, arguments[i]);
  if (!flags->module || !flags->function)
    fail(trap, SKD_INVALID, "--module and --function are needed; see --help");
}
