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

enum { TS_CPU = 1, TS_CUDA = 2, TS_OPENCL = 4, TS_METAL = 8 };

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

typedef struct TSDeviceInfo {
  uint32_t size;                        /* the caller sets this to sizeof(TSDeviceInfo) */
  int32_t version_major, version_minor; /* CUDA's compute capability, or OpenCL's version */
  int32_t multiprocessors, warp_size;   /* 0 if the driver does not say */
  int64_t memory_bytes;
  int64_t max_shared_bytes; /* for one block */
  int64_t max_threads;      /* in one block */
  int64_t max_block[3], max_grid[3];
  char name[256];
} TSDeviceInfo;

/* All of a library's kernels, in one form. A zero byte follows `data`. */
typedef struct TSDeviceCode {
  const char* format;   /* "cubin", "ptx", "cu", "cl", "metallib" or "metal" */
  int32_t architecture; /* such as 80 for sm_80, or else 0 */
  const void* data;
  size_t size;
} TSDeviceCode;

typedef struct TSCallOptions {
  uint32_t size;                /* sizeof(TSCallOptions) */
  int32_t device;               /* the index of the device, if no tensor is on one */
  void* stream;                 /* may be null */
  const TSAllocator* allocator; /* may be null */
  bool allocates_on_device;     /* whether `allocator` returns the device's memory */
} TSCallOptions;

/* What a library for a GPU adds.
 *
 * The `data` of a device tensor is a CUdeviceptr, a cl_mem or an id<MTLBuffer>, from `allocate` or
 * from anyone else. A stream is a CUstream, a cl_command_queue or an id<MTLCommandQueue>. Work on a
 * stream may still be running when the function that started it returns. A null stream is CUDA's
 * default one; with OpenCL and Metal it means that the function waits. What involves host memory is
 * always complete on return.
 */
typedef struct TSDevices {
  uint32_t size; /* sizeof(TSDevices) when the library was compiled */
  int32_t type;  /* TS_CUDA, TS_OPENCL or TS_METAL */

  /* The number of devices. If it is 0, `last_error` says why. */
  int32_t (*count)(void);
  int32_t (*info)(int32_t device, TSDeviceInfo* info);

  /* Any library of the same type may use the memory, and release it. */
  int32_t (*allocate)(int32_t device, size_t bytes, void** data);
  void (*release)(int32_t device, void* data);

  /* Copies between tensors of one dtype and shape. Each is on the host or on a device. */
  int32_t (*copy)(const TSTensor* from, const TSTensor* to, void* stream);

  /* Waits for the work on `stream`. With CUDA and a null stream, that is all the device's work. */
  int32_t (*synchronize)(int32_t device, void* stream);

  /* As the library's `call`, which is this with null `options`. */
  int32_t (*call)(TSInstance* instance, int32_t function, const TSValue* arguments, int32_t count,
                  const TSCallOptions* options);

  /* The forms of device code that the library holds, and then null. */
  const TSDeviceCode* (*code)(int32_t number);

  /* Has `instance` run a copy of `code` instead, which must define the same kernels. Calls that are
   * running keep the code that they started with. */
  int32_t (*load_code)(TSInstance* instance, const TSDeviceCode* code);
} TSDevices;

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

  /* Calls the function `number` times with every parameter, and gives the time of all the calls.
   * A GPU library copies host tensors once, and gives the time by the device's clock. */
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

  /* Null in a library for the CPU. Older libraries end before this member: see `ts_devices`. */
  const TSDevices* devices;
} TSLibrary;

/* The GPU interface of `library`, or null if it has none. */
static inline const TSDevices* ts_devices(const TSLibrary* library) {
  return library->size > offsetof(TSLibrary, devices) ? library->devices : NULL;
}

/* The type of the exported `tensorsmith_library`. */
typedef const TSLibrary* (*TSLibraryFunction)(void);

#ifdef __cplusplus
}
#endif

#endif

/* The loader, for Linux, Android and Apple's systems. Before glibc 2.34, link with -ldl. */
#if !defined(TS_NO_LOADER) && !defined(TS_HAS_LOADER) && (defined(__unix__) || defined(__APPLE__))
#define TS_HAS_LOADER

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct TSLoaded {
  const TSLibrary* library;
  void* handle;
} TSLoaded;

/* Names that end with an underscore are private. */

