// Chooses the CPUs to run on, by the type of their cores. boards/cores.py has the same rule.
#include <stdio.h>

#include "os/threads.h"

// A core that runs instructions in order would hold up the others at the end of every dispatch.
static bool is_little(unsigned part) {
  static const unsigned parts[] = {
      0xc05, 0xc07, 0xd01, 0xd02, 0xd03, 0xd04, 0xd05, 0xd46, 0xd80, 0xd88, 0xd8a,  // Arm's
      0x801, 0x803, 0x805,                                                          // Qualcomm's
  };
  for (size_t i = 0; i < COUNT(parts); i++)
    if (parts[i] == part) return true;
  return false;
}

cpu_set_t allowed_cpus(void) {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) CPU_ZERO(&cpus);
  return cpus;
}

cpu_set_t big_cpus(cpu_set_t cpus, const char *cpuinfo) {
  FILE *file = fopen(cpuinfo, "re");
  if (!file) return cpus;
  cpu_set_t big = cpus;
  char line[256];
  unsigned cpu = CPU_SETSIZE, part, untyped = 0;
  while (fgets(line, sizeof line, file)) {
    if (sscanf(line, "processor : %u", &cpu) == 1) untyped++;
    if (sscanf(line, "CPU part : %x", &part) != 1) continue;
    untyped--;
    if (cpu < CPU_SETSIZE && is_little(part)) CPU_CLR(cpu, &big);
  }
  fclose(file);
  // Older kernels list all the cores, and then the type of only one.
  return CPU_COUNT(&big) && !untyped ? big : cpus;
}

static unsigned first_sibling(unsigned cpu) {
  char path[128];
  snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%u/topology/thread_siblings_list", cpu);
  FILE *file = fopen(path, "re");
  if (!file) return cpu;
  unsigned first;
  if (fscanf(file, "%u", &first) != 1 || first >= CPU_SETSIZE) first = cpu;
  fclose(file);
  return first;
}

unsigned count_cores(const cpu_set_t *cpus) {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    if (!CPU_ISSET(cpu, cpus)) continue;
    unsigned core = first_sibling(cpu);
    CPU_SET(core, &cores);
  }
  return CPU_COUNT(&cores) ? (unsigned)CPU_COUNT(&cores) : 1;
}
