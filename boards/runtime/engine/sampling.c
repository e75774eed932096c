#include "engine/sampling.h"

#include <float.h>
#include <math.h>

enum { LANES = 4 };
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

static size_t padded(Scores scores) { return (size_t)align_up(scores.count, SCORES_PER_BLOCK); }

Scores reserve_scores(Trap *trap, Array *storage, size_t count) {
  Scores scores = {.count = count};
  scores.items = reserve(trap, storage, padded(scores) + 1, sizeof(float));
  for (size_t i = count; i < padded(scores); i++) scores.items[i] = -INFINITY;
  return scores;
}

// Macros, since how a vector is passed depends on the CPU's features.
#define AT(scores, index) (*(Floats *)((scores).items + (index)))
#define WHERE(mask, value) ((Floats)((mask) & (Ints)(value)))
#define ANY(mask) ((mask)[0] | (mask)[1] | (mask)[2] | (mask)[3])

static bool block_exceeds(Scores scores, size_t start, float level) {
  Ints exceeds = {0};
  for (size_t i = start; i < start + SCORES_PER_BLOCK; i += LANES) exceeds |= AT(scores, i) > level;
  return ANY(exceeds);
}

size_t best_score(Scores scores) {
  size_t best = SIZE_MAX;
  float level = -INFINITY;
  for (size_t start = 0; start < scores.count; start += SCORES_PER_BLOCK) {
    if (!block_exceeds(scores, start, level)) continue;
    for (size_t i = start; i < start + SCORES_PER_BLOCK; i++)
      if (scores.items[i] > level) level = scores.items[best = i];
  }
  return best;
}

// `heap` holds the largest so far, with the smallest of them on top.
static float kth_largest(Scores scores, size_t k, float *heap) {
  for (size_t i = 0; i < k; i++) heap[i] = -INFINITY;
  for (size_t start = 0; start < scores.count; start += SCORES_PER_BLOCK) {
    if (!block_exceeds(scores, start, heap[0])) continue;
    for (size_t i = start; i < start + SCORES_PER_BLOCK; i++) {
      float score = scores.items[i];
      if (!(score > heap[0])) continue;
      size_t at = 0;
      for (size_t child; (child = 2 * at + 1) < k; at = child) {
        child += child + 1 < k && heap[child + 1] < heap[child];
        if (heap[child] >= score) break;
        heap[at] = heap[child];
      }
      heap[at] = score;
    }
  }
  return heap[0];
}

// Sets each weight to exp((score - peak) / temperature), within 3e-6, or 0 below `least`.
static void weigh(Scores scores, Scores weights, float peak, float temperature, float least) {
  const float rounder = 0x1.8p23f, scale = 1.44269504f / temperature;
  least = fmaxf(least, fmaxf(peak - 120 / scale, -FLT_MAX));
  const float just_below = nextafterf(least, -INFINITY);
  for (size_t start = 0; start < scores.count; start += SCORES_PER_BLOCK) {
    if (!block_exceeds(scores, start, just_below)) {
      memset(weights.items + start, 0, SCORES_PER_BLOCK * sizeof(float));
      continue;
    }
    for (size_t i = start; i < start + SCORES_PER_BLOCK; i += LANES) {
      Ints is_kept = AT(scores, i) >= least;
      Floats power = WHERE(is_kept, AT(scores, i) - peak) * scale, rounded = power + rounder;
      Floats x = power - (rounded - rounder);
      Floats series =
          1 + x * (0.69314718f +
                   x * (0.24022651f + x * (0.05550411f + x * (0.00961813f + x * 0.00133336f))));
      typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
      AT(weights, i) = WHERE(is_kept, (Bits)series + ((Bits)rounded << 23));
    }
  }
}

static float block_mass(Scores weights, size_t start, float least) {
  Floats sums[2] = {{0}};
  for (size_t i = start; i < start + SCORES_PER_BLOCK; i += 2 * LANES)
    for (size_t half = 0; half < 2; half++)
      sums[half] += WHERE(AT(weights, i + half * LANES) >= least, AT(weights, i + half * LANES));
  Floats sum = sums[0] + sums[1];
  return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

static double mass(Scores weights, float least) {
  double total = 0;
  for (size_t start = 0; start < weights.count; start += SCORES_PER_BLOCK)
    total += block_mass(weights, start, least);
  return total;
}

// Returns the index at which the weights of at least `least` add up to more than `target`.
static size_t reach(Scores weights, float least, double target) {
  size_t start = 0, found = SIZE_MAX;
  double sum = 0;
  for (; start < weights.count; start += SCORES_PER_BLOCK) {
    double after = sum + block_mass(weights, start, least);
    if (after > target) break;
    sum = after;
  }
  for (size_t i = start; i < smaller(start + SCORES_PER_BLOCK, weights.count) && sum <= target; i++)
    if (weights.items[i] >= least) sum += weights.items[found = i];
  return found;
}

// SplitMix64.
uint64_t mix_seed(uint64_t seed, uint64_t counter) {
  uint64_t x = seed + (counter + 1) * UINT64_C(0x9e3779b97f4a7c15);
  x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
  x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
  return x ^ x >> 31;
}

// The filters apply in transformers' order: temperature, top-k, top-p, min-p. A token is in the
// nucleus if the likelier ones have less than top-p. One that is not rules out all that are no
// likelier, and the draw is made again.
size_t draw(Scores scores, Scores weights, const Filters *filters, uint64_t seed) {
  size_t best = best_score(scores), k = filters->top_k;
  if (best == SIZE_MAX || filters->temperature < 1e-6f || isinf(scores.items[best])) return best;
  float lowest = k && k < scores.count ? kth_largest(scores, k, weights.items) : -INFINITY;
  weigh(scores, weights, scores.items[best], filters->temperature, lowest);
  float least = fmaxf(filters->min_p, FLT_MIN);
  bool has_nucleus = filters->top_p > 0 && filters->top_p < 1;
  double left = mass(weights, least),
         nucleus = filters->top_p * (has_nucleus && filters->min_p ? mass(weights, 0) : left);
  for (uint64_t attempt = 0;; attempt++) {
    size_t drawn = reach(weights, least, left * (double)(mix_seed(seed, attempt) >> 11) * 0x1p-53);
    if (drawn == SIZE_MAX) return best;
    if (!has_nucleus || drawn == best) return drawn;
    least = nextafterf(weights.items[drawn], INFINITY);
    if ((left = mass(weights, least)) < nucleus) return drawn;
  }
}

float log_total(Scores scores, Scores weights) {
  float peak = scores.items[best_score(scores) % scores.count];
  weigh(scores, weights, peak, 1, -INFINITY);
  return peak + (float)log(mass(weights, 0));
}

void list_best(Scores scores, skd_alternative *best, size_t count) {
  for (size_t i = 0; i < count; i++) best[i] = (skd_alternative){0, -INFINITY};
  for (size_t start = 0; count && start < scores.count; start += SCORES_PER_BLOCK) {
    if (!block_exceeds(scores, start, best[count - 1].logprob)) continue;
    for (size_t i = start; i < start + SCORES_PER_BLOCK; i++) {
      size_t at = count;
      for (; at && scores.items[i] > best[at - 1].logprob; at--)
        if (at < count) best[at] = best[at - 1];
      if (at < count) best[at] = (skd_alternative){(int32_t)i, scores.items[i]};
    }
  }
}
