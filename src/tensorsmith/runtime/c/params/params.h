/* The reader of TVM's parameter files. It expects damaged input. */
#ifndef TENSORSMITH_PARAMS_H
#define TENSORSMITH_PARAMS_H

#include "runtime.h"

enum { TS_MOST_AXES = 64 };

typedef struct TSRecord {
  TSBytes name, data;
  TSDataType dtype;
  int32_t ndim;
  int64_t shape[TS_MOST_AXES];
} TSRecord;

/* A position in a file's list of names, and in its list of tensors. */
typedef struct TSParams {
  TSBytes names, records;
  uint64_t left;
} TSParams;

/* Checks the whole file, and that it was packed for `layout` unless that is null. */
int32_t ts_open_params(TSBytes file, const char* layout, TSParams* params, TSError* error);

/* Reads the next tensor, if there is one. The record of the layout is passed over. */
bool ts_next_record(TSParams* params, TSRecord* record);

bool ts_bytes_equal(TSBytes bytes, const char* text);

#endif
