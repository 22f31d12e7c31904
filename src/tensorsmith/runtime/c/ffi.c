/* The tvm-ffi calling convention, through which TVM's clients call the library. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

/* Before glibc 2.34 these are in libdl, which any host that opened the library has loaded. */
#pragma weak dlclose
#pragma weak dlopen
#pragma weak dlsym

/* Looked up at each use: the host may have loaded tvm-ffi after this library, or privately. */
static void* host_function(const char* name) {
  if (!dlsym) return NULL;
  void* function = dlsym(RTLD_DEFAULT, name);
  void* host = function ? NULL : dlopen("libtvm_ffi.so", RTLD_LAZY | RTLD_NOLOAD);
  if (host) {
    function = dlsym(host, name);
    dlclose(host);
  }
  return function;
}

static int32_t raise_in_host(void) {
  typedef void (*Raise)(const char* kind, const char* message);
  Raise raise = (Raise)host_function("TVMFFIErrorSetRaisedFromCStr");
  const TSError* error = ts_thread_error();
  if (raise) raise(strcmp(error->kind, "ShapeError") ? error->kind : "ValueError", error->message);
  return -1;
}

int32_t ts_ffi_call(int32_t function, const TSValue* arguments, int32_t count) {
  TSInstance* instance = ts_default_instance();
  return instance && !ts_call(instance, function, arguments, count, NULL) ? 0 : raise_in_host();
}

typedef struct Bytes {
  const char* data;
  size_t size;
} Bytes;

typedef struct String {
  uint64_t counts; /* strong references in the low half, weak ones in the high half */
  int32_t tag;
  uint32_t padding;
  void (*release)(void* object, int flags);
  Bytes bytes;
} String;

static void release_string(void* object, int flags) {
  enum { FREE_BLOCK = 2 };
  if (flags & FREE_BLOCK) free(object);
}

int32_t ts_ffi_string(const char* text, TSValue* result) {
  enum { TAG_STRING = 65 };
  typedef int (*Construct)(const Bytes* bytes, TSValue* result);
  Bytes bytes = {text, strlen(text)};
  /* The host's copy can outlive this library; the object made below cannot. */
  Construct construct = (Construct)host_function("TVMFFIStringFromByteArray");
  if (construct) return construct(&bytes, result);
  String* string = malloc(sizeof *string);
  if (!string) {
    ts_raise(ts_thread_error(), "MemoryError", "cannot allocate a string");
    return raise_in_host();
  }
  *string = (String){(uint64_t)1 << 32 | 1, TAG_STRING, 0, release_string, bytes};
  *result = (TSValue){.tag = TAG_STRING, .as.pointer = string};
  return 0;
}
