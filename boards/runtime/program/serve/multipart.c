// Reads multipart/form-data (RFC 7578).
#include "program/serve/http.h"
#include "text/calls/scan.h"

enum { LONGEST_BOUNDARY = 70, MOST_PARTS = 64 };

// Finds `name=value` or `name="value"` among a header's parameters.
static Bytes parameter_of(Bytes header, const char *name) {
  for (size_t at = place_among(header, 0, ";"); at < header.size;) {
    size_t sign = place_among(header, at + 1, "=");
    if (sign == header.size) break;
    bool is_quoted = is_byte_among(header, sign + 1, "\"");
    size_t start = sign + 1 + is_quoted, end = place_among(header, start, is_quoted ? "\"" : ";");
    if (is_same_word(without_spaces(text_within(header, at + 1, sign)), name))
      return without_spaces(text_within(header, start, end));
    at = place_among(header, end, ";");
  }
  return bytes_of("");
}

static _Noreturn void refuse_form(Client *client) {
  refuse(client, 400, NULL, "The request is not whole multipart/form-data.");
}

// Returns where `wanted` starts.
static size_t expect(Client *client, Bytes body, size_t from, Bytes wanted) {
  const uint8_t *found = memmem(body.data + from, body.size - from, wanted.data, wanted.size);
  if (!found) refuse_form(client);
  return (size_t)(found - body.data);
}

static Bytes field_name(Bytes headers) {
  while (headers.size) {
    Bytes line = take_until(&headers, '\n');
    if (is_same_word(take_until(&line, ':'), "content-disposition"))
      return parameter_of(line, "name");
  }
  return bytes_of("");
}

const Part *read_form(Client *client, Bytes content_type, Bytes body) {
  Bytes boundary = parameter_of(content_type, "boundary");
  if (!boundary.size || boundary.size > LONGEST_BOUNDARY) refuse_form(client);
  Bytes delimiter =
      bytes_of(keep_text(&client->trap, &client->arena, "\r\n--%.*s", TEXT(boundary)));
  Bytes opening = text_from(delimiter, 2), blank_line = bytes_of("\r\n\r\n");
  const Part *last = NULL;
  size_t at = expect(client, body, 0, opening) + opening.size;
  for (size_t count = 0; !has_text_at(body, at, bytes_of("--")); count++) {
    if (count == MOST_PARTS) refuse(client, 400, NULL, "The form has over %d parts.", MOST_PARTS);
    size_t start = expect(client, body, at, blank_line) + blank_line.size;
    size_t end = expect(client, body, start, delimiter);
    Part *part = keep(&client->trap, &client->arena, 1, sizeof *part);
    *part = (Part){field_name(text_within(body, at, start)), text_within(body, start, end), last};
    last = part;
    at = end + delimiter.size;
  }
  return last;
}
