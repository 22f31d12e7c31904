/* What the parts of the runtime know of each other. */
#ifndef TENSORSMITH_RUNTIME_H
#define TENSORSMITH_RUNTIME_H

#include <stdatomic.h>
#include <stddef.h>

#include "kernel.h"
#include "platform.h"

#define TS_MAX_THREADS 1024

typedef struct TSPool TSPool;
typedef struct TSWeights TSWeights;
typedef struct TSWorkspace TSWorkspace;

struct TSInstance {
  int32_t threads;
  TSHostFunction host;
  void* host_user;
  _Atomic(TSPool*) pool;
  _Atomic(TSWorkspace*) workspaces;
  _Atomic(TSWeights*) weights;
  _Atomic(TSWeights*) retired_weights;
};

typedef struct TSBlock {
  void* memory;
  size_t bytes;
} TSBlock;

/* Blocks are kept from call to call. */
typedef struct TSBlocks {
  TSBlock* items;
  int32_t count;
} TSBlocks;

struct TSContext {
  _Alignas(TS_CACHE_LINE) TSWorkspace* workspace;
  TSBlocks pushed;   /* by depth */
  TSBlocks reserved; /* by slot */
  int32_t depth;
  TSError error;
};

/* All the memory of one running call. Context 0 is the caller's. */
struct TSWorkspace {
  TSInstance* instance;
  TSWorkspace* next;
  atomic_bool borrowed;
  bool in_parallel;
  TSPool* pool; /* looked up once a call */
  TSContext contexts[];
};

/* error.c */
TSError* ts_thread_error(void);
__attribute__((cold, format(printf, 3, 4))) int32_t ts_raise(TSError* error, const char* kind,
                                                             const char* format, ...);
/* Puts "`what` '`name`': " before the message, and returns -1. */
int32_t ts_add_origin(TSError* error, const char* what, const char* name);

/* Returned by value, so that a message can hold several. */
typedef struct TSText {
  char text[256];
} TSText;
TSText ts_dtype_text(TSDataType dtype);
TSText ts_shape_text(int32_t ndim, const int64_t* shape);
TSText ts_bytes_text(TSBytes bytes);
void ts_list(TSText* list, const char* item); /* appends, with a comma */

/* workspace.c */
TSWorkspace* ts_borrow_workspace(TSInstance* instance);
void ts_return_workspace(TSWorkspace* workspace);
bool ts_workspaces_idle(const TSInstance* instance);
void ts_free_workspaces(TSInstance* instance);

/* pool.c */
void ts_stop_pool(TSInstance* instance);

/* machine.c */
int32_t ts_usable_cores(void);
int32_t ts_check_processor(TSError* error);

/* arguments.c */
int64_t ts_dense_bytes(TSDataType dtype, int32_t ndim, const int64_t* shape); /* -1: impossible */
const TSTensor* ts_bind_tensor(TSError* error, const TSParameter* parameter, const TSValue* value);
int32_t ts_bind_arguments(TSContext* context, TSFrame* frame, const TSValue* values, int32_t count);

/* staging.c */
int32_t ts_stage_arguments(TSContext* context, TSFrame* frame);
void ts_unstage_outputs(const TSFrame* frame);
/* Copies an input to `dense`, or `dense` to an output. */
int32_t ts_copy_tensor(TSError* error, const TSParameter* parameter, const TSTensor* tensor,
                       void* dense);

/* weights.c */
int32_t ts_load_params(TSInstance* instance, const void* data, size_t size);
int32_t ts_find_weights(const TSInstance* instance, const void** weights, TSError* error);
void ts_free_weights(TSInstance* instance);

/* graph.c */
int32_t ts_create_executor(TSInstance* instance, const char* json, size_t size, TSDevice device,
                           TSExecutor** result);
void ts_destroy_executor(TSExecutor* executor);

/* executor.c */
const char* ts_executor_method(int32_t method);
const TSParameter* ts_executor_parameter(const TSExecutor* executor, int32_t position);
int32_t ts_executor_call(TSExecutor* executor, const char* name, const TSValue* arguments,
                         int32_t count, TSValue* result);

/* ffi.c */
int32_t ts_call_tvm_host(void* user, const char* name, const TSValue* arguments, int32_t count,
                         TSValue* result, TSError* error);

/* python.c */
typedef struct TSPythonExtension {
  void* python; /* the loader fills this in */
  size_t python_bytes;
  void (*call)(void);
} TSPythonExtension;
extern const TSPythonExtension ts_python_extension;
typedef struct TSTorchExtension TSTorchExtension;
extern TSTorchExtension ts_torch_extension;

/* library.c */
int32_t ts_find(const char* name);
int32_t ts_call(TSInstance* instance, int32_t function, const TSValue* arguments, int32_t count,
                const TSAllocator* allocator);
TSInstance* ts_default_instance(void);

#endif
