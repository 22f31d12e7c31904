/* Calls from TVM, whose streams and OpenCL tensors are its own. */
#include "gpu.h"

static void* tvm_stream(TSDevice device) {
  typedef void* (*Lookup)(int32_t type, int32_t index);
  static _Atomic(Lookup) found;
  Lookup lookup = atomic_load(&found);
  if (!lookup) atomic_store(&found, lookup = (Lookup)ts_tvm_function("TVMFFIEnvGetStream"));
  return lookup ? lookup(device.type, device.index) : NULL;
}

int32_t ts_call_from_tvm(TSInstance* instance, int32_t function, const TSValue* arguments,
                         int32_t count) {
  if (count <= 0 || count > ts_program.functions[function].count) {
    return ts_call(instance, function, arguments, count, NULL);
  }
  TSRequest request = {0};
  TSValue values[count];
  TSTensor tensors[count];
  for (int32_t i = 0, gpu_count; i < count; ++i) {
    const TSTensor* tensor = ts_tensor_in(&arguments[i]);
    values[i] = arguments[i];
    if (!tensor || tensor->device.type != TS_GPU || !tensor->data) continue;
    /* Only for CUDA is TVM's stream the driver's. */
    if (TS_GPU == TS_CUDA) request.options.stream = tvm_stream(tensor->device);
    if (!ts_driver.unwrap) continue;
    TS_TRY(ts_count_gpus(&gpu_count, ts_thread_error()));
    tensors[i] = *tensor;
    tensors[i].data = ts_driver.unwrap(tensor->data);
    values[i] = (TSValue){TS_TAG_TENSOR, 0, {.pointer = &tensors[i]}};
  }
  return ts_request(instance, function, values, count, &request);
}
