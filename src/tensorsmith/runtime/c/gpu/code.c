/* Chooses the device code that suits a GPU, and replaces it on request. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

const TSDeviceCode* ts_embedded_code(int32_t number) {
  bool exists = number >= 0 && number < ts_device_program.code_count;
  return exists ? &ts_device_program.codes[number] : NULL;
}

/* The driver's own spelling of `format`, or null if it cannot load that. */
static const char* known_format(const char* format) {
  const char* const* known = ts_driver.formats;
  while (*known && strcmp(*known, format)) ++known;
  return *known;
}

/* PTX runs on its architecture and all later ones, and a cubin only within its generation. */
static bool suits(const TSDeviceCode* code, const TSDeviceInfo* info) {
  if (!known_format(code->format)) return false;
  if (!code->architecture) return true;
  if (!strcmp(code->format, "cubin") && code->architecture / 10 != info->version_major)
    return false;
  return code->architecture <= 10 * info->version_major + info->version_minor;
}

int32_t ts_load_module(TSQueue* queue, const TSImport* import, void** module) {
  const TSDeviceCode* codes = import ? &import->code : ts_device_program.codes;
  const TSDeviceCode* end = codes + (import ? 1 : ts_device_program.code_count);
  const TSDeviceInfo* info = &queue->gpu->info;
  bool tried = false;
  TSText held = {""};
  for (const TSDeviceCode* code = codes; code < end; ++code) {
    char label[64];
    snprintf(label, sizeof label, code->architecture ? "%s for sm_%d" : "%s", code->format,
             code->architecture);
    ts_list(&held, label);
    if (!suits(code, info)) continue;
    if (!ts_driver_load(queue, code, module)) return 0;
    tried = true;
  }
  if (tried) return -1;
  return ts_raise(queue->error, "RuntimeError",
                  "the library has no code for %s, which is sm_%d%d; it holds %s", info->name,
                  info->version_major, info->version_minor, held.text);
}

/* Every format spells out the names of its kernels. */
static bool mentions(const TSDeviceCode* code, const char* name) {
  size_t length = strlen(name);
  for (size_t at = 0; at + length <= code->size; ++at) {
    const char* here = (const char*)code->data + at;
    if (*here == *name && !memcmp(here, name, length)) return true;
  }
  return false;
}

int32_t ts_replace_code(TSInstance* instance, const TSDeviceCode* code) {
  TSError* error = ts_thread_error();
  if (!instance || !code || !code->format || !code->data) {
    return ts_raise(error, "ValueError", "expected an instance, and code with a format and data");
  }
  const char* format = known_format(code->format);
  if (!format) {
    TSText known = {""};
    for (const char* const* one = ts_driver.formats; *one; ++one) ts_list(&known, *one);
    return ts_raise(error, "ValueError", "a library for %s cannot load '%s'; it loads %s",
                    ts_driver.name, code->format, known.text);
  }
  for (int32_t i = 0; i < ts_device_program.kernel_count; ++i) {
    const char* name = ts_device_program.kernels[i].name;
    if (mentions(code, name)) continue;
    return ts_raise(error, "ValueError",
                    "this code has no kernel '%s'; save it from the same build as the library",
                    name);
  }
  TSImport* kept = calloc(1, sizeof *kept + code->size + 1);
  if (!kept) return ts_raise(error, "MemoryError", "cannot allocate %zu bytes", code->size);
  kept->code = (TSDeviceCode){format, code->architecture, kept + 1, code->size};
  memcpy(kept + 1, code->data, code->size);
  kept->older = atomic_load(&instance->code);
  while (!atomic_compare_exchange_weak(&instance->code, &kept->older, kept)) {
  }
  return 0;
}
