/* The interface of tensorsmith.h: instances and calls. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

static const char* describe(void) { return ts_program.description; }

static const TSError* last_error(void) { return ts_thread_error(); }

static int32_t create(const TSOptions* options, TSInstance** result) {
  TSError* error = ts_thread_error();
  TS_TRY(ts_check_processor(error));
  long threads = options ? options->threads : 0;
  const char* setting = threads ? NULL : getenv("TENSORSMITH_THREADS");
  if (setting && *setting) {
    char* rest;
    threads = strtol(setting, &rest, 10);
    if (*rest) {
      return ts_raise(error, "ValueError", "TENSORSMITH_THREADS is '%s', expected a number", setting);
    }
  }
  if (threads < 0 || threads > TS_MAX_THREADS) {
    return ts_raise(error, "ValueError", "the number of threads is %ld, expected 1 to %d", threads,
                    TS_MAX_THREADS);
  }
  TSInstance* instance = calloc(1, sizeof *instance);
  if (!instance) return ts_raise(error, "MemoryError", "cannot allocate an instance");
  instance->threads = threads ? (int32_t)threads : ts_usable_cores();
  *result = instance;
  return 0;
}

static void destroy(TSInstance* instance) {
  if (!instance) return;
  ts_stop_pool(instance);
  ts_free_workspaces(instance);
  free(instance);
}

static int32_t threads(const TSInstance* instance) { return instance->threads; }

static int32_t find(const char* name) {
  for (int32_t i = 0; i < ts_program.count; ++i) {
    if (!strcmp(ts_program.functions[i].name, name)) return i;
  }
  return ts_raise(ts_thread_error(), "KeyError", "the library has no function '%s'", name);
}

static int32_t run(TSContext* context, TSFrame* frame, const TSValue* values, int32_t count) {
  frame->arguments = ts_push(context, frame->function->count * (int64_t)sizeof(TSArgument));
  if (!frame->arguments) return -1;
  TS_TRY(ts_bind_arguments(context, frame, values, count));
  if (frame->output_sizes) return frame->function->entry(context, frame);
  TS_TRY(ts_stage_arguments(context, frame));
  TS_TRY(frame->function->entry(context, frame));
  ts_unstage_outputs(frame);
  return 0;
}

static const TSFunction* function_at(int32_t index) {
  if (index >= 0 && index < ts_program.count) return &ts_program.functions[index];
  ts_raise(ts_thread_error(), "ValueError", "there is no function number %d", index);
  return NULL;
}

static int32_t enter(TSInstance* instance, TSFrame frame, const TSValue* values, int32_t count) {
  if (!frame.function) return -1;
  if (!instance) return ts_raise(ts_thread_error(), "ValueError", "the instance is null");
  TSWorkspace* workspace = ts_borrow_workspace(instance);
  if (!workspace) return ts_raise(ts_thread_error(), "MemoryError", "cannot allocate a workspace");
  frame.weights = ts_program.weights;
  int32_t status = run(&workspace->contexts[0], &frame, values, count);
  if (status) *ts_thread_error() = workspace->contexts[0].error;
  ts_return_workspace(workspace);
  return status;
}

int32_t ts_call(TSInstance* instance, int32_t function, const TSValue* arguments, int32_t count,
                const TSAllocator* allocator) {
  TSFrame frame = {.function = function_at(function), .allocator = allocator};
  return enter(instance, frame, arguments, count);
}

static int32_t output_shapes(TSInstance* instance, int32_t function, const TSValue* inputs,
                             int32_t count, int64_t* sizes) {
  int64_t none;
  TSFrame frame = {.function = function_at(function), .output_sizes = sizes ? sizes : &none};
  for (int32_t i = 0; frame.function && i < frame.function->count; ++i) {
    const TSParameter* parameter = &frame.function->parameters[i];
    for (int32_t axis = 0; parameter->is_output && axis < parameter->ndim; ++axis) {
      if (!sizes) return ts_raise(ts_thread_error(), "ValueError", "`sizes` is null");
      *sizes++ = parameter->shape[axis];
    }
  }
  return enter(instance, frame, inputs, count);
}

static _Atomic(TSInstance*) default_instance;

TSInstance* ts_default_instance(void) {
  TSInstance *current = atomic_load(&default_instance), *fresh = NULL;
  if (current || create(NULL, &fresh)) return current;
  if (atomic_compare_exchange_strong(&default_instance, &current, fresh)) return fresh;
  destroy(fresh);
  return current;
}

/* This also runs at exit, when another thread may still be inside a call. */
__attribute__((destructor)) static void unload(void) {
  TSInstance* instance = atomic_exchange(&default_instance, NULL);
  if (instance && ts_workspaces_idle(instance)) destroy(instance);
}

TS_EXPORT const TSLibrary* tensorsmith_library(void) {
  static const TSLibrary library = {
      TS_ABI_VERSION, sizeof(TSLibrary), describe, last_error, create,
      destroy,        threads,           find,     ts_call,    output_shapes,
  };
  return &library;
}
