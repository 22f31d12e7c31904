/* Finds where tensors are, and copies between any two. A device copies only dense memory of its own
 * context. All else goes through the host. */
#include <stdlib.h>

#include "gpu.h"

int32_t ts_locate(const TSTensor* tensor, const char* name, bool is_written, TSPlace* place,
                  TSError* error) {
  int64_t bytes = ts_dense_bytes(tensor->dtype, tensor->ndim, tensor->shape);
  *place = (TSPlace){.tensor = tensor, .name = name, .bytes = bytes, .is_dense = true};
  if (!bytes) return 0;
  place->is_dense = ts_is_dense(tensor);
  place->reach = ts_reach(tensor);
  TSParameter parameter = {.name = name, .is_output = is_written};
  TS_TRY(ts_check_memory(error, &parameter, tensor, place->is_dense));
  int64_t offset = (int64_t)tensor->byte_offset;
  if (ts_is_on_host(tensor->device)) {
    place->first = (int64_t)(uintptr_t)tensor->data + offset;
    return 0;
  }
  int32_t count;
  TSAllocation found = {.bytes = -1};
  TS_TRY(ts_count_gpus(&count, error));
  if (ts_driver_locate(tensor->data, tensor->device.index, &found, error)) {
    return ts_add_origin(error, "tensor", name);
  }
  if (found.bytes >= 0 &&
      (offset < -place->reach.begin || offset > found.bytes - place->reach.end)) {
    return ts_raise(error, "ValueError", "'%s' reaches outside its buffer, which has %lld bytes",
                    name, (long long)found.bytes);
  }
  place->root = found.root;
  place->first = found.start + offset;
  return (place->gpu = ts_find_gpu(tensor->device.index, found.context, error)) ? 0 : -1;
}

bool ts_places_overlap(const TSPlace* a, const TSPlace* b) {
  return a->bytes && b->bytes && a->gpu == b->gpu && a->root == b->root &&
         a->first + a->reach.begin < b->first + b->reach.end &&
         b->first + b->reach.begin < a->first + a->reach.end;
}

TSMemory ts_memory_of(const TSPlace* place) {
  return (TSMemory){place->tensor->data, (int64_t)place->tensor->byte_offset};
}

static void* host_room(TSError* error, int64_t bytes) {
  void* memory = malloc((size_t)bytes);
  if (!memory) ts_raise(error, "MemoryError", "cannot allocate %lld bytes", (long long)bytes);
  return memory;
}

/* The functions named `transfer` move a tensor's elements to or from dense memory of the host. */

static int32_t transfer_host(TSError* error, const TSPlace* place, const TSTensor* tensor,
                             void* dense, bool writes) {
  return ts_copy_tensor(error, &(TSParameter){.name = place->name, .is_output = writes}, tensor,
                        dense);
}

static int32_t transfer_device(TSQueue* queue, const TSPlace* place, void* dense, bool writes) {
  TSMemory memory = ts_view(ts_memory_of(place), place->reach.begin);
  size_t bytes = (size_t)(place->reach.end - place->reach.begin);
  if (place->is_dense) {
    return writes ? ts_driver_upload(queue, memory, dense, bytes)
                  : ts_driver_download(queue, dense, memory, bytes);
  }
  TSTensor image = *place->tensor;
  image.byte_offset = (uint64_t)-place->reach.begin;
  TS_TRY(!(image.data = host_room(queue->error, (int64_t)bytes)));
  bool failed = ts_driver_download(queue, image.data, memory, bytes) ||
                transfer_host(queue->error, place, &image, dense, writes) ||
                (writes && ts_driver_upload(queue, memory, image.data, bytes));
  free(image.data);
  return -failed;
}

static int32_t transfer_any(TSQueue* queue, const TSPlace* place, void* dense, bool writes) {
  if (!place->gpu) return transfer_host(queue->error, place, place->tensor, dense, writes);
  if (place->gpu == queue->gpu) return transfer_device(queue, place, dense, writes);
  TSQueue other;
  TS_TRY(ts_begin_queue(&other, place->gpu, NULL, queue->error));
  bool failed = transfer_device(&other, place, dense, writes) || ts_driver_finish(&other);
  ts_driver_end(&other);
  return -failed;
}

int32_t ts_copy_places(TSQueue* queue, const TSPlace* from, const TSPlace* to) {
  if (!from->bytes) return 0;
  if (!from->gpu && from->is_dense) return transfer_any(queue, to, (void*)from->first, true);
  if (!to->gpu && to->is_dense) return transfer_any(queue, from, (void*)to->first, false);
  bool are_here = from->gpu == queue->gpu && to->gpu == queue->gpu;
  if (are_here && from->is_dense && to->is_dense && !ts_places_overlap(from, to)) {
    return ts_driver_copy(queue, ts_memory_of(to), ts_memory_of(from), (size_t)from->bytes);
  }
  void* dense = host_room(queue->error, from->bytes);
  bool failed =
      !dense || transfer_any(queue, from, dense, false) || transfer_any(queue, to, dense, true);
  free(dense);
  return -failed;
}
