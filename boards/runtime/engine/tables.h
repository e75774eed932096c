// A bundle's tables for text. They are all mapped when the model opens, from the release of its
// weights, and never change, so nothing here needs the model's lock.
#pragma once

#include "engine/model.h"
#include "text/conversation.h"
#include "text/tokenizer.h"

typedef enum {
  SETTINGS_TABLE,
  TOKENIZER_TABLE,
  TEMPLATE_TABLE,
  ANSWERS_TABLE,
  TABLE_COUNT
} TableName;
extern const char TABLE_FILES[TABLE_COUNT][16];

typedef struct {
  const char *path;  // or NULL, if the bundle has none
  Bytes file;
  skd_status status;
  const char *fault;
} TableFile;

typedef struct Tables {
  Arena arena;
  TableFile all[TABLE_COUNT];
  const Json *settings;
  Tokenizer tokenizer;
  Template template;
} Tables;

// The caller sets each `path`. A table that is missing or unusable fails only those who ask for it,
// so the model still takes ids.
void open_tables(Trap *trap, Tables *tables);
void close_tables(Tables *tables);  // NULL is ignored.

// Each fails with the reason, if `build` found that the board cannot do that part exactly.
// A bare module has NULL for `tables`.
const TableFile *table_in(Trap *trap, const Tables *tables, TableName name);
const Json *settings_in(Trap *trap, const Tables *tables, const char *key);

static inline const Tokenizer *tokenizer_of(Trap *trap, const skd_model *model) {
  table_in(trap, model->tables, TOKENIZER_TABLE);
  return &model->tables->tokenizer;
}

static inline const Template *template_of(Trap *trap, const skd_model *model) {
  table_in(trap, model->tables, TEMPLATE_TABLE);
  return &model->tables->template;
}

static inline const Json *settings_of(Trap *trap, const skd_model *model, const char *key) {
  return settings_in(trap, model->tables, key);
}

// text_answers.c

// Compares TOKENIZER_TABLE or TEMPLATE_TABLE with the host's answers, and fails at a difference. A
// part that `build` refused has none. Returns how many answers were compared.
size_t check_table_answers(Trap *trap, const Tables *tables, TableName name);

static inline size_t check_text_answers(Trap *trap, const skd_model *model) {
  size_t count = check_table_answers(trap, model->tables, TOKENIZER_TABLE);
  return count + check_table_answers(trap, model->tables, TEMPLATE_TABLE);
}
