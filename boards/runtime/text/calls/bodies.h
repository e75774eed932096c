// Reads the body of a call, by the rules of deploy/text/call_bodies.py.
#pragma once

#include "text/calls/values.h"

// Returns an object of each call's arguments under its name, which may repeat. Neither is checked.
// Fails with SKD_INVALID and a reason unless the reader's whole text is calls.
//
// Unless a closer has ended the body, a name alone is no call: the rest may have been cut off.
const Json *read_call_body(CallReader *reader, bool is_closed);
