/* Reads TVM's parameter files. runtime/params.py writes them. */
#include <string.h>

#include "params.h"

#define PARAMS_MAGIC 0xF7E58D4F05049CB7u
#define RECORD_MAGIC 0xDD5E40F096B4A13Fu
#define LAYOUT_RECORD "tensorsmith.layout"

bool ts_bytes_equal(TSBytes bytes, const char* text) {
  return bytes.size == strlen(text) && !memcmp(bytes.data, text, bytes.size);
}

static bool take_bytes(TSBytes* rest, uint64_t size, TSBytes* taken) {
  if (size > rest->size) return false;
  *taken = (TSBytes){rest->data, (size_t)size};
  *rest = (TSBytes){(const char*)rest->data + size, rest->size - (size_t)size};
  return true;
}

/* The file is little-endian, as is every target. */
static bool take_field(TSBytes* rest, void* field, size_t size) {
  TSBytes taken;
  return take_bytes(rest, size, &taken) && memcpy(field, taken.data, size);
}

static bool take_sized(TSBytes* rest, TSBytes* taken) {
  uint64_t size;
  return take_field(rest, &size, sizeof size) && take_bytes(rest, size, taken);
}

/* Gives what is wrong with the record, or null. */
static const char* take_record(TSBytes* rest, TSRecord* record) {
  struct {
    uint64_t magic, reserved;
    TSDevice device;
    int32_t ndim;
    TSDataType dtype;
  } head;
  if (!take_field(rest, &head, sizeof head)) return "is cut short";
  if (head.magic != RECORD_MAGIC) return "does not start as a tensor does";
  if (head.ndim < 0 || head.ndim > TS_MOST_AXES) return "has an impossible rank";
  /* Old releases of TVM wrote bool as an unsigned integer of one bit, in a whole byte. */
  if (head.dtype.code == TS_UINT && head.dtype.bits == 1) head.dtype = (TSDataType){TS_BOOL, 8, 1};
  record->dtype = head.dtype;
  record->ndim = head.ndim;
  if (!take_field(rest, record->shape, (size_t)head.ndim * sizeof *record->shape)) {
    return "is cut short";
  }
  if (!take_sized(rest, &record->data)) return "is cut short";
  int64_t bytes = ts_dense_bytes(head.dtype, head.ndim, record->shape);
  return bytes >= 0 && (uint64_t)bytes == record->data.size ? NULL : "does not fit its shape";
}

static int32_t find_records(TSBytes file, TSParams* params, TSError* error) {
  struct {
    uint64_t magic, checksum, names;
  } head = {0};
  bool whole = take_field(&file, &head, sizeof head);
  if (whole && head.magic != PARAMS_MAGIC) {
    return ts_raise(error, "ValueError", "these bytes are not a .params file");
  }
  params->names = file;
  TSBytes name;
  for (uint64_t i = 0; whole && i < head.names; ++i) whole = take_sized(&file, &name);
  if (!whole || !take_field(&file, &params->left, sizeof params->left)) {
    return ts_raise(error, "ValueError", "the .params file is cut short, in its list of names");
  }
  if (params->left != head.names) {
    return ts_raise(error, "ValueError", "the .params file has %llu tensors, expected %llu",
                    (unsigned long long)params->left, (unsigned long long)head.names);
  }
  params->records = file;
  return 0;
}

/* The checksum covers all that follows it. A file that TVM wrote has 0 in its place. */
static bool is_intact(TSBytes file) {
  uint64_t head[2] = {0}, sum = 0, odd = 1;
  take_field(&file, head, sizeof head);
  if (!head[1]) return true;
  uint32_t word, last = 0;
  for (; take_field(&file, &word, sizeof word); odd += 2) sum += odd * word;
  memcpy(&last, file.data, file.size);
  return head[1] == ((sum + odd * last) | 1ull << 63);
}

int32_t ts_open_params(TSBytes file, const char* layout, TSParams* params, TSError* error) {
  TS_TRY(find_records(file, params, error));
  TSParams rest = *params;
  TSBytes packed_for = {"none", 4};
  for (TSRecord record; rest.left; --rest.left) {
    take_sized(&rest.names, &record.name);
    const char* fault = take_record(&rest.records, &record);
    if (fault) {
      return ts_raise(error, "ValueError", "in the .params file, '%s' %s",
                      ts_bytes_text(record.name).text, fault);
    }
    if (ts_bytes_equal(record.name, LAYOUT_RECORD)) packed_for = record.data;
  }
  if (rest.records.size) {
    return ts_raise(error, "ValueError", "the .params file has %zu bytes after its last tensor",
                    rest.records.size);
  }
  if (!is_intact(file)) {
    return ts_raise(error, "ValueError", "the .params file is damaged: its checksum does not match");
  }
  if (!layout || ts_bytes_equal(packed_for, layout)) return 0;
  return ts_raise(error, "ValueError",
                  "the .params file has layout %s, expected %s; export it with this library",
                  ts_bytes_text(packed_for).text, layout);
}

bool ts_next_record(TSParams* params, TSRecord* record) {
  while (params->left) {
    --params->left;
    take_sized(&params->names, &record->name);
    take_record(&params->records, record);
    if (!ts_bytes_equal(record->name, LAYOUT_RECORD)) return true;
  }
  return false;
}
