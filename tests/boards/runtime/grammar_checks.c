// Answers commands about a grammar: a letter, then two texts that each end with a NUL.
//
//   G schema, form   compiles them, and prints the status. g does not allow it to be loose
//   A text           prints whether it is a whole reply
//   M text           prints the tokens that may follow it, and -1 if the reply may end
//   R seed           prints a random reply in hex, or "long", or "stuck"
#include <stdio.h>
#include <stdlib.h>

#include "os/pages.h"
#include "text/reply.h"
#include "text/vocabulary.h"

static Trap trap;
static Matcher matcher;
static Vocabulary vocabulary;
static Array allowed;
static char *schema, *form, *first, *second;
static bool is_loose;

static void restart(void) {
  free_matcher(&matcher);
  matcher.grammar = (Grammar){&trap, .may_be_loose = is_loose};
  compile_reply(&matcher.grammar, *schema ? schema : NULL, *form ? form : NULL);
  start_matcher(&matcher);
}

static void walk_at_random(void) {
  uint8_t reply[600], choices[256 * 9];
  srand((unsigned)atoi(first));
  for (size_t size = 0; size < sizeof reply; size++) {
    size_t count = 0;
    for (int byte = 0; byte < 256; byte++)
      if (after_byte(&matcher, matcher.place, (uint8_t)byte).count)
        for (int n = byte && strchr("\"]}\\<", byte) ? 24 : 1; n; n--)
          choices[count++] = (uint8_t)byte;
    if (can_end(&matcher) && (!count || rand() % 6 == 0)) {
      for (size_t i = 0; i < size; i++) printf("%02x", reply[i]);
      return;
    }
    if (!count) return (void)printf("stuck");
    reply[size] = choices[(size_t)rand() % count];
    accept_text(&matcher, (Bytes){reply + size, 1});
  }
  printf("long");
}

static void answer(void *letter) {
  if ((*(int *)letter | 0x20) == 'g') {
    is_loose = *(int *)letter == 'G';
    free(schema), free(form);
    schema = strdup(first), form = strdup(second);
  }
  restart();
  if (*(int *)letter == 'A')
    printf("%d", accept_text(&matcher, bytes_of(first)) && can_end(&matcher));
  if (*(int *)letter == 'R') walk_at_random();
  if (*(int *)letter == 'M' && accept_text(&matcher, bytes_of(first))) {
    list_allowed(&vocabulary, &matcher, SIZE_MAX, &allowed);
    for (size_t i = 0; i < allowed.count; i++) printf("%d ", ((int32_t *)allowed.items)[i]);
    if (can_end(&matcher)) printf("-1");
  }
}

static void open_named(void *arguments) {
  open_vocabulary(&trap, &vocabulary, ((char **)arguments)[1],
                  (uint32_t)atoi(((char **)arguments)[2]));
}

int main(int count, char **arguments) {
  if (count != 3 || attempt(&trap, open_named, arguments)) return 1;
  size_t sizes[2] = {0};
  for (int letter; (letter = getchar()) != EOF; fflush(stdout)) {
    if (getdelim(&first, sizes, 0, stdin) < 0 || getdelim(&second, sizes + 1, 0, stdin) < 0)
      return 1;
    if (attempt(&trap, answer, &letter))
      printf("error %d %.*s", trap.status, (int)strcspn(trap.message, "\n"), trap.message);
    putchar('\n');
  }
  return 0;
}
