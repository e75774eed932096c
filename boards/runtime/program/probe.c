#include "program/probe.h"

#include <math.h>

#include "engine/api.h"
#include "engine/model.h"

// As in deploy/device/selftest.py and deploy/bundles/known.py.
static const double TOLERANCE = 0.002, LEAST_RMS = 1e-3;

enum { ACTUAL, EXPECTED, SIZES, RESULT_COUNT };

static double float_at(Span values, size_t index) {
  float value;
  memcpy(&value, values.data + index * sizeof value, sizeof value);
  return value;
}

static double relative_error(Span actual, Span expected, size_t start, size_t count) {
  double squared_error = 0, squared_length = 0;
  for (size_t i = start; i < start + count; i++) {
    double wanted = float_at(expected, i), error = float_at(actual, i) - wanted;
    squared_error += error * error;
    squared_length += wanted * wanted;
  }
  return sqrt(squared_error) / fmax(sqrt(squared_length), LEAST_RMS * sqrt((double)count));
}

static void probe(void *context) {
  Vm *vm = context;
  const Function *entry = find_export(&vm->module, "probe");
  if (!entry) return;
  if (entry->signature.parameters.size || !equals(entry->signature.results, "rrr"))
    damaged(vm->trap, "its probe has the wrong signature");
  Value results[RESULT_COUNT];
  run_function(vm, entry, &(Value){0}, results);
  Span spans[RESULT_COUNT];
  for (size_t i = 0; i < RESULT_COUNT; i++)
    spans[i] = tensor_span(vm, expect(vm, results[i].object, KIND_TENSOR));
  size_t start = 0, total = smaller(spans[ACTUAL].size, spans[EXPECTED].size) / sizeof(float);
  for (size_t kernel = 0; kernel < spans[SIZES].size / sizeof(uint32_t); kernel++) {
    uint32_t count;
    memcpy(&count, spans[SIZES].data + kernel * sizeof count, sizeof count);
    if (!count || count > total - start) damaged(vm->trap, "its probe's sizes are wrong");
    double error = relative_error(spans[ACTUAL], spans[EXPECTED], start, count);
    if (!(error <= TOLERANCE))
      fail(vm->trap, SKD_DEVICE_FAILED, "a kernel is off by %.1f%%, where %.1f%% is allowed",
           100 * error, 100 * TOLERANCE);
    start += count;
  }
}

skd_status probe_kernels(skd_model *model, skd_error *error) {
  take_turn(&model->lock);
  skd_status status = attempt(&model->trap, probe, &model->vm);
  release_fresh(&model->vm, NULL);
  if (status != SKD_OK) describe_failure(error, status, model->trap.message);
  end_turn(&model->lock);
  return status;
}
