/* Recording errors. */
#include <stdarg.h>
#include <stdio.h>

#include "runtime.h"

TSError* ts_thread_error(void) {
  static _Thread_local TSError error;
  if (!error.kind) error.kind = "";
  return &error;
}

int32_t ts_raise(TSError* error, const char* kind, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(error->message, sizeof error->message, format, values);
  va_end(values);
  error->kind = kind;
  return -1;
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
  context->error.kind = kind;
  return -1;
}
