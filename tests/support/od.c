// `od -v -b FILE`. Built for ARM, it shows a test board's userland and CPU through /proc/self.
#include <stdio.h>

int main(int count, char **arguments) {
  FILE *file = fopen(arguments[count - 1], "rb");
  if (!file) return 1;
  for (int byte, offset = 0; (byte = getc(file)) != EOF; offset++) {
    if (offset % 16 == 0) printf(offset ? "\n%07o" : "%07o", offset);
    printf(" %03o", byte);
  }
  putchar('\n');
  return 0;
}
