// `skd check-text TABLE...` compares a bundle's tables with the host's answers, without its model.
// It prints "PART: DIFFERENCE" for each part that differs.
//
// `build` also compiles this as the `main` of a small program, for a computer that is not the
// board.
#include <stdio.h>

#include "engine/tables.h"
#include "program/program.h"

typedef struct {
  Trap trap;
  Tables tables;
  TableName name;
} Check;

static void open_all(void *context) {
  Check *check = context;
  open_tables(&check->trap, &check->tables);
}

static void compare(void *context) {
  Check *check = context;
  check_table_answers(&check->trap, &check->tables, check->name);
}

int check_text(int count, char **arguments) {
  Check check = {0};
  for (int i = 1; i < count; i++) {
    const char *slash = strrchr(arguments[i], '/');
    for (TableName name = 0; name < TABLE_COUNT; name++)
      if (strcmp(slash ? slash + 1 : arguments[i], TABLE_FILES[name]) == 0)
        check.tables.all[name].path = arguments[i];
  }
  const char *fault = check.tables.all[ANSWERS_TABLE].path ? NULL : "answers.table is needed";
  if (!fault && attempt(&check.trap, open_all, &check)) fault = check.trap.message;
  for (check.name = TOKENIZER_TABLE; !fault && check.name <= TEMPLATE_TABLE; check.name++) {
    skd_status status = attempt(&check.trap, compare, &check);
    Bytes file = bytes_of(TABLE_FILES[check.name]), part = take_until(&file, '.');
    Bytes message = bytes_of(check.trap.message), line = take_until(&message, '\n');
    if (status == SKD_NO_MEMORY)
      fault = check.trap.message;
    else if (status)
      printf("%.*s: %.*s\n", TEXT(part), TEXT(line));
  }
  if (fault) fprintf(stderr, "skd: %s\n", fault);
  close_tables(&check.tables);
  return fault != NULL;
}
