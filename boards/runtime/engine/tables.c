#include "engine/tables.h"

#include "os/pages.h"

const char TABLE_FILES[TABLE_COUNT][16] = {"settings.table", "tokenizer.table", "template.table",
                                           "answers.table"};

// As in deploy/bundles/text_tables.py.
#define SETTINGS_VERSION "1"

typedef struct {
  Trap *trap;
  Tables *tables;
  TableName name;
} Opening;

static void read_settings(Trap *trap, Tables *tables, const TableFile *table) {
  tables->settings = read_json_bytes(trap, &tables->arena, table->path, table->file);
  const Json *version = member(tables->settings, "version");
  if (!version || !equals(version->text, SETTINGS_VERSION))
    fail(trap, SKD_UNSUPPORTED, "%.300s is from another version of skdeploy; build it again",
         table->path);
}

static void open_table(void *context) {
  const Opening *opening = context;
  Trap *trap = opening->trap;
  Tables *tables = opening->tables;
  TableFile *table = &tables->all[opening->name];
  table->file = map_file(trap, table->path);
  if (opening->name == SETTINGS_TABLE) read_settings(trap, tables, table);
  if (opening->name == TOKENIZER_TABLE) open_tokenizer(trap, &tables->tokenizer, table->file);
  if (opening->name == TEMPLATE_TABLE) open_template(trap, &tables->template, table->file);
}

void open_tables(Trap *trap, Tables *tables) {
  for (TableName name = 0; name < TABLE_COUNT; name++) {
    TableFile *table = &tables->all[name];
    if (!table->path) continue;
    table->status = attempt(trap, open_table, &(Opening){trap, tables, name});
    if (table->status == SKD_NO_MEMORY) fail(trap, SKD_NO_MEMORY, "out of memory");
    if (table->status == SKD_INVALID) table->status = SKD_DAMAGED;
    if (table->status) table->fault = keep_text(trap, &tables->arena, "%s", trap->message);
  }
}

void close_tables(Tables *tables) {
  if (!tables) return;
  for (TableName name = 0; name < TABLE_COUNT; name++) unmap(tables->all[name].file);
  free_arena(&tables->arena);
}

static void check_not_refused(Trap *trap, const Tables *tables, Bytes part) {
  table_in(trap, tables, SETTINGS_TABLE);
  const Json *reason = member_by_bytes(member(tables->settings, "refused"), part);
  if (reason)
    fail(trap, SKD_UNSUPPORTED,
         "this bundle runs only from a computer, with `skdeploy run`, because of its %.*s: %.*s",
         TEXT(part), TEXT(reason->text));
}

const TableFile *table_in(Trap *trap, const Tables *tables, TableName name) {
  if (!tables) fail(trap, SKD_UNSUPPORTED, "a bare module has no tables for text; open its bundle");
  Bytes file = bytes_of(TABLE_FILES[name]);
  if (name != SETTINGS_TABLE) check_not_refused(trap, tables, take_until(&file, '.'));
  const TableFile *table = &tables->all[name];
  if (!table->path)
    fail(trap, SKD_UNSUPPORTED, "the bundle has no %s, which the board needs; build it again",
         TABLE_FILES[name]);
  if (table->status) fail(trap, table->status, "%s", table->fault);
  trap->blamed_path = table->path;
  return table;
}

const Json *settings_in(Trap *trap, const Tables *tables, const char *key) {
  check_not_refused(trap, tables, bytes_of(key));
  const Json *settings = member(tables->settings, key);
  if (!settings) fail(trap, SKD_UNSUPPORTED, "the bundle has no settings for %s", key);
  return settings;
}
