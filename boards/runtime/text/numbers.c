#include "text/numbers.h"

#define ONE INT64_C(1000000000000000000)
enum { MOST_DIGITS = 18, MOST_EXPONENT_DIGITS = 2 };
enum { WHOLE, FRACTION, EXPONENT, SIGNED_EXPONENT };

static bool is_less(Decimal a, Decimal b) {
  return a.whole < b.whole || (a.whole == b.whole && a.fraction < b.fraction);
}

static Decimal negated(Decimal x) {
  return x.fraction ? (Decimal){-x.whole - 1, ONE - x.fraction} : (Decimal){-x.whole, 0};
}

static Decimal plus(Decimal x, int64_t fraction) {
  return (Decimal){x.whole + (x.fraction + fraction) / ONE, (x.fraction + fraction) % ONE};
}

static int64_t power_of_ten(int64_t exponent) {
  int64_t power = 1;
  while (exponent-- > 0) power *= 10;
  return power;
}

static bool is_digit(uint8_t byte) { return byte >= '0' && byte <= '9'; }

// Returns the power of ten of the first digit. `digits` loses its exponent.
static int64_t take_exponent(Bytes *digits) {
  size_t end = 0, whole = 0;
  while (end < digits->size && (digits->data[end] | 0x20) != 'e') end++;
  while (whole < end && is_digit(digits->data[whole])) whole++;
  int64_t exponent = 0, sign = 1;
  for (size_t i = end + 1; i < digits->size; i++) {
    if (digits->data[i] == '-') sign = -1;
    if (is_digit(digits->data[i]) && exponent < INT32_MAX)
      exponent = exponent * 10 + digits->data[i] - '0';
  }
  digits->size = end;
  return sign * exponent + (int64_t)whole - 1;
}

// Rounds up. A number that is too large to write becomes one that is past every such number.
static Decimal read_decimal(Bytes text, bool negate) {
  bool has_sign = text.data[0] == '-', is_negative = has_sign != negate, has_more = false;
  Bytes digits = {text.data + has_sign, text.size - has_sign};
  Decimal size = {0};
  int64_t power = take_exponent(&digits);
  for (size_t i = 0; i < digits.size; i++) {
    if (!is_digit(digits.data[i])) continue;
    int digit = digits.data[i] - '0';
    if (power >= MOST_DIGITS)
      size.whole = digit ? 2 * ONE : size.whole;
    else if (power >= 0)
      size.whole += digit * power_of_ten(power);
    else if (power >= -MOST_DIGITS)
      size.fraction += digit * power_of_ten(MOST_DIGITS + power);
    else
      has_more |= digit > 0;
    power--;
  }
  return is_negative ? negated(size) : plus(size, has_more);
}

Range all_numbers(bool is_integer) {
  Decimal most = {ONE - 1, is_integer ? 0 : ONE - 1};
  return (Range){negated(most), most, .is_integer = is_integer};
}

// Past the bound by enough that the two are not the same double.
static Decimal just_above(Decimal bound) {
  int64_t size = bound.whole < 0 ? -bound.whole : bound.whole + (bound.fraction > 0);
  return plus(bound, size < ONE / 1000 ? 1 + 1000 * size : ONE);
}

// An upper bound is a lower bound of the negated range.
void bound_range(Range *range, Bytes text, bool is_upper, bool is_exclusive) {
  Decimal bound = read_decimal(text, is_upper);
  if (range->is_integer)
    bound = (Decimal){bound.whole + (bound.fraction || is_exclusive), 0};
  else if (is_exclusive)
    bound = just_above(bound);
  if (is_upper && is_less(negated(bound), range->most)) range->most = negated(bound);
  if (!is_upper && is_less(range->least, bound)) range->least = bound;
  range->is_bounded = true;
}

bool is_empty_range(const Range *range) { return is_less(range->most, range->least); }

static bool meets(const Range *range, Decimal low, Decimal high) {
  return !is_less(high, range->least) && !is_less(range->most, low);
}

bool range_holds(const Range *range, Bytes text) {
  Decimal value = read_decimal(text, false);
  return !(range->is_integer && value.fraction) &&
         (!range->is_bounded || meets(range, value, value));
}

size_t whole_part(Bytes text) {
  int64_t whole = read_decimal(text, false).whole;
  return whole < 0 ? 0 : whole >= UINT32_MAX ? SIZE_MAX : (size_t)whole;
}

static bool reaches(const Numeral *numeral, const Range *range, Decimal low, Decimal high) {
  return numeral->is_negative ? meets(range, negated(high), negated(low)) : meets(range, low, high);
}

static bool add_whole_digit(Numeral *numeral, const Range *range, int digit) {
  int64_t *whole = &numeral->magnitude.whole;
  if (numeral->digits && !*whole) return false;
  *whole = *whole * 10 + digit;
  numeral->digits++;
  int more = *whole ? MOST_DIGITS - numeral->digits : 0;
  for (int64_t scale = 1; more >= 0; more--, scale *= 10) {
    Decimal high = {(*whole + 1) * scale - 1, range->is_integer ? 0 : ONE - 1};
    if (reaches(numeral, range, (Decimal){*whole * scale, 0}, high)) return true;
  }
  return false;
}

static bool add_digit(Numeral *numeral, const Range *range, int digit) {
  if (numeral->part >= EXPONENT) return numeral->digits++ < MOST_EXPONENT_DIGITS;
  if (numeral->digits == MOST_DIGITS) return false;
  if (numeral->part == WHOLE) return add_whole_digit(numeral, range, digit);
  int64_t unit = power_of_ten(MOST_DIGITS - ++numeral->digits);
  numeral->magnitude.fraction += digit * unit;
  return reaches(numeral, range, numeral->magnitude, plus(numeral->magnitude, unit - 1));
}

static bool begin_part(Numeral *numeral, uint8_t part) {
  numeral->part = part;
  numeral->digits = 0;
  return true;
}

// A bounded number has no exponent. One would make any first digit possible, and then force itself.
bool add_to_numeral(Numeral *numeral, const Range *range, uint8_t byte) {
  if (is_digit(byte)) return add_digit(numeral, range, byte - '0');
  if (!numeral->digits) {
    if (numeral->part == EXPONENT)
      return (byte == '-' || byte == '+') && begin_part(numeral, SIGNED_EXPONENT);
    bool is_first = numeral->part == WHOLE && !numeral->is_negative;
    return is_first && byte == '-' && (numeral->is_negative = range->least.whole < 0);
  }
  if (range->is_integer) return false;
  if (byte == '.' && numeral->part == WHOLE)
    return reaches(numeral, range, numeral->magnitude, plus(numeral->magnitude, ONE - 1)) &&
           begin_part(numeral, FRACTION);
  return (byte == 'e' || byte == 'E') && !range->is_bounded && numeral->part < EXPONENT &&
         begin_part(numeral, EXPONENT);
}

bool can_end_numeral(const Numeral *numeral, const Range *range) {
  return numeral->digits && reaches(numeral, range, numeral->magnitude, numeral->magnitude);
}
