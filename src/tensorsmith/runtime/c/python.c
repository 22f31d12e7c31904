/* Calls from CPython, without the cost of ctypes.
 *
 * The loader makes a built-in function of `python_call` below. It lends us Python's functions as
 * pointers, all from the stable ABI, so the library needs neither Python's headers nor its symbols.
 * Only the common case is handled: NumPy arrays, PyTorch's CPU tensors and plain numbers. For
 * anything else `python_call` returns NotImplemented, and the loader takes its general route.
 * runtime/builtin.py mirrors this.
 */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

enum { FEW_ARGUMENTS = 32, MOST_AXES = 8 };
enum { BUFFER_WRITABLE = 0x01, BUFFER_STRIDES_AND_FORMAT = 0x1c };

typedef struct Object Object;

typedef struct Buffer {
  void* data;
  Object* owner;
  ptrdiff_t bytes, item_bytes;
  int is_read_only, ndim;
  const char* format;
  const ptrdiff_t *shape, *strides, *suboffsets;
  void* internal;
} Buffer;

typedef struct Python {
  int (*PyObject_GetBuffer)(Object*, Buffer*, int);
  void (*PyBuffer_Release)(Buffer*);
  Object* (*PyObject_Type)(Object*);
  Object* (*PyObject_CallFunctionObjArgs)(Object*, ...);
  void* (*PyEval_SaveThread)(void);
  void (*PyEval_RestoreThread)(void*);
  void (*PyErr_Clear)(void);
  void (*Py_IncRef)(Object*);
  void (*Py_DecRef)(Object*);
  double (*PyFloat_AsDouble)(Object*);
  long long (*PyLong_AsLongLongAndOverflow)(Object*, int*);
  Object* (*PyLong_FromLongLong)(long long);
  Object* (*PyTuple_New)(ptrdiff_t);
  int (*PyTuple_SetItem)(Object*, ptrdiff_t, Object*);
  Object* (*PyTuple_GetItem)(Object*, ptrdiff_t);
  char* (*PyBytes_AsString)(Object*);
  Object *none, *not_implemented, *int_type, *float_type, *array_type;
  Object* empty; /* takes a shape and a dtype, as numpy.empty does */
} Python;

/* The loader fills this in when it meets PyTorch. */
struct TSTorchExtension {
  int (*describe)(Object*, TSTensor*); /* from DLPack's exchange table */
  Object *is_neg, *false_value, *note_write;
  Object *tensor_type, *parameter_type;
};

/* What a built-in is bound to, in the form of a bytes object. */
typedef struct Binding {
  TSInstance* instance;
  Object* dtypes; /* a tuple, with NumPy's dtype for each output */
  int32_t function;
} Binding;

typedef struct Array {
  Buffer buffer;
  TSTensor tensor;
  int64_t shape[MOST_AXES], strides[MOST_AXES];
} Array;

/* The outputs of a call that was given inputs only. */
typedef struct Results {
  Object* dtypes;
  Object* tuple;
  void* thread;
} Results;

static Python python;
TSTorchExtension ts_torch_extension;

static Object* new_reference(Object* object) {
  python.Py_IncRef(object);
  return object;
}

/* The kind of number that a format of the `struct` module names, or -1. */
static int type_code(const char* format) {
  static const char letters[] = "fdebhilqBHILQ?";
  const char* found = format[0] && !format[1] ? memchr(letters, format[0], sizeof letters) : NULL;
  if (!found) return -1;
  ptrdiff_t at = found - letters;
  return at < 3 ? TS_FLOAT : at < 8 ? TS_INT : at < 13 ? TS_UINT : TS_BOOL;
}

static bool describe_array(Array* array, TSValue* value) {
  const Buffer* buffer = &array->buffer;
  int code = type_code(buffer->format);
  if (code < 0 || buffer->ndim > MOST_AXES) return false;
  int shift = __builtin_ctz((unsigned)buffer->item_bytes);
  for (int axis = 0; axis < buffer->ndim; ++axis) {
    if (buffer->strides[axis] & (buffer->item_bytes - 1)) return false;
    array->shape[axis] = buffer->shape[axis];
    array->strides[axis] = buffer->strides[axis] >> shift;
  }
  TSDataType dtype = {(uint8_t)code, (uint8_t)(8 * buffer->item_bytes), 1};
  array->tensor =
      (TSTensor){buffer->data, {TS_CPU, 0}, buffer->ndim, dtype, array->shape, array->strides, 0};
  *value = (TSValue){TS_TAG_TENSOR, buffer->is_read_only ? TS_READ_ONLY : 0, {0}};
  value->as.pointer = &array->tensor;
  return true;
}

/* PyTorch negates some views lazily, and leaves that out of their description. */
static bool describe_torch(Object* item, TSTensor* tensor, TSValue* value) {
  const TSTorchExtension* torch = &ts_torch_extension;
  Object* is_neg = python.PyObject_CallFunctionObjArgs(torch->is_neg, item, NULL);
  python.Py_DecRef(is_neg);
  if (is_neg != torch->false_value || torch->describe(item, tensor)) {
    python.PyErr_Clear();
    return false;
  }
  *value = (TSValue){.tag = TS_TAG_TENSOR, .as.pointer = tensor};
  return tensor->device.type == TS_CPU;
}

