// Speculation: guessing the next tokens from the text so far, and deciding how many to check.
//
// A step that checks several tokens reads the weights once. It pays if the guesses are often right
// and the board is short of memory bandwidth, not of arithmetic. Both are measured as it goes.
#pragma once

#include "base.h"

enum {
  MOST_ROWS = 8,       // the last token and its drafts; recurrent state can take back no more
  LONGEST_MATCH = 12,  // Longer ones are trusted no more than this.
};

// An earlier place where the text's last `length` ids occur too.
typedef struct {
  size_t next;  // the position that follows it
  size_t length;
} Match;

// How often a match of each length went on as it had before, in one request.
typedef struct {
  uint16_t tries[LONGEST_MATCH + 1], hits[LONGEST_MATCH + 1];
} Record;

typedef struct {
  float decode_seconds;           // 0 until a step has been timed
  float relative[MOST_ROWS + 1];  // to that, by rows; 0 until timed
} StepCosts;

Match find_match(const int32_t *ids, size_t count);
void record_outcome(Record *record, size_t match_length, bool was_right);

// Returns the count of rows, up to `most`, that should give the most tokens a second.
size_t best_rows(const Record *record, const StepCosts *costs, size_t match_length, size_t most);
void record_cost(StepCosts *costs, size_t rows, float seconds);
// Moves the costs a little back to what is assumed, so that one bad spell is not held for ever.
void relax_costs(StepCosts *costs);
