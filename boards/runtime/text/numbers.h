// Numbers within bounds, read a byte at a time so that no prefix is a dead end.
#pragma once

#include "base.h"

// whole + fraction / 10^18. Decimals compare exactly in this form, on any CPU and in any locale.
typedef struct {
  int64_t whole, fraction;
} Decimal;

typedef struct {
  Decimal least, most;
  bool is_integer, is_bounded;
} Range;

// What has been read of a number. All zeros is nothing.
typedef struct {
  Decimal magnitude;
  uint8_t part, digits;
  bool is_negative;
} Numeral;

Range all_numbers(bool is_integer);
// `text` is a valid JSON number, here and below.
void bound_range(Range *range, Bytes text, bool is_upper, bool is_exclusive);
bool is_empty_range(const Range *range);
bool range_holds(const Range *range, Bytes text);
// Returns SIZE_MAX for a huge number, and 0 for a negative one.
size_t whole_part(Bytes text);

// Returns false if no number of the range goes on with that byte.
bool add_to_numeral(Numeral *numeral, const Range *range, uint8_t byte);
bool can_end_numeral(const Numeral *numeral, const Range *range);
