// Reads FlatBuffers tables by field number, checking every offset. Absent fields are 0 or empty.
#pragma once

#include "base.h"

typedef struct {
  Trap *trap;
  Bytes buffer;
  uint64_t position;  // 0 for an absent table
} Table;

typedef struct {
  Table offsets;  // where the first is stored
  size_t count;
} TableVector;

Table root_table(Trap *trap, Bytes buffer);
uint64_t table_uint(Table table, int field, size_t width);
Table table_child(Table table, int field);
Bytes table_array(Table table, int field, size_t element_size);  // a string, bytes or structs
TableVector table_vector(Table table, int field);
Table vector_item(TableVector vector, uint64_t index);
