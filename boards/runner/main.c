// skdeploy-runner: runs one function of a CPU vmfb as iree-run-module would, on boards that IREE
// has no build for.
#include <errno.h>
#include <stdlib.h>

#include "flags.h"
#include "parameters.h"
#include "tensor.h"
#include "vm.h"

static void start_threads(const Flags *flags) {
  unsigned threads = claim_cores(&flags->cpus, flags->core_kind);
  if (threads > MOST_THREADS) threads = MOST_THREADS;
  if (flags->most_threads && threads > flags->most_threads) threads = flags->most_threads;
  if (flags->threads) threads = flags->threads;
  start_pool(flags->one_thread ? 1 : threads, flags->stack_size, flags->spin_microseconds);
}

static uint32_t scalar_element(int type) {
  if (type == 'i') return ELEMENT(SIGNLESS, 32);
  if (type == 'I') return ELEMENT(SIGNLESS, 64);
  if (type == 'f') return ELEMENT(IEEE_FLOAT, 32);
  fail("the function passes a value of type '%c', which this runner lacks", type);
}

static Tensor *parse_tensor(const char *text) {
  if (*text == '@') return read_npy(text + 1);
  TensorType type;
  if (!parse_type(&text, &type)) return NULL;
  if (*text == '=') text++;
  return *text == '@' ? read_raw(text + 1, type) : parse_elements(text, type);
}

static Value parse_input(const char *text, int type) {
  Value value;
  const char *rest = text;
  if (type == 'r') {
    Tensor *tensor = parse_tensor(text);
    if (tensor) return (Value){.object = &tensor->object};
  } else if (parse_element(&rest, scalar_element(type), &value.number) && !*rest) {
    return value;
  }
  fail("cannot read --input=%.100s as %s", text,
       type == 'r' ? "a tensor, such as 2x2xf32=1,2,3,4" : "a number");
}

static void print_result(Value value, int type, uint64_t most_elements) {
  if (type == 'r') {
    puts("hal.buffer_view");
    print_tensor(stdout, expect(value.object, KIND_TENSOR), most_elements);
  } else if (type == 'f') {
    printf("f32=%g\n", float_from_bits(value.number));
  } else {
    printf("%s=%" PRId64 "\n", element_type(scalar_element(type))->name,
           type == 'i' ? (int32_t)value.number : (int64_t)value.number);
  }
}

static void deliver_results(const Flags *flags, Bytes types, const Value *results) {
  for (size_t i = 0; i < types.size; i++) {
    const char *output = flags->outputs.count ? flags->outputs.items[i] : "-";
    if (!flags->outputs.count) printf("result[%zu]: ", i);
    if (*output == '-') print_result(results[i], types.data[i], flags->most_printed);
    if (*output == '@') write_tensor(output + 1, expect(results[i].object, KIND_TENSOR));
    if (types.data[i] == 'r') release(results[i].object);
  }
  if (fflush(stdout) != 0) fail("cannot print the results: %s", strerror(errno));
}

// Before the run, so that a mistake does not cost its work.
static void check_call(const Flags *flags, Signature signature) {
  if (flags->inputs.count != signature.parameters.size)
    fail("%s takes %zu inputs, not %zu", flags->function, signature.parameters.size,
         flags->inputs.count);
  if (flags->outputs.count && flags->outputs.count != signature.results.size)
    fail("%s gives %zu outputs, not %zu", flags->function, signature.results.size,
         flags->outputs.count);
  for (size_t i = 0; i < flags->outputs.count; i++) {
    const char *output = flags->outputs.items[i];
    bool is_file = *output == '@' && signature.results.data[i] == 'r';
    if (*output && strcmp(output, "-") != 0 && !is_file)
      fail("cannot use --output=%s; it takes nothing, -, or @FILE for a tensor", output);
  }
}

static void initialize(Module *module) {
  const Function *initializer = find_export(module, "__init");
  if (!initializer) return;
  if (initializer->signature.parameters.size || initializer->signature.results.size)
    damaged("its initializer has a signature");
  run_function(module, initializer, NULL, NULL);
}

static void call(Module *module, const Function *function, const Flags *flags) {
  Signature signature = function->signature;
  Value *inputs = allocate(signature.parameters.size + signature.results.size, sizeof(Value));
  Value *results = inputs + signature.parameters.size;
  for (size_t i = 0; i < signature.parameters.size; i++)
    inputs[i] = parse_input(flags->inputs.items[i], signature.parameters.data[i]);
  printf("EXEC @%s\n", flags->function);
  fflush(stdout);
  run_function(module, function, inputs, results);
  deliver_results(flags, signature.results, results);
  free(inputs);
}

int main(int count, char **arguments) {
  static Flags flags;
  static Module module;
  static char trace_buffer[BUFSIZ];  // A trace leaves in one write.
  setvbuf(stderr, trace_buffer, _IOFBF, sizeof trace_buffer);
  parse_flags(&flags, count, arguments);
  report_faults();
  for (size_t i = 0; i < flags.parameters.count; i++) open_parameters(flags.parameters.items[i]);
  load_module(&module, flags.module);
  const Function *function = find_export(&module, flags.function);
  if (!function) fail("%s has no function named %s", flags.module, flags.function);
  check_call(&flags, function->signature);
  start_threads(&flags);
  // Inputs come last: with one on stdin, the process stands by with everything else ready.
  initialize(&module);
  call(&module, function, &flags);
  return 0;
}
