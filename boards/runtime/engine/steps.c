// Calls a module's step entries.
#include "engine/model.h"

#define I32 ELEMENT(SIGNLESS, 32)
#define F32 ELEMENT(IEEE_FLOAT, 32)

enum { RESULT_IDS, RESULT_LOGITS, RESULT_STATE };

static uint64_t rows_of(const StatePart *part, size_t positions) {
  if (part->fixed_rows) return part->fixed_rows;
  return align_up(positions, part->positions_per_row) / part->positions_per_row;
}

// Saturates, so that a size past 32 bits fails to be allocated and does not wrap round.
size_t part_bytes(const StatePart *part, size_t positions) {
  uint64_t size = 4 * rows_of(part, positions) * part->row_words;
  return size < PTRDIFF_MAX ? (size_t)size : PTRDIFF_MAX;
}

static Value vector_of(Vm *vm, const int32_t *words, size_t count) {
  Tensor *tensor = empty_tensor(vm, (TensorType){I32, 1, {count}});
  memcpy(tensor_span(vm, tensor).data, words, count * sizeof *words);
  return (Value){.object = &tensor->object};
}

static Span result_span(Vm *vm, Value result, uint64_t least_size) {
  Span span = tensor_span(vm, expect(vm, result.object, KIND_TENSOR));
  if (span.size < least_size) damaged(vm->trap, "a step's result is too small");
  span.size = (size_t)least_size;
  return span;
}

// Kernels write the state in place. Without them, a sliding window comes back as a new tensor.
static void keep_state(skd_model *model, StepContext context, const Value *results) {
  Vm *vm = &model->vm;
  for (size_t i = 0; i < model->part_count; i++) {
    Span made = result_span(vm, results[i], part_bytes(&model->parts[i], context.capacity));
    Span kept = writable_span(vm, &context.state[i]->object, 0, made.size);
    if (made.data != kept.data) copy_span(vm, made, kept);
  }
}

static Choices step(skd_model *model, const Function *entry, StepContext context,
                    const Value *leading, size_t leading_count, size_t rows) {
  Vm *vm = &model->vm;
  size_t argument_count = entry->signature.parameters.size;
  Value *arguments = scratch(vm, argument_count + entry->signature.results.size, sizeof(Value));
  Value *results = arguments + argument_count, *next = arguments + leading_count;
  memcpy(arguments, leading, leading_count * sizeof *leading);
  for (size_t i = 0; i < model->part_count; i++) {
    const StatePart *part = &model->parts[i];
    TensorType type = {F32, 2, {rows_of(part, context.capacity), part->row_words}};
    next++->object = &new_tensor(vm, &context.state[i]->object, type)->object;
  }
  for (size_t i = 0; i < model->hearing.cross_count; i++) next++->object = context.heard->items[i];
  run_function(vm, entry, arguments, results);
  keep_state(model, context, results + RESULT_STATE);
  Choices choices = {.logits = (Tensor *)results[RESULT_LOGITS].object};
  result_span(vm, results[RESULT_LOGITS], (uint64_t)rows * model->vocab_size * sizeof(float));
  Span ids = result_span(vm, results[RESULT_IDS], rows * sizeof(int32_t));
  memcpy(choices.tokens, ids.data, ids.size);
  return choices;
}

size_t prefill_limit(skd_model *model, size_t prompt_end) {
  if (!model->prefill) return 1;
  Value limit;
  run_function(&model->vm, model->prefill_limit, &(Value){prompt_end}, &limit);
  return limit.number ? (size_t)limit.number : 1;
}

Choices prefill(skd_model *model, StepContext context, const int32_t *ids, size_t count,
                size_t rows) {
  if (!model->prefill) return decode_token(model, context, *ids);
  Value leading[] = {vector_of(&model->vm, ids, count), {context.past}, {rows}, {context.is_exact}};
  return step(model, model->prefill, context, leading, COUNT(leading), rows);
}

Choices decode_token(skd_model *model, StepContext context, int32_t id) {
  Value leading[] = {{(uint32_t)id}, {context.past}, {context.is_exact}};
  return step(model, model->decode, context, leading, COUNT(leading), 1);
}

List *encode(skd_model *model, const int32_t *samples, size_t count, size_t kept_frames,
             const List *heard) {
  Vm *vm = &model->vm;
  Numbers widths = model->hearing.heard_widths;
  size_t result_count = model->encode->signature.results.size;
  Value *arguments = scratch(vm, 2 + widths.count + result_count, sizeof(Value));
  Value *results = arguments + 2 + widths.count;
  arguments[0] = vector_of(vm, samples, count);
  arguments[1].number = kept_frames;
  for (size_t i = 0; i < widths.count; i++)
    arguments[2 + i].object =
        kept_frames ? heard->items[i]
                    : &empty_tensor(vm, (TensorType){F32, 2, {1, widths.items[i]}})->object;
  run_function(vm, model->encode, arguments, results);
  List *made = new_list(vm, result_count);
  for (size_t i = 0; i < result_count; i++)
    made->items[i] = retain(expect(vm, results[i].object, KIND_TENSOR));
  return made;
}
