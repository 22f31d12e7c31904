/* The reader of JSON. It expects damaged input. */
#ifndef TENSORSMITH_JSON_H
#define TENSORSMITH_JSON_H

#include "runtime.h"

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

#endif
