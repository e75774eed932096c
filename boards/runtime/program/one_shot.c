// Runs one function of a vmfb and ends, as iree-run-module would.
#include <errno.h>
#include <stdlib.h>

#include "program/flags.h"
#include "program/program.h"
#include "program/tensor_io.h"

// Keeps this program on the CPUs that the flags name, and returns how many threads to use there.
static unsigned claim_cpus(Trap *trap, const Flags *flags) {
  cpu_set_t cpus = allowed_cpus(), big = big_cpus(cpus, "/proc/cpuinfo");
  if (flags->core_kind == BIG_CORES) cpus = big;
  if (flags->core_kind == LITTLE_CORES && !CPU_EQUAL(&cpus, &big)) CPU_XOR(&cpus, &cpus, &big);
  unsigned given = (unsigned)CPU_COUNT(&flags->cpus);
  if (given) cpus = flags->cpus;
  if (sched_setaffinity(0, sizeof cpus, &cpus) != 0 && given)
    fail(trap, SKD_INVALID, "cannot run on the CPUs in --task_topology_cpu_ids: %s",
         strerror(errno));
  if (flags->one_thread) return 1;
  if (flags->threads) return flags->threads;
  unsigned threads = given ? given : count_cores(&cpus);
  return flags->most_threads && threads > flags->most_threads ? flags->most_threads : threads;
}

static void print_trace(Vm *vm, Bytes key, const Value *tensors, size_t count) {
  fprintf(stderr, "=== %.*s ===\n", TEXT(key));
  for (size_t i = 0; i < count; i++)
    print_tensor(vm, stderr, expect(vm, tensors[i].object, KIND_TENSOR), UINT64_MAX);
  fputc('\n', stderr);
  if (fflush(stderr) != 0) fail(vm->trap, SKD_INVALID, "nobody reads the trace any more");
}

static uint32_t scalar_element(Vm *vm, int type) {
  if (type == 'i') return ELEMENT(SIGNLESS, 32);
  if (type == 'I') return ELEMENT(SIGNLESS, 64);
  if (type == 'f') return ELEMENT(IEEE_FLOAT, 32);
  fail(vm->trap, SKD_INVALID, "the function passes a value of type '%c', which this runner lacks",
       type);
}

static Tensor *parse_tensor(Vm *vm, const char *text) {
  if (*text == '@') return read_npy(vm, text + 1);
  TensorType type;
  if (!parse_type(&text, &type)) return NULL;
  if (*text == '=') text++;
  return *text == '@' ? read_raw(vm, text + 1, type) : parse_elements(vm, text, type);
}

static Value parse_input(Vm *vm, const char *text, int type) {
  Value value;
  const char *rest = text;
  if (type == 'r') {
    Tensor *tensor = parse_tensor(vm, text);
    if (tensor) return (Value){.object = &tensor->object};
  } else if (parse_element(&rest, scalar_element(vm, type), &value.number) && !*rest) {
    return value;
  }
  fail(vm->trap, SKD_INVALID, "cannot read --input=%.100s as %s", text,
       type == 'r' ? "a tensor, such as 2x2xf32=1,2,3,4" : "a number");
}

static void print_result(Vm *vm, Value value, int type, uint64_t most_elements) {
  if (type == 'r') {
    puts("hal.buffer_view");
    print_tensor(vm, stdout, expect(vm, value.object, KIND_TENSOR), most_elements);
  } else if (type == 'f') {
    printf("f32=%g\n", float_from_bits(value.number));
  } else {
    printf("%s=%" PRId64 "\n", element_type(vm, scalar_element(vm, type))->name,
           type == 'i' ? (int32_t)value.number : (int64_t)value.number);
  }
}

// @ replaces the file, and + appends to it.
static bool names_file(const char *output) { return *output == '@' || *output == '+'; }