__attribute__((format(printf, 2, 3))) static inline int32_t ts_refuse_(TSError* error,
                                                                       const char* format, ...) {
  va_list values;
  va_start(values, format);
  memset(error, 0, sizeof *error);
  strcpy(error->kind, "OSError");
  vsnprintf(error->message, sizeof error->message, format, values);
  va_end(values);
  return -1;
}

/* Where `text` first lies at or after `at`, or else `size`. */
static inline size_t ts_search_(const char* file, size_t size, size_t at, const char* text) {
  for (size_t length = strlen(text); at + length <= size; ++at) {
    if (file[at] == text[0] && !memcmp(file + at, text, length)) return at;
  }
  return size;
}

/* A little-endian field, or 0 beyond the end of the file. */
static inline uint64_t ts_field_(const char* file, size_t size, uint64_t at, size_t bytes) {
  uint64_t value = 0;
  if (at <= size && bytes <= size - at) memcpy(&value, file + at, bytes);
  return value;
}

/* Whether the file reaches `end`, and has only zeros in the `bytes` before it. */
static inline bool ts_zeros_before_(const char* file, size_t size, uint64_t end, uint64_t bytes) {
  if (end > size || end < bytes) return false;
  while (bytes && !file[end - bytes]) --bytes;
  return !bytes;
}

/* The least length that the file's own headers allow, or 0 if it is neither ELF nor Mach-O. `blank`
 * says if zeros stand for its last part: a table of sections, names of symbols or a signature. */
static inline uint64_t ts_whole_length_(const char* file, size_t size, bool* blank) {
  uint64_t magic = ts_field_(file, size, 0, 4), end = 64, signature = 0;
  if (magic == 0x464c457f) {
    uint64_t sections = ts_field_(file, size, 58, 2) * ts_field_(file, size, 60, 2);
    if (!sections) return end;
    end = ts_field_(file, size, 40, 8) + sections;
    *blank = ts_zeros_before_(file, size, end, 16);
    return end;
  }
  if (magic != 0xfeedfacf) return 0;
  for (uint64_t at = 32, left = ts_field_(file, size, 16, 4); left && at < size; --left) {
    uint64_t command = ts_field_(file, size, at, 4);
    uint64_t last = ts_field_(file, size, at + 40, 8) + ts_field_(file, size, at + 48, 8);
    if (command == 0x19 && last > end) end = last;
    if (command == 0x1d) signature = ts_field_(file, size, at + 8, 4);
    at += ts_field_(file, size, at + 4, 4);
  }
  uint64_t length = __builtin_bswap32((uint32_t)ts_field_(file, size, signature + 4, 4));
  *blank = ts_zeros_before_(file, size, signature ? signature + (length ? length : 32) : end, 32);
  return end;
}

static inline int32_t ts_check_machine_(const char* triple, int length, const char* path,
                                        TSError* error) {
#if defined(__x86_64__)
  const char* architecture = "x86_64-";
#elif defined(__aarch64__)
  const char* architecture = "aarch64-";
#elif defined(__riscv)
  const char* architecture = "riscv64-";
#else
  const char* architecture = "unknown-";
#endif
  if (ts_search_(triple, (size_t)length, 0, architecture) == 0) return 0;
  return ts_refuse_(error, "%s was compiled for %.*s, and this machine is %.*s", path, length,
                    triple, (int)strlen(architecture) - 1, architecture);
}

static inline int32_t ts_check_file_(const char* file, size_t size, const char* path,
                                     TSError* error) {
  enum { FORMAT_VERSION = 1, RECORD_HEADER = 32 };
  bool blank = false;
  uint64_t needed = ts_whole_length_(file, size, &blank);
  if (blank) return ts_refuse_(error, "%s is damaged: it ends in zeros", path);
  size_t start = needed ? ts_search_(file, size, 0, "\x89tensorsmith\r\n\x1a\n") : size;
  if (start == size && size >= needed) {
    bool by_tvm = needed && ts_search_(file, size, 0, "__tvm_") < size;
    return ts_refuse_(error, "%s is not a tensorsmith library%s", path,
                      by_tvm ? ": it is a library built by TVM" : "");
  }
  /* `strip` shortens a library and leaves it whole. Its own headers then vouch for it. */
  uint64_t recorded = ts_field_(file, size, start + 24, 8);
  if (size < needed || size - start < RECORD_HEADER || (size < recorded && needed <= start)) {
    return ts_refuse_(error, "%s is cut short: it has %zu of %llu bytes", path, size,
                      (unsigned long long)(needed > recorded ? needed : recorded));
  }
  unsigned version = (unsigned)ts_field_(file, size, start + 16, 4);
  if (version > FORMAT_VERSION) {
    return ts_refuse_(error, "%s has format version %u, expected %d at most", path, version,
                      (int)FORMAT_VERSION);
  }
  const char* key = "\"triple\": \"";
  size_t triple = ts_search_(file, size, start, key) + strlen(key);
  size_t end = ts_search_(file, size, triple, "\"");
  if (end == size || end - triple > 64) return ts_refuse_(error, "%s is damaged", path);
  return ts_check_machine_(file + triple, (int)(end - triple), path, error);
}

