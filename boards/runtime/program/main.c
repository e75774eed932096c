// skd: the one program that a board needs.
#include <stdio.h>

#include "program/program.h"

static const char usage[] =
    "skd run [PROMPT] [--bundle DIR] [--stream] [--json] [--audio FILE|-] ...\n"
    "answers a prompt, chats or transcribes. `skd run --help` lists its options.\n\n"
    "skd serve [--bundle DIR]... [--listen HOST:PORT] [--wyoming HOST:PORT] [--api-key-file FILE]\n"
    "serves OpenAI's API and Wyoming. `skd serve --help` lists its options.\n\n"
    "skd health [--listen HOST:PORT] [--settings FILE]\n"
    "exits with 0 if that server answers.\n\n"
    "skd check [--bundle DIR]\n"
    "hashes the bundles' files and tests their known answers. It exits with 0 if all is well.\n\n"
    "The rest is for skdeploy itself.\n\n"
    "skd relay ADDRESS...\n"
    "carries connections to a server over stdin and stdout.\n\n"
    "skd check-text FILE.table...\n"
    "prints where a bundle's tokenizer and template differ from the host's answers.\n\n"
    "skd connect --protocol=1 --model=BUNDLE|FILE.vmfb [--weights=FILE.irpa] [--steps=VERSION]\n"
    "            [--vocabulary=FILE.trie]\n"
    "            [--cache-dir=DIR] [--cache-key=TEXT] [--cache-mb=N]\n"
    "serves skdeploy's requests on stdin and stdout.\n\n"
    "With no command, it runs one function of a module, and takes these of iree-run-module's "
    "flags:\n"
    "  --module=FILE --function=NAME --parameters=SCOPE=FILE\n"
    "  --input=NUMBER|2x3xf32[=VALUES|=@FILE]|@FILE.npy --output=[-|@FILE|@FILE.npy]\n"
    "  --device=local-sync|local-task|vulkan --dump_devices=vulkan\n"
    "  --task_topology_cpu_ids=0,1 --task_topology_group_count=N\n"
    "  --task_topology_max_group_count=N --task_topology_performance_level=any|high|low\n"
    "  --task_worker_stack_size=BYTES --task_worker_spin_us=N --output_max_element_count=N\n"
    "It accepts and ignores --module_mode, --parameter_mode and --device_allocator.\n"
    "$SKD_CACHE_DIR names a folder in which to keep compiled shaders.\n";

int report(const char *message) {
  fprintf(stderr, "skd: %s\n", message);
  fflush(stderr);
  return 1;
}

int main(int count, char **arguments) {
  Bytes command = bytes_of(count > 1 ? arguments[1] : "");
  if (equals(command, "run")) return run_command(count - 2, arguments + 2);
  if (equals(command, "check")) return check_command(count - 2, arguments + 2);
  if (equals(command, "serve")) return serve_command(count - 2, arguments + 2);
  if (equals(command, "health")) return health_command(count - 2, arguments + 2);
  if (equals(command, "relay")) return relay_command(count - 2, arguments + 2);
  if (equals(command, "check-text")) return check_text(count - 1, arguments + 1);
  if (equals(command, "--version")) return printf("skd %s\n", skd_version()) < 0;
  for (int i = 1; i < count; i++) {
    if (strcmp(arguments[i], "--help") == 0) return fputs(usage, stdout) < 0;
    if (strcmp(arguments[i], "--dump_devices=vulkan") == 0) return dump_devices();
  }
  if (equals(command, "connect")) return serve_connection(count - 2, arguments + 2);
  return run_once(count - 1, arguments + 1);
}