static void deliver_results(Vm *vm, const Flags *flags, Bytes types, const Value *results) {
  for (size_t i = 0; i < types.size; i++) {
    const char *output = flags->outputs.count ? flags->outputs.items[i] : "-";
    if (!flags->outputs.count) printf("result[%zu]: ", i);
    if (*output == '-') print_result(vm, results[i], types.data[i], flags->most_printed);
    if (names_file(output))
      write_tensor(vm, output + 1, *output == '+' ? "ab" : "wb",
                   expect(vm, results[i].object, KIND_TENSOR));
  }
  if (fflush(stdout) != 0)
    fail(vm->trap, SKD_INVALID, "cannot print the results: %s", strerror(errno));
}

// Before the run, so that a mistake does not cost its work.
static void check_call(Vm *vm, const Flags *flags, Signature signature) {
  if (flags->inputs.count != signature.parameters.size)
    fail(vm->trap, SKD_INVALID, "%s takes %zu inputs, not %zu", flags->function,
         signature.parameters.size, flags->inputs.count);
  if (flags->outputs.count && flags->outputs.count != signature.results.size)
    fail(vm->trap, SKD_INVALID, "%s gives %zu outputs, not %zu", flags->function,
         signature.results.size, flags->outputs.count);
  for (size_t i = 0; i < flags->outputs.count; i++) {
    const char *output = flags->outputs.items[i];
    bool is_file = names_file(output) && signature.results.data[i] == 'r';
    if (*output && strcmp(output, "-") != 0 && !is_file)
      fail(vm->trap, SKD_INVALID,
           "cannot use --output=%s; it takes nothing, -, or @FILE or +FILE for a tensor", output);
  }
}

static void call(Vm *vm, const Function *function, const Flags *flags) {
  Signature signature = function->signature;
  Value *inputs = scratch(vm, signature.parameters.size + signature.results.size, sizeof(Value));
  Value *results = inputs + signature.parameters.size;
  for (size_t i = 0; i < signature.parameters.size; i++)
    inputs[i] = parse_input(vm, flags->inputs.items[i], signature.parameters.data[i]);
  printf("EXEC @%s\n", flags->function);
  fflush(stdout);
  run_function(vm, function, inputs, results);
  deliver_results(vm, flags, signature.results, results);
}

// "SCOPE=FILE", or "FILE" for the unnamed scope.
static void open_named_parameters(Vm *vm, const char *argument) {
  const char *separator = strchr(argument, '=');
  Bytes scope = {(const uint8_t *)argument, separator ? (size_t)(separator - argument) : 0};
  open_parameters(vm, scope, separator ? separator + 1 : argument);
}

typedef struct {
  Vm *vm;
  int count;
  char **arguments;
} Run;

static void run(void *context) {
  const Run *given = context;
  Vm *vm = given->vm;
  Flags flags;
  parse_flags(vm->trap, &vm->arena, &flags, given->count, given->arguments);
  for (size_t i = 0; i < flags.parameters.count; i++)
    open_named_parameters(vm, flags.parameters.items[i]);
  load_module(vm, flags.module);
  const Function *function = find_export(&vm->module, flags.function);
  if (!function)
    fail(vm->trap, SKD_INVALID, "%s has no function named %s", flags.module, flags.function);
  check_call(vm, &flags, function->signature);
  start_vm(vm, (DeviceOptions){
                   .cache_folder = getenv("SKD_CACHE_DIR"),
                   .threads = claim_cpus(vm->trap, &flags),
                   .stack_size = flags.stack_size,
                   .spin_microseconds = flags.spin_microseconds,
               });
  // Inputs come last, so that a caller who sends one on stdin finds everything else ready.
  call(vm, function, &flags);
}

int run_once(int count, char **arguments) {
  static char trace_buffer[BUFSIZ];  // A trace leaves in one write.
  setvbuf(stderr, trace_buffer, _IOFBF, sizeof trace_buffer);
  static Trap trap;
  static Vm vm = {.trap = &trap, .trace = print_trace};
  report_faults(&vm.device);
  int status = attempt(&trap, run, &(Run){&vm, count, arguments}) ? report(trap.message) : 0;
  close_vm(&vm);
  return status;
}
