/* A graph in TVM's JSON form, ready to run: graph.c builds it and methods.c runs it. */
#ifndef TENSORSMITH_EXECUTOR_H
#define TENSORSMITH_EXECUTOR_H

#include "json.h"
#include "params.h"

/* A tensor of the graph: a dense view from the start of one storage. */
typedef struct TSEntry {
  TSTensor tensor;
  int64_t bytes;
  int64_t storage;
} TSEntry;

/* A placeholder or a head. A placeholder that a .params file has filled counts as optional. */
typedef struct TSPort {
  TSParameter parameter;
  TSEntry* entry;
  bool is_filled;
} TSPort;

typedef struct TSStep {
  const char* name;
  int32_t function;
  int32_t count;
  TSValue* arguments;
} TSStep;

typedef struct TSOwned TSOwned;

struct TSExecutor {
  const TSLibrary* library; /* of the functions, and of `instance` */
  TSInstance* instance;
  TSDevice device;
  TSJson* document; /* holds the names */
  TSOwned* owned;   /* everything else */
  TSBlock* storages; /* on a GPU, the executor must release each */
  const char* layout;
  TSStep* steps;
  TSPort* ports; /* the inputs, then the outputs */
  int32_t storage_count, step_count, input_count, output_count;
  char* info; /* the latest answer of get_input_info or get_output_info */
};

/* Takes over the error of the executor's library, and names the node. Returns -1. */
int32_t ts_fail_in_node(const TSExecutor* executor, const char* node);

int32_t ts_run_steps(const TSExecutor* executor);

#endif
