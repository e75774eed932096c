// Splits a whole reply into text, reasoning and calls, by the rules of deploy/text/tool_calls.py.
#pragma once

#include "text/calls/forms.h"

typedef enum { PIECE_TEXT, PIECE_REASONING, PIECE_CALL } PieceKind;

typedef struct ReplyPiece {
  PieceKind kind;
  Bytes text;
  struct ReplyPiece *next;
} ReplyPiece;

// `awaited` is the closer of reasoning that the prompt has opened, or empty. No piece is empty.
const ReplyPiece *split_reply(Trap *trap, Arena *arena, const Forms *forms, Bytes reply,
                              Bytes awaited);

// attempts.c. Whether a text without markers tries to call a tool.
bool is_call_attempt(const Forms *forms, Bytes text);