/* On a failure the general route tries again, and reports it. */
static bool note_write(Object* tensor) {
  Object* result = python.PyObject_CallFunctionObjArgs(ts_torch_extension.note_write, tensor, NULL);
  if (!result) python.PyErr_Clear();
  python.Py_DecRef(result);
  return result;
}

/* Leaves `array->buffer.owner` set if there is a buffer to release. */
static bool from_python(Object* item, const TSParameter* parameter, Array* array, TSValue* value) {
  Object* type = python.PyObject_Type(item);
  python.Py_DecRef(type);
  array->buffer.owner = NULL;
  if (item == python.none && parameter->is_optional) {
    *value = (TSValue){0};
    return true;
  }
  if (parameter->ndim >= 0) {
    if (type == ts_torch_extension.tensor_type || type == ts_torch_extension.parameter_type) {
      return describe_torch(item, &array->tensor, value) &&
             (!parameter->is_output || note_write(item));
    }
    if (type != python.array_type) return false;
    if (!python.PyObject_GetBuffer(item, &array->buffer, BUFFER_STRIDES_AND_FORMAT)) {
      return describe_array(array, value);
    }
    python.PyErr_Clear();
    return false;
  }
  if (type == python.float_type) {
    *value = (TSValue){.tag = TS_TAG_FLOAT, .as.real = python.PyFloat_AsDouble(item)};
    return true;
  }
  if (type != python.int_type) return false;
  int overflow;
  int64_t integer = python.PyLong_AsLongLongAndOverflow(item, &overflow);
  *value = (TSValue){.tag = TS_TAG_INT, .as.integer = integer};
  return !overflow && (integer >= 0 || parameter->dtype.code != TS_UINT);
}

static Object* new_array(Object* dtype, int32_t ndim, const int64_t* shape) {
  Object* sizes = python.PyTuple_New(ndim);
  bool whole = sizes;
  for (int32_t axis = 0; whole && axis < ndim; ++axis) {
    Object* size = python.PyLong_FromLongLong(shape[axis]);
    whole = size && !python.PyTuple_SetItem(sizes, axis, size);
  }
  Object* array =
      whole ? python.PyObject_CallFunctionObjArgs(python.empty, sizes, dtype, NULL) : NULL;
  python.Py_DecRef(sizes);
  return array;
}

static void* allocate_array(void* user, int32_t output, TSDataType dtype, int32_t ndim,
                            const int64_t* shape) {
  (void)dtype;
  Results* results = user;
  python.PyEval_RestoreThread(results->thread);
  Object* array = new_array(python.PyTuple_GetItem(results->dtypes, output), ndim, shape);
  Buffer buffer;
  void* data = NULL;
  if (array && !python.PyTuple_SetItem(results->tuple, output, array) &&
      !python.PyObject_GetBuffer(array, &buffer, BUFFER_WRITABLE)) {
    data = buffer.data;
    python.PyBuffer_Release(&buffer);
  } else {
    python.PyErr_Clear();
  }
  results->thread = python.PyEval_SaveThread();
  return data;
}

/* Gives the tuple of the outputs that it allocated, or None if the call failed. */
static Object* call_unlocked(const Binding* binding, const TSValue* values, int32_t count,
                             int32_t missing) {
  Results results = {binding->dtypes, python.PyTuple_New(missing), NULL};
  if (!results.tuple) return NULL;
  for (int32_t i = 0; i < missing; ++i) {
    python.PyTuple_SetItem(results.tuple, i, new_reference(python.none));
  }
  TSAllocator allocator = {allocate_array, &results};
  results.thread = python.PyEval_SaveThread();
  int32_t status =
      ts_call(binding->instance, binding->function, values, count, missing ? &allocator : NULL);
  python.PyEval_RestoreThread(results.thread);
  if (!status) return results.tuple;
  python.Py_DecRef(results.tuple);
  return new_reference(python.none);
}

static Object* python_call(Object* self, Object* const* items, ptrdiff_t count) {
  Binding binding;
  memcpy(&binding, python.PyBytes_AsString(self), sizeof binding);
  const TSFunction* function = &ts_program.functions[binding.function];
  int32_t missing = 0;
  for (int32_t i = 0; count != function->count && i < function->count; ++i) {
    missing += function->parameters[i].is_output;
  }
  bool handled = count + missing == function->count;
  /* A decoder has two arguments for each layer. */
  Array few[FEW_ARGUMENTS], *arrays = few;
  TSValue few_values[FEW_ARGUMENTS], *values = few_values;
  if (handled && count > FEW_ARGUMENTS) {
    arrays = malloc((size_t)count * (sizeof *arrays + sizeof *values));
    handled = arrays;
    values = handled ? (TSValue*)(arrays + count) : NULL;
  }
  int32_t done = 0;
  for (const TSParameter* parameter = function->parameters; handled && done < count; ++parameter) {
    if (missing && parameter->is_output) continue;
    handled = from_python(items[done], parameter, &arrays[done], &values[done]);
    ++done;
  }
  Object* result = handled ? call_unlocked(&binding, values, done, missing)
                           : new_reference(python.not_implemented);
  while (done--) {
    if (arrays[done].buffer.owner) python.PyBuffer_Release(&arrays[done].buffer);
  }
  if (arrays != few) free(arrays);
  return result;
}

const TSPythonExtension ts_python_extension = {&python, sizeof python, (void (*)(void))python_call};
