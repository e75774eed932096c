// The layout of template.table, which deploy/text/tables/template.py writes.
//
// It starts with "SKTP" and its version, then each section's offset and size. All are 32 bits.
#pragma once

#include "text/conversation.h"

enum { TEMPLATE_VERSION = 1 };

typedef enum {
  SECTION_SETTINGS,  // JSON: where each template starts, its variables, and the tool prompt's words
  SECTION_SOURCES,   // the templates as written, each followed by the byte 0xff
  SECTION_NODES,     // see nodes.h
  SECTION_TEXTS,     // what the nodes quote
  SECTION_UPPER,     // Three sorted maps, from a code point to 8 bytes of UTF-8 padded with NULs.
  SECTION_LOWER,
  SECTION_TITLE,      // only where it differs from the upper case
  SECTION_PRINTABLE,  // the code points at which str.isprintable() changes, from false
  SECTION_COUNT
} TemplateSection;

// Is empty if the table is too short for it.
Bytes template_section(const Template *template, TemplateSection section);

// Returns a member of the settings, or of an object in them, that must be there.
const Json *template_setting(Trap *trap, const Json *settings, const char *key, JsonKind kind);
