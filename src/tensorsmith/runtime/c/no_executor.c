/* The executor's part of the table, in a library that does not hold it. */
#include "runtime.h"

#if !TS_HOLDS_EXECUTOR
static int32_t refuse_graph(void) {
  return ts_raise(ts_thread_error(), "ValueError",
                  "this library holds no graph executor; export the graph with this library, "
                  "or export the library with executor=True");
}

int32_t ts_create_executor(TSInstance* instance, const char* json, size_t size, TSDevice device,
                           TSExecutor** result) {
  return refuse_graph();
}

void ts_destroy_executor(TSExecutor* executor) {}

const char* ts_executor_method(int32_t method) { return NULL; }

const TSParameter* ts_executor_parameter(const TSExecutor* executor, int32_t at) { return NULL; }

int32_t ts_executor_call(TSExecutor* executor, const char* name, const TSValue* arguments,
                         int32_t count, TSValue* result) {
  return refuse_graph();
}
#endif
