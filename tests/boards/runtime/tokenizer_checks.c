// Answers test_tokenizer.py's requests. A request is a letter and a reply a status, as a 32-bit
// word, and each is followed by a size and that many bytes.
#include <stdio.h>
#include <stdlib.h>

#include "text/tokenizer.h"

typedef struct {
  Trap trap;
  Tokenizer tokenizer;
  Detokenizer detokenizer;
  uint32_t letter;
  Bytes input;
  Array output;
  size_t item_size;
} Request;

// Ends each token's text, and what is left at the end, with a byte that UTF-8 never holds.
static void stream(Request *request, const int32_t *ids, size_t count) {
  for (size_t i = 0; i <= count; i++) {
    if (i < count)
      add_token(&request->trap, &request->detokenizer, ids[i], &request->output);
    else
      finish_text(&request->trap, &request->detokenizer, &request->output);
    append(&request->trap, &request->output, "\xff", 1, 1);
  }
}

static void answer(void *context) {
  Request *request = context;
  Trap *trap = &request->trap;
  const int32_t *ids = (const int32_t *)request->input.data;
  size_t count = request->input.size / sizeof *ids;
  request->item_size = 1;
  if (request->letter == 'T') {
    Tokenizer opened;
    request->tokenizer = (Tokenizer){0};
    open_tokenizer(trap, &opened, request->input);
    request->tokenizer = opened;
  } else if (request->letter == 'd') {
    decode_ids(trap, &request->tokenizer, ids, count, &request->output);
  } else if (request->letter == 's') {
    stream(request, ids, count);
  } else {
    request->item_size = sizeof *ids;
    encode_text(trap, &request->tokenizer, request->input, request->letter == 'E',
                &request->output);
  }
}

int main(void) {
  Request request = {.detokenizer.tokenizer = &request.tokenizer};
  uint8_t *table = NULL;
  for (uint32_t header[2]; fread(header, sizeof header, 1, stdin) == 1;) {
    // Of its exact size, so that ASan sees a read past the end.
    uint8_t *input = malloc(header[1]);
    if (fread(input, 1, header[1], stdin) != header[1]) abort();
    request.letter = header[0];
    request.input = (Bytes){input, header[1]};
    request.output = (Array){0};
    skd_status status = attempt(&request.trap, answer, &request);
    Bytes reply = {request.output.items, request.output.count * request.item_size};
    if (status != SKD_OK) reply = bytes_of(request.trap.message);
    fwrite((int32_t[]){status, (int32_t)reply.size}, 4, 2, stdout);
    if (reply.size) fwrite(reply.data, 1, reply.size, stdout);
    free(request.output.items);
    free_detokenizer(&request.detokenizer);
    free(request.letter == 'T' ? table : input);
    if (request.letter == 'T') table = input;
  }
  free(table);
  return 0;
}
