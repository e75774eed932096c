#include "flatbuffer.h"

static uint64_t uint_at(Table table, uint64_t position, size_t width) {
  return read_uint(table.trap, table.buffer, position, width);
}

// Offsets to tables, strings and vectors count from where they are stored.
static Table follow(Table table, uint64_t position) {
  table.position = position + uint_at(table, position, 4);
  return table;
}

// A table opens with the signed distance back to its vtable: two sizes, then a u16 per field.
static uint64_t field_position(Table table, int field) {
  if (!table.position) return 0;
  uint64_t vtable = table.position - (uint64_t)(int32_t)uint_at(table, table.position, 4);
  uint64_t entry = 4 + 2 * (uint64_t)field;
  if (entry >= uint_at(table, vtable, 2)) return 0;
  uint64_t offset = uint_at(table, vtable + entry, 2);
  return offset ? table.position + offset : 0;
}

Table root_table(Trap *trap, Bytes buffer) { return follow((Table){trap, buffer, 0}, 0); }

uint64_t table_uint(Table table, int field, size_t width) {
  uint64_t position = field_position(table, field);
  return position ? uint_at(table, position, width) : 0;
}

Table table_child(Table table, int field) {
  uint64_t position = field_position(table, field);
  return position ? follow(table, position) : (Table){table.trap, table.buffer, 0};
}

Bytes table_array(Table table, int field, size_t element_size) {
  uint64_t position = table_child(table, field).position;
  if (!position) return (Bytes){table.buffer.data, 0};
  return slice(table.trap, table.buffer, position + 4, uint_at(table, position, 4) * element_size);
}

TableVector table_vector(Table table, int field) {
  Bytes offsets = table_array(table, field, 4);
  table.position = (uint64_t)(offsets.data - table.buffer.data);
  return (TableVector){table, offsets.size / 4};
}

Table vector_item(TableVector vector, uint64_t index) {
  checked_index(vector.offsets.trap, index, vector.count);
  return follow(vector.offsets, vector.offsets.position + 4 * index);
}
