/* Runs a graph's nodes in order. */
#include "executor.h"

#if defined(TS_DEVICE_TYPE)
#include "gpu.h"

/* The steps share one lane, so the host waits at most once. */
static int32_t run_device_steps(TSContext* context, const TSExecutor* executor) {
  TSGpu* gpu = ts_find_gpu(executor->device.index, NULL, &context->error);
  TS_TRY(!gpu || ts_open_lane(context, gpu, NULL));
  int32_t status = 0;
  for (int32_t i = 0; !status && i < executor->step_count; ++i) {
    const TSStep* step = &executor->steps[i];
    TSRequest request = {.options.device = gpu->index};
    TSFrame frame = {.function = &ts_program.functions[step->function], .request = &request};
    context->depth = 0;
    if (ts_run(context, &frame, step->arguments, step->count)) {
      status = ts_add_origin(&context->error, "node", step->name);
    }
  }
  return ts_close_lane(context, status);
}

static int32_t run_graph_on_device(const TSExecutor* executor) {
  TSWorkspace* workspace = ts_borrow_workspace(executor->instance);
  if (!workspace) return ts_raise(ts_thread_error(), "MemoryError", "cannot allocate a workspace");
  int32_t status = run_device_steps(workspace->contexts, executor);
  if (status) *ts_thread_error() = workspace->contexts[0].error;
  ts_return_workspace(workspace);
  return status;
}
#endif

int32_t ts_fail_in_node(const TSExecutor* executor, const char* node) {
  *ts_thread_error() = *executor->library->last_error();
  return ts_add_origin(ts_thread_error(), "node", node);
}

int32_t ts_run_steps(const TSExecutor* executor) {
#if defined(TS_DEVICE_TYPE)
  if (executor->library == &ts_library_table) return run_graph_on_device(executor);
#endif
  for (int32_t i = 0; i < executor->step_count; ++i) {
    const TSStep* step = &executor->steps[i];
    if (executor->library->call(executor->instance, step->function, step->arguments, step->count,
                                NULL)) {
      return ts_fail_in_node(executor, step->name);
    }
  }
  return 0;
}
