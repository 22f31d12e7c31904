/* What the parts of the runtime know of each other. */
#ifndef TENSORSMITH_RUNTIME_H
#define TENSORSMITH_RUNTIME_H

#include <stdatomic.h>
#include <stddef.h>

#include "kernel.h"
#include "platform.h"

#define TS_MAX_THREADS 1024

typedef struct TSPool TSPool;
typedef struct TSWorkspace TSWorkspace;

struct TSInstance {
  int32_t threads;
  TSHostFunction host;
  void* host_user;
  _Atomic(TSPool*) pool;
  _Atomic(TSWorkspace*) workspaces;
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

/* Returned by value, so that a message can hold several. */
typedef struct TSText {
  char text[256];
} TSText;
TSText ts_dtype_text(TSDataType dtype);
TSText ts_shape_text(int32_t ndim, const int64_t* shape);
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
int32_t ts_bind_arguments(TSContext* context, TSFrame* frame, const TSValue* values, int32_t count);

/* staging.c */
int32_t ts_stage_arguments(TSContext* context, TSFrame* frame);
void ts_unstage_outputs(const TSFrame* frame);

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

/* library.c */
int32_t ts_call(TSInstance* instance, int32_t function, const TSValue* arguments, int32_t count,
                const TSAllocator* allocator);
TSInstance* ts_default_instance(void);

#endif
