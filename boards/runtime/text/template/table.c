#include "text/template/table.h"

enum { DIRECTORY = 8, HEADER_SIZE = DIRECTORY + 8 * SECTION_COUNT };

Bytes template_section(const Template *template, TemplateSection section) {
  Bytes table = template->table;
  uint32_t place[2];
  if (table.size < HEADER_SIZE) return (Bytes){0};
  memcpy(place, table.data + DIRECTORY + sizeof place * section, sizeof place);
  if (place[0] > table.size || place[1] > table.size - place[0]) return (Bytes){0};
  return (Bytes){table.data + place[0], place[1]};
}

void open_template(Trap *trap, Template *template, Bytes table) {
  if (!equals(slice(trap, table, 0, 4), "SKTP")) damaged(trap, "it is not a template table");
  if (read_uint(trap, table, 4, 4) != TEMPLATE_VERSION)
    fail(trap, SKD_UNSUPPORTED,
         "the chat template was compiled for another version of skd; build and push it again");
  Template opened = {.table = table};
  for (TemplateSection section = 0; section < SECTION_COUNT; section++)
    if (!template_section(&opened, section).data) damaged(trap, "a section is out of range");
  *template = opened;
}

bool has_template(const Template *template) {
  return template_section(template, SECTION_SOURCES).size > 0;
}

bool template_mentions(const Template *template, Bytes word) {
  Bytes sources = template_section(template, SECTION_SOURCES);
  return sources.size && (!word.size || memmem(sources.data, sources.size, word.data, word.size));
}

const Json *template_setting(Trap *trap, const Json *settings, const char *key, JsonKind kind) {
  const Json *found = member(settings, key);
  if (!is_json(found, kind)) damaged(trap, "a setting is missing");
  return found;
}
