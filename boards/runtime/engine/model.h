// A model: its module, what that says about itself, and its step entries. boards/steps.py defines
// the entries.
#pragma once

#include "engine/drafts.h"
#include "os/turns.h"
#include "text/vocabulary.h"
#include "vm/tensor.h"
#include "vm/vm.h"

enum { STEP_VERSION = 1 };

// A part with `fixed_rows` cannot rewind. Any other has a row for every `positions_per_row`.
typedef struct {
  uint32_t row_words, positions_per_row, fixed_rows;
} StatePart;

typedef struct {
  uint32_t *items;
  size_t count;
} Numbers;

typedef struct {
  uint32_t max_samples;                                 // 0 for a language model
  uint32_t frame_samples, frames_before, frames_ahead;  // 0 for an encoder that does not stream
  Numbers heard_widths;                                 // of what a streaming encoder takes back
  size_t cross_count;  // how many of the encoder's results `decode` reads
} Hearing;

struct skd_model {
  Turns lock;  // guards all of this, and every session's cache
  Trap trap;
  Vm vm;

  uint32_t vocab_size, max_positions;
  Numbers stop_ids;
  StatePart *parts;
  size_t part_count;
  bool can_rewind, checks_drafts, has_shortlist;
  Hearing hearing;
  Vocabulary vocabulary;  // It has no file unless the bundle does.
  struct Tables *tables;  // NULL for a bare module
  const Function *decode, *prefill, *prefill_limit, *encode;

  const char *prefix_folder;  // or NULL
  uint64_t identity;          // of its weights and code
  size_t cache_budget;
  StepCosts costs;
  skd_session *sessions;
  uint64_t clock;  // counts requests
};

// model.c
void open_model(skd_model *model, const char *path, const skd_model_options *options);
bool is_stop(const skd_model *model, int32_t token);

// steps.c. What these return lasts until the VM's fresh objects are next released.
typedef struct {
  int32_t tokens[MOST_ROWS];
  Tensor *logits;  // a row for each, if the step was exact
} Choices;

typedef struct {
  Buffer *const *state;
  size_t capacity, past;  // in positions
  const List *heard;      // or NULL
  bool is_exact;
} StepContext;

size_t part_bytes(const StatePart *part, size_t positions);
size_t prefill_limit(skd_model *model, size_t prompt_end);
// Chooses what follows each of the last `rows` ids.
Choices prefill(skd_model *model, StepContext context, const int32_t *ids, size_t count,
                size_t rows);
Choices decode_token(skd_model *model, StepContext context, int32_t id);
List *encode(skd_model *model, const int32_t *samples, size_t count, size_t kept_frames,
             const List *heard);
