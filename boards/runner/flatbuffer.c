#include "flatbuffer.h"

// Offsets to tables, strings and vectors count from where they are stored.
static uint64_t follow(Bytes buffer, uint64_t position) {
  return position + read_uint(buffer, position, 4);
}

// A table opens with the signed distance back to its vtable: two sizes, then a u16 per field.
static uint64_t field_position(Table table, int field) {
  if (!table.position) return 0;
  uint64_t vtable = table.position - (uint64_t)(int32_t)read_uint(table.buffer, table.position, 4);
  uint64_t entry = 4 + 2 * (uint64_t)field;
  if (entry >= read_uint(table.buffer, vtable, 2)) return 0;
  uint64_t offset = read_uint(table.buffer, vtable + entry, 2);
  return offset ? table.position + offset : 0;
}

Table root_table(Bytes buffer) { return (Table){buffer, follow(buffer, 0)}; }

uint64_t table_uint(Table table, int field, size_t width) {
  uint64_t position = field_position(table, field);
  return position ? read_uint(table.buffer, position, width) : 0;
}

Table table_child(Table table, int field) {
  uint64_t position = field_position(table, field);
  return (Table){table.buffer, position ? follow(table.buffer, position) : 0};
}

Bytes table_array(Table table, int field, size_t element_size) {
  uint64_t position = table_child(table, field).position;
  if (!position) return slice(table.buffer, 0, 0);
  return slice(table.buffer, position + 4, read_uint(table.buffer, position, 4) * element_size);
}

TableVector table_vector(Table table, int field) {
  Bytes offsets = table_array(table, field, 4);
  return (TableVector){table.buffer, (uint64_t)(offsets.data - table.buffer.data), offsets.size / 4};
}

Table vector_item(TableVector vector, size_t index) {
  if (index >= vector.count) damaged("an index is out of range");
  return (Table){vector.buffer, follow(vector.buffer, vector.position + 4 * (uint64_t)index)};
}
