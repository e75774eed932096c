#include "engine/drafts.h"

#include <math.h>

// Before any outcome, by a match's length. It weighs as much as a few of them.
static const float ASSUMED_CHANCE[LONGEST_MATCH + 1] = {
    0, 0.15f, 0.3f, 0.42f, 0.52f, 0.6f, 0.66f, 0.7f, 0.74f, 0.77f, 0.8f, 0.82f, 0.88f};
static const float ASSUMED_TRIES = 4, ASSUMED_ROW_COST = 0.12f;
// Chances and costs are only estimates, so a small gain is not worth the risk.
static const float LEAST_GAIN = 1.1f;
enum { REMEMBERED_TRIES = 48 };

// The longest, and of those the latest.
Match find_match(const int32_t *ids, size_t count) {
  Match best = {0};
  for (size_t next = count - 1; next > 0 && best.length < LONGEST_MATCH; next--) {
    size_t length = 0, most = smaller(next, LONGEST_MATCH);
    while (length < most && ids[next - 1 - length] == ids[count - 1 - length]) length++;
    if (length > best.length) best = (Match){next, length};
  }
  return best;
}

void record_outcome(Record *record, size_t match_length, bool was_right) {
  size_t length = smaller(match_length, LONGEST_MATCH);
  if (record->tries[length] == REMEMBERED_TRIES) {
    record->tries[length] /= 2;
    record->hits[length] /= 2;
  }
  record->tries[length]++;
  record->hits[length] += was_right;
}

static float chance(const Record *record, size_t match_length) {
  size_t length = smaller(match_length, LONGEST_MATCH);
  return (record->hits[length] + ASSUMED_TRIES * ASSUMED_CHANCE[length]) /
         (record->tries[length] + ASSUMED_TRIES);
}

static float assumed_cost(size_t rows) { return 1 + ASSUMED_ROW_COST * (float)rows; }

// A count that was never timed costs at least what a smaller one did.
static float relative_cost(const StepCosts *costs, size_t rows) {
  if (costs->relative[rows]) return costs->relative[rows];
  return rows > 2 ? fmaxf(assumed_cost(rows), relative_cost(costs, rows - 1)) : assumed_cost(rows);
}

size_t best_rows(const Record *record, const StepCosts *costs, size_t match_length, size_t most) {
  if (!match_length || !costs->decode_seconds) return 1;
  size_t best = 1;
  float best_gain = LEAST_GAIN, tokens = 1, all_right = 1;
  for (size_t rows = 2; rows <= most; rows++) {
    // Each draft that is right makes the match one longer.
    all_right *= chance(record, match_length + rows - 2);
    tokens += all_right;
    float gain = tokens / relative_cost(costs, rows);
    if (gain <= best_gain) continue;
    best = rows;
    best_gain = gain;
  }
  return best;
}

// One step that lost its core moves the mean by little.
static float running_mean(float mean, float sample) {
  return mean ? mean + (fminf(sample, 2 * mean) - mean) / 4 : sample;
}

void record_cost(StepCosts *costs, size_t rows, float seconds) {
  if (rows > 1 && !costs->decode_seconds) return;
  if (rows == 1) {
    // The first steps also map the weights, so a quicker one replaces them at once.
    bool was_cold = seconds < costs->decode_seconds / 2;
    costs->decode_seconds = running_mean(was_cold ? 0 : costs->decode_seconds, seconds);
  } else {
    costs->relative[rows] =
        running_mean(relative_cost(costs, rows), fmaxf(seconds / costs->decode_seconds, 1));
  }
}

void relax_costs(StepCosts *costs) {
  for (size_t rows = 2; rows <= MOST_ROWS; rows++)
    if (costs->relative[rows] > assumed_cost(rows))
      costs->relative[rows] -= (costs->relative[rows] - assumed_cost(rows)) / 16;
}
