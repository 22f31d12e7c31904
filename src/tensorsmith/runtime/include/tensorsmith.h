/* The C interface of a library compiled by tensorsmith.
 *
 * A library exports `tensorsmith_library`, which gives a table of functions. There is nothing to
 * link against: open the library with `ts_open`, and call through the table. Later versions of the
 * interface only append to the structures here.
 *
 * Functions that return an int32_t give -1 on failure, and `last_error` then says why. Except where
 * noted, all may be called from any number of threads at once.
 */
#ifndef TENSORSMITH_H
#define TENSORSMITH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TS_ABI_VERSION 1

/* TSDataType, TSDevice and TSTensor have the layouts of DLPack's DLDataType, DLDevice and
 * DLTensor. */

enum { TS_INT = 0, TS_UINT = 1, TS_FLOAT = 2, TS_BFLOAT = 4, TS_BOOL = 6 };

typedef struct TSDataType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} TSDataType;

enum { TS_CPU = 1 };

typedef struct TSDevice {
  int32_t type;
  int32_t index;
} TSDevice;

typedef struct TSTensor {
  void* data;
  TSDevice device;
  int32_t ndim;
  TSDataType dtype;
  const int64_t* shape;
  const int64_t* strides; /* in elements; null means row-major */
  uint64_t byte_offset;
} TSTensor;

typedef struct TSBytes {
  const void* data;
  size_t size;
} TSBytes;

/* An argument or a result, laid out and tagged as in tvm-ffi. Pointers are borrowed. */
enum {
  TS_TAG_NONE = 0,
  TS_TAG_INT = 1,
  TS_TAG_BOOL = 2,
  TS_TAG_FLOAT = 3,
  TS_TAG_TENSOR = 7, /* points to a TSTensor */
  TS_TAG_STRING = 8, /* points to UTF-8 that ends with a zero */
  TS_TAG_BYTES = 9   /* points to a TSBytes */
};

enum { TS_READ_ONLY = 1 }; /* a tensor that the callee must not write */

typedef struct TSValue {
  int32_t tag;
  uint32_t flags;
  union {
    int64_t integer;
    double real;
    void* pointer;
  } as;
} TSValue;

typedef struct TSError {
  char kind[56];  /* the name of a Python exception, such as "ValueError" */
  uint64_t cause; /* what a failing host function put here, or else 0 */
  char message[1024];
} TSError;

typedef struct TSParameter {
  const char* name;
  TSDataType dtype;
  int32_t ndim;           /* -1 for a scalar */
  const int64_t* shape;   /* -1 for a size that is open */
  const char* shape_text; /* such as "(batch, 1000)" */
  bool is_output;
  bool is_optional; /* an input with a default, which TS_TAG_NONE asks for */
} TSParameter;

/* Provides outputs to a call that was given inputs only. `allocate` returns room for a dense
 * tensor, aligned for its elements, or null to fail the call. An empty tensor may get null. */
typedef struct TSAllocator {
  void* (*allocate)(void* user, int32_t output, TSDataType dtype, int32_t ndim,
                    const int64_t* shape);
  void* user;
} TSAllocator;

/* Runs the host's function `name` for compiled code, on any of the call's threads. It may set
 * `result` to a number. To fail the call, it fills in `error` and returns -1. */
typedef int32_t (*TSHostFunction)(void* user, const char* name, const TSValue* arguments,
                                  int32_t count, TSValue* result, TSError* error);

typedef struct TSOptions {
  uint32_t size;       /* sizeof(TSOptions) */
  int32_t threads;     /* 0: TENSORSMITH_THREADS, or else one per core that the process may use */
  TSHostFunction host; /* may be null */
  void* host_user;
} TSOptions;

/* Threads and working memory. Both are taken at first use and kept until `destroy`. */
typedef struct TSInstance TSInstance;

/* A graph of the library's functions, with memory for all its tensors. One thread at a time may
 * use it. */
typedef struct TSExecutor TSExecutor;

typedef struct TSLibrary {
  uint32_t abi_version;
  uint32_t size; /* sizeof(TSLibrary) when the library was compiled */

  /* The description as JSON: functions, signatures, memory, processor features. */
  const char* (*describe)(void);

  /* The calling thread's most recent failure. */
  const TSError* (*last_error)(void);

  /* Functions and their parameters are numbered from 0. Past the last, these give null. */
  const char* (*function_name)(int32_t function);
  const TSParameter* (*parameter)(int32_t function, int32_t position);

  /* The number of the function `name`. */
  int32_t (*find)(const char* name);

  /* Fails if this processor lacks a feature that the library needs. `options` may be null. */
  int32_t (*create)(const TSOptions* options, TSInstance** instance);

  /* No call may be running on `instance`. Destroy every instance before unloading. */
  void (*destroy)(TSInstance* instance);

  /* The number of threads that a call on `instance` may use. */
  int32_t (*threads)(const TSInstance* instance);

  /* Pass every parameter in order, or only the inputs and an allocator. For each argument too
   * few, one of the last optional inputs takes its default. */
  int32_t (*call)(TSInstance* instance, int32_t function, const TSValue* arguments, int32_t count,
                  const TSAllocator* allocator);

  /* Writes the sizes of all outputs to `sizes`, one shape after the other, without running the
   * function or reading the inputs' data. A size that depends on data is -1. */
  int32_t (*output_shapes)(TSInstance* instance, int32_t function, const TSValue* inputs,
                           int32_t count, int64_t* sizes);

  /* Calls the function `number` times with every parameter, and gives the time of all the calls. */
  int32_t (*time)(TSInstance* instance, int32_t function, const TSValue* arguments, int32_t count,
                  int64_t number, double* seconds);

  /* Copies in the contents of a .params file, for a library exported without its weights. Calls
   * that are running keep the weights that they started with. */
  int32_t (*load_params)(TSInstance* instance, const void* data, size_t size);

  /* Reads a graph in TVM's JSON form. Destroy the executor before `instance`. */
  int32_t (*create_executor)(TSInstance* instance, const char* json, size_t size, TSDevice device,
                             TSExecutor** executor);
  void (*destroy_executor)(TSExecutor* executor);

  /* The names of an executor's methods, such as "set_input", and then null. */
  const char* (*executor_method)(int32_t method);

  /* The graph's placeholders, its outputs, and then null. Those that "load_params" has filled are
   * optional. */
  const TSParameter* (*executor_parameter)(const TSExecutor* executor, int32_t position);

  /* `result` may be null. A tensor or a string in it lasts until the executor's next call. */
  int32_t (*executor_call)(TSExecutor* executor, const char* method, const TSValue* arguments,
                           int32_t count, TSValue* result);

  /* An interface that is no part of this one, or null if the library has none of that name. */
  const void* (*extension)(const char* name);
} TSLibrary;

/* The type of the exported `tensorsmith_library`. */
typedef const TSLibrary* (*TSLibraryFunction)(void);

#ifdef __cplusplus
}
#endif

#endif
