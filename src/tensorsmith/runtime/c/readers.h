/* The readers of JSON and of TVM's parameter files. Both expect damaged input. */
#ifndef TENSORSMITH_READERS_H
#define TENSORSMITH_READERS_H

#include "runtime.h"

/* json.c */

typedef enum TSJsonType {
  TS_JSON_OTHER, /* true, false, null, or a number that is no integer */
  TS_JSON_INTEGER,
  TS_JSON_STRING,
  TS_JSON_ARRAY,
  TS_JSON_OBJECT
} TSJsonType;

typedef struct TSJson TSJson;
struct TSJson {
  TSJsonType type;
  int32_t count; /* of items or members */
  int64_t integer;
  const char* string;
  const char* key; /* of a member */
  const TSJson *first, *next;
};

/* The whole document in one block, for the caller to free, or null. */
TSJson* ts_parse_json(TSBytes text, TSError* error);

/* The member of this name and type, or null. `object` may be anything, or null. */
const TSJson* ts_json_member(const TSJson* object, const char* key, TSJsonType type);

/* params.c */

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
