// Case and printable characters, which follow the tables of the Python that built.
#include "text/characters.h"
#include "text/template/machine.h"

enum { CASE_RECORD = 12, CAPITAL_SIGMA = 0x3a3 };

Bytes next_character(Bytes *text, uint32_t *point) {
  const uint8_t *start = text->data;
  *point = take_character(text);
  return (Bytes){start, (size_t)(text->data - start)};
}

// Returns how many of the sorted records start with a code point up to this one.
static size_t count_up_to(Machine *machine, Bytes records, size_t width, uint32_t point) {
  size_t low = 0, high = records.size / width;
  while (low < high) {
    size_t middle = low + (high - low) / 2;
    if (read_uint(machine->trap, records, middle * width, 4) <= point)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

bool is_printable(Machine *machine, uint32_t point) {
  return count_up_to(machine, template_section(machine->template, SECTION_PRINTABLE), 4, point) % 2;
}

static Bytes in_case(Machine *machine, TemplateSection map, uint32_t point, Bytes unchanged) {
  Bytes records = template_section(machine->template, map);
  size_t count = count_up_to(machine, records, CASE_RECORD, point);
  if (!count || read_uint(machine->trap, records, (count - 1) * CASE_RECORD, 4) != point)
    return map == SECTION_TITLE ? in_case(machine, SECTION_UPPER, point, unchanged) : unchanged;
  Bytes padded = {records.data + (count - 1) * CASE_RECORD + 4, CASE_RECORD - 4};
  return take_until(&padded, '\0');
}

static Value change_case(Machine *machine, const Value *given, int first_map) {
  Bytes text = expect_kind(machine, *given, STRINGS, "given another case").text;
  size_t start = machine->output.count;
  for (TemplateSection map = (TemplateSection)first_map; text.size;) {
    uint32_t point;
    Bytes character = next_character(&text, &point);
    // Its lower case depends on the letters around it.
    if (point == CAPITAL_SIGMA && map == SECTION_LOWER)
      raise_unsupported(machine, "the lower case of a capital sigma");
    emit_bytes(machine, in_case(machine, map, point, character));
    if (map == SECTION_TITLE) map = SECTION_LOWER;
  }
  return (Value){given->kind, .text = take_emitted(machine, start).text};
}

static Value ignore_case(Machine *machine, const Value *given, UNUSED int variant) {
  return is_among(*given, STRINGS) ? change_case(machine, given, SECTION_LOWER) : *given;
}

const Builtin unicode_builtins[] = {
    {"upper", change_case, 1, SECTION_UPPER},
    {"lower", change_case, 1, SECTION_LOWER},
    {"capitalize", change_case, 1, SECTION_TITLE},
    {"ignore case", ignore_case, 1, 0},
    {0},
};
