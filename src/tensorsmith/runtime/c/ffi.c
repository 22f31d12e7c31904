/* The tvm-ffi calling convention, through which TVM's clients call the library. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

#if defined(_WIN32)
#define TVM_FFI_LIBRARY "tvm_ffi.dll"
#elif defined(__APPLE__)
#define TVM_FFI_LIBRARY "libtvm_ffi.dylib"
#else
#define TVM_FFI_LIBRARY "libtvm_ffi.so"
#endif

/* Looked up at each use: the host may have loaded tvm-ffi after this library, or privately. */
void* ts_tvm_function(const char* name) { return ts_host_symbol(TVM_FFI_LIBRARY, name); }

static int32_t raise_in_host(void) {
  typedef void (*Raise)(const char* kind, const char* message);
  Raise raise = (Raise)ts_tvm_function("TVMFFIErrorSetRaisedFromCStr");
  const TSError* error = ts_thread_error();
  if (raise) raise(strcmp(error->kind, "ShapeError") ? error->kind : "ValueError", error->message);
  return -1;
}

int32_t ts_ffi_call(int32_t function, const TSValue* arguments, int32_t count) {
  TSInstance* instance = ts_default_instance();
  bool failed = !instance || (TS_GPU ? ts_call_from_tvm(instance, function, arguments, count)
                                     : ts_call(instance, function, arguments, count, NULL));
  return failed ? raise_in_host() : 0;
}

typedef struct ObjectHeader {
  uint64_t counts; /* strong references in the low half, weak ones in the high half */
  int32_t tag;
  uint32_t padding;
  _Alignas(8) void (*release)(void* object, int flags);
} ObjectHeader;

typedef struct StringObject {
  ObjectHeader header;
  TSBytes bytes;
} StringObject;

typedef struct ErrorObject {
  ObjectHeader header;
  TSBytes kind, message;
} ErrorObject;

int32_t ts_ffi_load_params(const TSValue* arguments, int32_t count) {
  enum { TAG_BYTES_OBJECT = 66 };
  int32_t tag = count == 1 ? arguments->tag : TS_TAG_NONE;
  if (tag != TS_TAG_BYTES && tag != TAG_BYTES_OBJECT) {
    ts_raise(ts_thread_error(), "TypeError", "expected the bytes of a .params file");
    return raise_in_host();
  }
  void* pointer = arguments->as.pointer;
  const TSBytes* bytes = tag == TS_TAG_BYTES ? pointer : &((StringObject*)pointer)->bytes;
  TSInstance* instance = ts_default_instance();
  return instance && !ts_load_params(instance, bytes->data, bytes->size) ? 0 : raise_in_host();
}

static void release_string(void* object, int flags) {
  enum { FREE_BLOCK = 2 };
  if (flags & FREE_BLOCK) free(object);
}

int32_t ts_ffi_string(const char* text, TSValue* result) {
  enum { TAG_STRING = 65 };
  typedef int (*Construct)(const TSBytes* bytes, TSValue* result);
  TSBytes bytes = {text, strlen(text)};
  /* The host's copy can outlive this library; the object made below cannot. */
  Construct construct = (Construct)ts_tvm_function("TVMFFIStringFromByteArray");
  if (construct) return construct(&bytes, result);
  StringObject* string = malloc(sizeof *string);
  if (!string) {
    ts_raise(ts_thread_error(), "MemoryError", "cannot allocate a string");
    return raise_in_host();
  }
  *string = (StringObject){{(uint64_t)1 << 32 | 1, TAG_STRING, 0, release_string}, bytes};
  *result = (TSValue){.tag = TAG_STRING, .as.pointer = string};
  return 0;
}

static void release_in_host(void* object) {
  ((int (*)(void*))ts_tvm_function("TVMFFIObjectDecRef"))(object);
}

static int32_t take_host_error(TSError* error) {
  ErrorObject* raised = NULL;
  ((void (*)(ErrorObject**))ts_tvm_function("TVMFFIErrorMoveFromRaised"))(&raised);
  if (!raised) return -1;
  ts_raise(error, "", "%.*s", (int)raised->message.size, (const char*)raised->message.data);
  snprintf(error->kind, sizeof error->kind, "%.*s", (int)raised->kind.size,
           (const char*)raised->kind.data);
  release_in_host(raised);
  return -1;
}

/* DLPack's DLManagedTensor, and a copy of its shape. */
typedef struct ManagedTensor {
  TSTensor tensor;
  void* context;
  void (*release)(void* self);
  int64_t shape[];
} ManagedTensor;

/* tvm-ffi has no flags, and its Python side crashes on a tensor that is not one of its objects. */
static int32_t lend_to_host(const TSValue* value, TSValue* lent, TSError* error) {
  enum { TENSOR_OBJECT = 70 };
  typedef int (*Adopt)(ManagedTensor * managed, int32_t alignment, int32_t dense, void** object);
  *lent = *value;
  if (value->tag != TS_TAG_TENSOR) return 0;
  const TSTensor* tensor = value->as.pointer;
  ManagedTensor* managed = malloc(sizeof *managed + (size_t)tensor->ndim * sizeof(int64_t));
  if (!managed) return ts_raise(error, "MemoryError", "cannot allocate a tensor's shape");
  *managed = (ManagedTensor){*tensor, NULL, free};
  for (int32_t axis = 0; axis < tensor->ndim; ++axis) managed->shape[axis] = tensor->shape[axis];
  managed->tensor.shape = managed->shape;
  *lent = (TSValue){.tag = TENSOR_OBJECT};
  if (!((Adopt)ts_tvm_function("TVMFFITensorFromDLPack"))(managed, 0, 0, &lent->as.pointer))
    return 0;
  free(managed);
  return take_host_error(error);
}

static void discard_in_host(const TSValue* value) {
  enum { FIRST_OBJECT_TAG = 64 };
  if (value->tag >= FIRST_OBJECT_TAG) release_in_host(value->as.pointer);
}

/* The default instance finds global functions in tvm-ffi's registry. */
int32_t ts_call_tvm_host(void* user, const char* name, const TSValue* arguments, int32_t count,
                         TSValue* result, TSError* error) {
  (void)user;
  typedef int (*Find)(const TSBytes* name, void** function);
  typedef int (*Call)(void* function, TSValue* arguments, int32_t count, TSValue* result);
  Find find_global = (Find)ts_tvm_function("TVMFFIFunctionGetGlobal");
  void* function = NULL;
  if (find_global && find_global(&(TSBytes){name, strlen(name)}, &function)) {
    return take_host_error(error);
  }
  if (!function)
    return ts_raise(error, "KeyError", "no global function is registered as '%s'", name);
  TSValue lent[count + 1];
  int32_t done = 0, status = -1;
  while (done < count && !lend_to_host(&arguments[done], &lent[done], error)) ++done;
  if (done == count) {
    int failed = ((Call)ts_tvm_function("TVMFFIFunctionCall"))(function, lent, count, result);
    status = failed ? take_host_error(error) : 0;
  }
  while (done--) discard_in_host(&lent[done]);
  discard_in_host(result);
  if (result->tag > TS_TAG_FLOAT) *result = (TSValue){0};
  release_in_host(function);
  return status;
}
