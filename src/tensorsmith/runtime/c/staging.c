/* Kernels want dense, aligned and disjoint tensors. Any other goes through a copy. */
#include <string.h>

#include "runtime.h"

static char* first_element(const TSTensor* tensor) {
  return tensor->data ? (char*)tensor->data + tensor->byte_offset : NULL;
}

static int64_t element_bytes(const TSTensor* tensor) { return tensor->dtype.bits / 8; }

static int64_t dense_bytes(const TSTensor* tensor) {
  int64_t bytes = element_bytes(tensor);
  for (int32_t axis = 0; axis < tensor->ndim; ++axis) bytes *= tensor->shape[axis];
  return bytes;
}

static bool is_dense(const TSTensor* tensor) {
  int64_t expected = 1;
  for (int32_t axis = tensor->ndim - 1; tensor->strides && axis >= 0; --axis) {
    if (tensor->shape[axis] != 1 && tensor->strides[axis] != expected) return false;
    expected *= tensor->shape[axis];
  }
  return true;
}

static bool repeats_elements(const TSTensor* tensor) {
  for (int32_t axis = 0; tensor->strides && axis < tensor->ndim; ++axis) {
    if (tensor->shape[axis] > 1 && tensor->strides[axis] == 0) return true;
  }
  return false;
}

/* Copies the axes from `axis` on, in either direction. Returns the end of the dense side. */
static char* copy(const TSTensor* tensor, int32_t axis, char* strided, char* dense, bool to_dense) {
  int64_t bytes = element_bytes(tensor);
  if (axis == tensor->ndim || !tensor->strides) {
    bytes = tensor->strides ? bytes : dense_bytes(tensor);
  } else if (axis == tensor->ndim - 1 && tensor->strides[axis] == 1) {
    bytes *= tensor->shape[axis];
  } else {
    for (int64_t i = 0; i < tensor->shape[axis]; ++i) {
      dense = copy(tensor, axis + 1, strided + i * tensor->strides[axis] * bytes, dense, to_dense);
    }
    return dense;
  }
  memcpy(to_dense ? dense : strided, to_dense ? strided : dense, (size_t)bytes);
  return dense + bytes;
}

static int32_t stage(TSContext* context, TSArgument* argument, bool is_output) {
  const TSTensor* tensor = argument->tensor;
  argument->data = ts_push(context, dense_bytes(tensor));
  if (!argument->data) return -1;
  if (!is_output) copy(tensor, 0, first_element(tensor), argument->data, true);
  return 0;
}

static bool overlap(const TSArgument* a, const TSArgument* b) {
  if (!a->tensor || !b->tensor) return false;
  uintptr_t x = (uintptr_t)a->data, y = (uintptr_t)b->data;
  uintptr_t x_bytes = (uintptr_t)dense_bytes(a->tensor), y_bytes = (uintptr_t)dense_bytes(b->tensor);
  return x_bytes && y_bytes && x < y + y_bytes && y < x + x_bytes;
}

int32_t ts_stage_arguments(TSContext* context, TSFrame* frame) {
  const TSParameter* parameters = frame->function->parameters;
  TSArgument* arguments = frame->arguments;
  for (int32_t i = 0; i < frame->function->count; ++i) {
    const TSTensor* tensor = arguments[i].tensor;
    if (!tensor) continue;
    arguments[i].data = first_element(tensor);
    if (!dense_bytes(tensor)) continue;
    if (!tensor->data) {
      return ts_raise(&context->error, "ValueError", "'%s' has no data", parameters[i].name);
    }
    if (parameters[i].is_output && repeats_elements(tensor)) {
      return ts_raise(&context->error, "ValueError",
                      "output '%s' is a broadcast view, whose elements share memory",
                      parameters[i].name);
    }
    bool aligned = ((uintptr_t)arguments[i].data & (uintptr_t)(element_bytes(tensor) - 1)) == 0;
    if (!aligned || !is_dense(tensor)) TS_TRY(stage(context, &arguments[i], parameters[i].is_output));
  }
  for (int32_t i = 0; i < frame->function->count; ++i) {
    for (int32_t j = 0; parameters[i].is_output && j < frame->function->count; ++j) {
      if (i == j || !overlap(&arguments[i], &arguments[j])) continue;
      if (parameters[j].is_output) {
        return ts_raise(&context->error, "ValueError", "outputs '%s' and '%s' share memory",
                        parameters[i].name, parameters[j].name);
      }
      TS_TRY(stage(context, &arguments[j], false));
    }
  }
  return 0;
}

void ts_unstage_outputs(const TSFrame* frame) {
  for (int32_t i = 0; i < frame->function->count; ++i) {
    const TSArgument* argument = &frame->arguments[i];
    const TSTensor* tensor = argument->tensor;
    if (frame->function->parameters[i].is_output && tensor && argument->data != first_element(tensor)) {
      copy(tensor, 0, first_element(tensor), argument->data, false);
    }
  }
}
