// Chooses the CPUs to run on.
#include <errno.h>
#include <stdio.h>

#include "machine.h"

// The first number in one of the CPU's sysfs files.
static long cpu_fact(int cpu, const char *name, long otherwise) {
  char path[128];
  snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/%s", cpu, name);
  FILE *file = fopen(path, "r");
  if (!file) return otherwise;
  long value;
  if (fscanf(file, "%ld", &value) != 1) value = otherwise;
  fclose(file);
  return value;
}

// A fast core has at least three quarters of the best capacity. Where all are alike, all stay.
static void keep_kind(cpu_set_t *cpus, CoreKind kind) {
  long capacities[CPU_SETSIZE], best = 0;
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    capacities[cpu] = CPU_ISSET(cpu, cpus) ? cpu_fact(cpu, "cpu_capacity", 0) : 0;
    if (capacities[cpu] > best) best = capacities[cpu];
  }
  cpu_set_t kept = *cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
    if ((4 * capacities[cpu] >= 3 * best) != (kind == FAST_CORES)) CPU_CLR(cpu, &kept);
  if (CPU_COUNT(&kept)) *cpus = kept;
}

// Hardware threads of one core share its vector units, so they count once.
static unsigned count_cores(const cpu_set_t *cpus) {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    if (!CPU_ISSET(cpu, cpus)) continue;
    long first_sibling = cpu_fact(cpu, "topology/thread_siblings_list", cpu);
    CPU_SET((size_t)first_sibling, &cores);
  }
  return (unsigned)CPU_COUNT(&cores);
}

// Threads share the set and are not pinned one to a CPU, so Linux can move one off a busy core.
unsigned claim_cores(const cpu_set_t *given, CoreKind kind) {
  cpu_set_t cpus;
  if (CPU_COUNT(given)) {
    if (sched_setaffinity(0, sizeof *given, given) != 0)
      fail("cannot run on the CPUs in --task_topology_cpu_ids: %s", strerror(errno));
    return (unsigned)CPU_COUNT(given);
  }
  if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) return 1;
  if (kind != ANY_CORES) {
    keep_kind(&cpus, kind);
    sched_setaffinity(0, sizeof cpus, &cpus);
  }
  return count_cores(&cpus);
}
