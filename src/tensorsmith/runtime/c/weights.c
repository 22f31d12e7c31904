/* Weights that come from a .params file, for a library that was exported without them. */
#include <string.h>

#include "params.h"

struct TSWeights {
  TSWeights* next; /* among those retired */
  uint64_t serial;
  _Alignas(TS_CACHE_LINE) char data[];
};

int32_t ts_find_weights(const TSInstance* instance, const void** weights, TSError* error) {
  *weights = ts_program.weights;
  if (*weights) return 0;
  const TSWeights* loaded = atomic_load(&instance->weights);
  if (!loaded) {
    return ts_raise(error, "RuntimeError",
                    "this library was exported without its weights; load its .params file first");
  }
  *weights = loaded->data;
  return 0;
}

uint64_t ts_weights_serial(const void* weights) {
  if (ts_program.weights) return 0;
  return ((const TSWeights*)((const char*)weights - offsetof(TSWeights, data)))->serial;
}

static void retire(TSInstance* instance, TSWeights* weights) {
  weights->next = atomic_load(&instance->retired_weights);
  while (!atomic_compare_exchange_weak(&instance->retired_weights, &weights->next, weights)) {
  }
}

/* A running call keeps the weights that it started with, so they go only if no call is running. */
static void replace_weights(TSInstance* instance, TSWeights* fresh) {
  TSWeights* old = atomic_exchange(&instance->weights, fresh);
  if (old) retire(instance, old);
  old = atomic_exchange(&instance->retired_weights, NULL);
  bool in_use = fresh && !ts_workspaces_idle(instance);
  for (TSWeights* next; old; old = next) {
    next = old->next;
    if (in_use) {
      retire(instance, old);
    } else {
      ts_free_aligned(old);
    }
  }
}

void ts_free_weights(TSInstance* instance) { replace_weights(instance, NULL); }

int32_t ts_load_params(TSInstance* instance, const void* data, size_t size) {
  TSError* error = ts_thread_error();
  if (!TS_HOLDS_PARAMS || ts_program.weights) {
    return ts_raise(error, "ValueError", "this library takes no .params file; %s",
                    ts_program.layout ? "give it to the graph executor" : "it holds its weights");
  }
  TSParams params;
  TSRecord record;
  TS_TRY(ts_open_params((TSBytes){data, size}, ts_program.layout, &params, error));
  if (!ts_next_record(&params, &record) || !ts_bytes_equal(record.name, "weights") ||
      record.data.size != ts_program.weight_bytes) {
    return ts_raise(error, "ValueError", "the .params file should hold 'weights', of %llu bytes",
                    (unsigned long long)ts_program.weight_bytes);
  }
  TSWeights* weights = ts_allocate_aligned(sizeof *weights + record.data.size);
  if (!weights) {
    return ts_raise(error, "MemoryError", "cannot allocate %zu bytes of weights", record.data.size);
  }
  static _Atomic uint64_t loads;
  weights->serial = ++loads;
  memcpy(weights->data, record.data.data, record.data.size);
  replace_weights(instance, weights);
  return 0;
}