static inline int32_t ts_validate_(const char* path, struct stat* status, TSError* error) {
  int descriptor = open(path, O_RDONLY | O_NONBLOCK);
  if (descriptor < 0) return ts_refuse_(error, "cannot read %s: %s", path, strerror(errno));
  bool is_file = !fstat(descriptor, status) && S_ISREG(status->st_mode);
  size_t size = is_file ? (size_t)status->st_size : 0;
  void* file = size ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : MAP_FAILED;
  close(descriptor);
  if (!is_file) return ts_refuse_(error, "cannot read %s: it is a folder or a device", path);
  if (!size) return ts_refuse_(error, "%s is empty", path);
  if (file == MAP_FAILED) return ts_refuse_(error, "cannot map %s into memory", path);
  int32_t result = ts_check_file_((const char*)file, size, path, error);
  munmap(file, size);
  return result;
}

/* `dlopen` returns what it already has under a name, even if the file was replaced since. So the
 * name that it gets spells out the file's identity, in slashes and dots that lead nowhere. */
static inline void* ts_open_by_identity_(const char* path, const struct stat* status) {
  char detour[2 * 128 + 1], *out = detour, spelled[8192];
  for (int bit = 0; bit < 128; ++bit) {
    uint64_t word = bit < 64 ? (uint64_t)status->st_dev : (uint64_t)status->st_ino;
    *out++ = '/';
    if (word >> (63 - bit % 64) & 1) *out++ = '.';
  }
  *out = '\0';
  const char* slash = strrchr(path, '/');
  int length = snprintf(spelled, sizeof spelled, "%.*s%s/%s", slash ? (int)(slash - path) : 1,
                        slash ? path : ".", detour, slash ? slash + 1 : path);
  return dlopen(length < (int)sizeof spelled ? spelled : path, RTLD_NOW | RTLD_LOCAL);
}

/* Destroy the library's instances first. */
static inline void ts_close(TSLoaded* loaded) {
  if (loaded->handle) dlclose(loaded->handle);
  memset(loaded, 0, sizeof *loaded);
}

/* Checks that `path` is a whole library of ours for this machine, and only then loads it. On
 * failure it returns -1 and fills in `error`. */
static inline int32_t ts_open(const char* path, TSLoaded* loaded, TSError* error) {
  struct stat before, after;
  memset(loaded, 0, sizeof *loaded);
  if (ts_validate_(path, &before, error)) return -1;
  loaded->handle = ts_open_by_identity_(path, &before);
  void* symbol = loaded->handle ? dlsym(loaded->handle, "tensorsmith_library") : NULL;
  TSLibraryFunction entry;
  memcpy(&entry, &symbol, sizeof entry);
  if (!symbol) {
    const char* reason = dlerror();
    const char* after_name = reason ? strstr(reason, ": ") : NULL;
    ts_refuse_(error, "cannot load %s%s", path, after_name ? after_name : "");
  } else if (stat(path, &after) || after.st_dev != before.st_dev || after.st_ino != before.st_ino) {
    ts_refuse_(error, "%s was replaced while it was being loaded; try again", path);
  } else if (entry()->abi_version != TS_ABI_VERSION) {
    ts_refuse_(error, "%s has ABI version %u, expected %d", path, (unsigned)entry()->abi_version,
               TS_ABI_VERSION);
  } else {
    loaded->library = entry();
    return 0;
  }
  ts_close(loaded);
  return -1;
}

#endif
