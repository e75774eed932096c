// Drawing a token from logits, in a few vector passes and without sorting the vocabulary.
#pragma once

#include "base.h"

enum { SCORES_PER_BLOCK = 64 };

typedef struct {
  float temperature, top_p, min_p;  // 0 is greedy, or no filter
  size_t top_k;
} Filters;

// An array that is padded to whole blocks with minus infinity, which also bans a token.
typedef struct {
  float *items;
  size_t count;
} Scores;

// Returns room for `count` scores, in `storage`.
Scores reserve_scores(Trap *trap, Array *storage, size_t count);

// Returns the first of the largest, or SIZE_MAX if all are banned.
size_t best_score(Scores scores);
// The same seed gives the same index. `weights` is scratch memory of the same size.
size_t draw(Scores scores, Scores weights, const Filters *filters, uint64_t seed);
uint64_t mix_seed(uint64_t seed, uint64_t counter);

// Returns the logarithm of the sum of their exponentials.
float log_total(Scores scores, Scores weights);
// Writes the `count` largest, in falling order, with their scores as `logprob`.
void list_best(Scores scores, skd_alternative *best, size_t count);
