/* Recording errors, and the words for them. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "runtime.h"

TSError* ts_thread_error(void) {
  static _Thread_local TSError error;
  return &error;
}

static int32_t set_kind(TSError* error, const char* kind) {
  snprintf(error->kind, sizeof error->kind, "%s", kind);
  error->cause = 0;
  return -1;
}

int32_t ts_raise(TSError* error, const char* kind, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(error->message, sizeof error->message, format, values);
  va_end(values);
  return set_kind(error, kind);
}

int32_t ts_fail(TSContext* context, const char* kind, const char* message, const int64_t* details) {
  enum { LONGEST_NUMBER = 21 };
  char* out = context->error.message;
  const char* end = out + sizeof context->error.message - LONGEST_NUMBER;
  while (*message && out < end) {
    if (details && message[0] == '{' && message[1] == '}') {
      out += snprintf(out, LONGEST_NUMBER, "%lld", (long long)*details++);
      message += 2;
    } else {
      *out++ = *message++;
    }
  }
  *out = '\0';
  return set_kind(&context->error, kind);
}

int32_t ts_add_origin(TSError* error, const char* what, const char* name) {
  TSError inner = *error;
  ts_raise(error, inner.kind, "%s '%s': %s", what, name, inner.message);
  error->cause = inner.cause;
  return -1;
}

TSText ts_bytes_text(TSBytes bytes) {
  TSText out = {""};
  memcpy(out.text, bytes.data, bytes.size < sizeof out.text ? bytes.size : sizeof out.text - 1);
  return out;
}

TSText ts_dtype_text(TSDataType dtype) {
  static const char* const kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  TSText name = {"bool"};
  if (dtype.code == TS_BOOL) return name;
  int used =
      snprintf(name.text, sizeof name.text, "%s%d",
               dtype.code < TS_BOOL ? kinds[dtype.code] : "an unknown type of width ", dtype.bits);
  if (dtype.lanes != 1) snprintf(name.text + used, 16, "x%d", dtype.lanes);
  return name;
}

TSText ts_device_text(TSDevice device) {
  const char* name = device.type == TS_CPU      ? "cpu"
                     : device.type == TS_CUDA   ? "cuda"
                     : device.type == TS_OPENCL ? "opencl"
                     : device.type == TS_METAL  ? "metal"
                                                : NULL;
  TSText out;
  if (name) snprintf(out.text, sizeof out.text, "%s(%d)", name, device.index);
  if (!name) snprintf(out.text, sizeof out.text, "a device of DLPack type %d", device.type);
  return out;
}

TSText ts_shape_text(int32_t ndim, const int64_t* shape) {
  TSText out = {"("};
  size_t used = 1;
  for (int32_t axis = 0; axis < ndim && used < sizeof out.text - 32; ++axis) {
    used += (size_t)snprintf(out.text + used, 24, axis ? ", %lld" : "%lld", (long long)shape[axis]);
  }
  snprintf(out.text + used, 3, ndim == 1 ? ",)" : ")");
  return out;
}

void ts_list(TSText* list, const char* item) {
  size_t used = strlen(list->text), room = sizeof list->text - used;
  if ((size_t)snprintf(list->text + used, room, used ? ", %s" : "%s", item) >= room) {
    memcpy(list->text + sizeof list->text - sizeof "...", "...", sizeof "...");
  }
}
