/* The C interface of a library compiled by tensorsmith.
 *
 * A library exports `tensorsmith_library`, which gives a table of functions. There is nothing to
 * link against: open the library, look that symbol up, and call through the table. Later versions
 * of the interface only append to the structures here.
 *
 * Functions that return an int32_t give 0 on success. On failure they give -1, and `last_error`
 * says why. All may be called from any number of threads at once.
 */
#ifndef TENSORSMITH_H
#define TENSORSMITH_H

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

/* An argument, laid out and tagged as in tvm-ffi. */
enum {
  TS_TAG_NONE = 0,
  TS_TAG_INT = 1,
  TS_TAG_BOOL = 2,
  TS_TAG_FLOAT = 3,
  TS_TAG_TENSOR = 7 /* `as.pointer` is a TSTensor, borrowed for the call */
};

typedef struct TSValue {
  int32_t tag;
  uint32_t reserved; /* zero */
  union {
    int64_t integer;
    double real;
    void* pointer;
  } as;
} TSValue;

typedef struct TSError {
  const char* kind; /* the name of a Python exception, such as "ValueError" */
  char message[1024];
} TSError;

/* Provides outputs to a call that was given inputs only. `allocate` returns room for a dense
 * tensor, aligned for its elements, or null to fail the call. An empty tensor may get null. */
typedef struct TSAllocator {
  void* (*allocate)(void* user, int32_t output, TSDataType dtype, int32_t ndim,
                    const int64_t* shape);
  void* user;
} TSAllocator;

typedef struct TSOptions {
  uint32_t size;   /* sizeof(TSOptions) */
  int32_t threads; /* 0: TENSORSMITH_THREADS, or else one per core that the process may use */
} TSOptions;

/* Threads and working memory. Both are taken at first use and kept until `destroy`. */
typedef struct TSInstance TSInstance;

typedef struct TSLibrary {
  uint32_t abi_version;
  uint32_t size; /* sizeof(TSLibrary) when the library was compiled */

  /* The description as JSON: functions, signatures, memory, processor features. */
  const char* (*describe)(void);

  /* The calling thread's most recent failure. */
  const TSError* (*last_error)(void);

  /* Fails if this processor lacks a feature that the library needs. `options` may be null. */
  int32_t (*create)(const TSOptions* options, TSInstance** instance);

  /* No call may be running on `instance`. Destroy every instance before unloading. */
  void (*destroy)(TSInstance* instance);

  /* The number of threads that a call on `instance` may use. */
  int32_t (*threads)(const TSInstance* instance);

  /* The number of the function `name`, or -1. */
  int32_t (*find)(const char* name);

  /* Pass every parameter in order, or only the inputs and an allocator. */
  int32_t (*call)(TSInstance* instance, int32_t function, const TSValue* arguments, int32_t count,
                  const TSAllocator* allocator);

  /* Writes the sizes of all outputs to `sizes`, one shape after the other, without running the
   * function or reading the inputs' data. A size that depends on data is -1. */
  int32_t (*output_shapes)(TSInstance* instance, int32_t function, const TSValue* inputs,
                           int32_t count, int64_t* sizes);
} TSLibrary;

/* The type of the exported `tensorsmith_library`. */
typedef const TSLibrary* (*TSLibraryFunction)(void);

#ifdef __cplusplus
}
#endif

#endif
