/* Builds an executor from graph JSON, and checks it against the library's functions. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "executor.h"

enum { GRAPH_VERSION = 1, DEVICE_TYPE = TS_GPU ? TS_GPU : TS_CPU };

#define DEVICE_WORDS (TS_GPU ? "the GPU that the library was compiled for" : "the CPU")
#define MISMATCH(...) ts_raise(ts_thread_error(), "ValueError", "in the graph JSON, " __VA_ARGS__)

struct TSOwned {
  TSOwned* next;
  _Alignas(TS_CACHE_LINE) char data[];
};

typedef struct Node {
  const char* name;
  int32_t first_entry, outputs;
  bool is_unlisted_placeholder;
} Node;

typedef struct Builder {
  TSExecutor* executor;
  TSEntry* entries;
  Node* nodes;
  int32_t entry_count;
  int32_t node_count; /* read so far */
} Builder;

/* Memory that lasts as long as the executor. */
static void* own(TSExecutor* executor, int64_t bytes) {
  bool possible = (uint64_t)bytes < (uint64_t)PTRDIFF_MAX;
  TSOwned* block = possible ? ts_allocate_aligned(sizeof *block + (size_t)bytes) : NULL;
  if (!block) {
    ts_raise(ts_thread_error(), "MemoryError", "cannot allocate %lld bytes for the graph",
             (long long)bytes);
    return NULL;
  }
  block->next = executor->owned;
  executor->owned = block;
  return block->data;
}

#define OWN(array, builder, count) \
  TS_TRY(!((array) = own((builder)->executor, (int64_t)(count) * (int64_t)sizeof *(array))))

static int32_t require_array(const TSJson* object, const char* key, const TSJson** array) {
  *array = ts_json_member(object, key, TS_JSON_ARRAY);
  return *array ? 0 : MISMATCH("the list '%s' is missing", key);
}

static const char* string_member(const TSJson* object, const char* key) {
  const TSJson* member = ts_json_member(object, key, TS_JSON_STRING);
  return member ? member->string : NULL;
}

static bool is_below(const TSJson* value, int64_t limit) {
  return value && value->type == TS_JSON_INTEGER && value->integer >= 0 && value->integer < limit;
}

/* A table is a pair: a word for its type, and a list with an item for each tensor. */
static int32_t require_table(const TSJson* attrs, const char* key, const TSJson** list) {
  const TSJson* pair;
  TS_TRY(require_array(attrs, key, &pair));
  *list = pair->count == 2 ? pair->first->next : NULL;
  if (*list && (*list)->type == TS_JSON_ARRAY) return 0;
  return MISMATCH("'%s' should be a type and a list", key);
}

static int32_t read_dtype(const TSJson* name, TSDataType* dtype) {
  static const uint8_t codes[] = {TS_INT, TS_UINT, TS_FLOAT, TS_BFLOAT, TS_BOOL};
  if (name->type != TS_JSON_STRING) return MISMATCH("a 'dltype' should be a string");
  for (size_t i = 0; i < sizeof codes; ++i) {
    for (uint8_t bits = 8; bits <= 64; bits *= 2) {
      *dtype = (TSDataType){codes[i], bits, 1};
      if (!strcmp(ts_dtype_text(*dtype).text, name->string)) return 0;
    }
  }
  return MISMATCH("'%s' is not a dtype", name->string);
}

static int32_t read_shape(Builder* builder, const TSJson* sizes, TSEntry* entry) {
  if (sizes->type != TS_JSON_ARRAY || sizes->count > TS_MOST_AXES) {
    return MISMATCH("a 'shape' should be a list of at most %d sizes", TS_MOST_AXES);
  }
  int64_t* shape;
  OWN(shape, builder, sizes->count);
  for (const TSJson* size = sizes->first; size; size = size->next) {
    if (!is_below(size, INT64_MAX)) return MISMATCH("a size should be a whole number");
    shape[entry->tensor.ndim++] = size->integer;
  }
  entry->tensor.shape = shape;
  entry->bytes = ts_dense_bytes(entry->tensor.dtype, sizes->count, shape);
  if (entry->bytes >= 0) return 0;
  return MISMATCH("the shape %s is too large", ts_shape_text(sizes->count, shape).text);
}

static int32_t read_entries(Builder* builder, const TSJson* attrs) {
  const TSJson *shapes, *dtypes, *storages, *devices;
  TS_TRY(require_table(attrs, "shape", &shapes));
  TS_TRY(require_table(attrs, "dltype", &dtypes));
  TS_TRY(require_table(attrs, "storage_id", &storages));
  int32_t count = builder->entry_count = shapes->count;
  if (dtypes->count != count || storages->count != count) {
    return MISMATCH("'dltype' and 'storage_id' should have %d items, as 'shape' has", count);
  }
  OWN(builder->entries, builder, count);
  const TSJson *shape = shapes->first, *dtype = dtypes->first, *storage = storages->first;
  for (TSEntry* entry = builder->entries; shape; ++entry) {
    if (!is_below(storage, count)) return MISMATCH("a 'storage_id' should be below %d", count);
    *entry = (TSEntry){.tensor.device = builder->executor->device, .storage = storage->integer};
    TS_TRY(read_dtype(dtype, &entry->tensor.dtype));
    TS_TRY(read_shape(builder, shape, entry));
    shape = shape->next, dtype = dtype->next, storage = storage->next;
  }
  if (!ts_json_member(attrs, "device_index", TS_JSON_ARRAY)) return 0;
  TS_TRY(require_table(attrs, "device_index", &devices));
  for (const TSJson* device = devices->first; device; device = device->next) {
    if (device->integer == DEVICE_TYPE) continue;
    return MISMATCH("each 'device_index' should be %d, %s", DEVICE_TYPE, DEVICE_WORDS);
  }
  return 0;
}

static int32_t allocate_block(TSExecutor* executor, TSBlock* block) {
  if (TS_GPU) return ts_device_table.allocate(executor->device.index, block->bytes, &block->memory);
  return (block->memory = own(executor, (int64_t)block->bytes)) ? 0 : -1;
}

static int32_t allocate_storage(Builder* builder) {
  TSBlock* blocks;
  OWN(blocks, builder, builder->entry_count);
  memset(blocks, 0, (size_t)builder->entry_count * sizeof *blocks);
  builder->executor->storages = blocks;
  builder->executor->storage_count = builder->entry_count;
  TSEntry* end = builder->entries + builder->entry_count;
  for (TSEntry* entry = builder->entries; entry < end; ++entry) {
    size_t bytes = (uint64_t)entry->bytes < SIZE_MAX ? (size_t)entry->bytes : SIZE_MAX;
    if (bytes > blocks[entry->storage].bytes) blocks[entry->storage].bytes = bytes;
  }
  for (TSEntry* entry = builder->entries; entry < end; ++entry) {
    TSBlock* block = &blocks[entry->storage];
    if (!block->memory) TS_TRY(allocate_block(builder->executor, block));
    entry->tensor.data = block->memory;
  }
  return 0;
}

/* A reference is [node, output], and perhaps a version. It may name only a node read earlier. */
static const Node* resolve(const Builder* builder, const TSJson* reference, TSEntry** entry) {
  const TSJson* number = reference->type == TS_JSON_ARRAY ? reference->first : NULL;
  const Node* node =
      is_below(number, builder->node_count) ? &builder->nodes[number->integer] : NULL;
  if (!node || !is_below(number->next, node->outputs)) {
    MISMATCH("a reference should be [node, output], with a node below %d", builder->node_count);
    return NULL;
  }
  *entry = &builder->entries[node->first_entry + number->next->integer];
  return node;
}

static int32_t check_view(Builder* builder, const Node* node, const TSJson* inputs) {
  TSEntry *source, *view = &builder->entries[node->first_entry];
  if (inputs->count && node->outputs == 1) {
    TS_TRY(!resolve(builder, inputs->first, &source));
    if (source->storage == view->storage && source->bytes == view->bytes) return 0;
  }
  return MISMATCH("the __nop '%s' should have one output, in the memory of its input", node->name);
}

static int32_t flatten(Builder* builder, const TSEntry* entry, TSValue* value) {
  struct {
    TSTensor tensor;
    int64_t size;
  } * flat;
  OWN(flat, builder, 1);
  flat->size = entry->bytes / (entry->tensor.dtype.bits / 8);
  flat->tensor = entry->tensor;
  flat->tensor.ndim = 1;
  flat->tensor.shape = &flat->size;
  value->as.pointer = &flat->tensor;
  return 0;
}

static int32_t add_step(Builder* builder, const Node* node, const TSJson* inputs,
                        const char* function_name, bool flattens) {
  const TSLibrary* library = builder->executor->library;
  TSStep step = {node->name, library->find(function_name), inputs->count + node->outputs, NULL};
  if (step.function < 0) return ts_fail_in_node(builder->executor, node->name);
  int32_t expected = 0;
  while (library->parameter(step.function, expected)) ++expected;
  if (step.count != expected) {
    return MISMATCH("node '%s' has %d arguments, expected %d", node->name, step.count, expected);
  }
  OWN(step.arguments, builder, step.count);
  const TSJson* input = inputs->first;
  for (int32_t i = 0; i < step.count; ++i, input = input ? input->next : NULL) {
    TSEntry* entry = input ? NULL : &builder->entries[node->first_entry + i - inputs->count];
    if (input) TS_TRY(!resolve(builder, input, &entry));
    const TSParameter* parameter = library->parameter(step.function, i);
    if (parameter->is_output == (input != NULL) || parameter->ndim < 0) {
      return MISMATCH("node '%s' needs a function of %d input tensors and then %d outputs",
                      node->name, inputs->count, node->outputs);
    }
    step.arguments[i] = (TSValue){.tag = TS_TAG_TENSOR, .as.pointer = &entry->tensor};
    if (flattens) TS_TRY(flatten(builder, entry, &step.arguments[i]));
    if (!ts_bind_tensor(ts_thread_error(), parameter, &step.arguments[i])) {
      return ts_add_origin(ts_thread_error(), "node", node->name);
    }
  }
  builder->executor->steps[builder->executor->step_count++] = step;
  return 0;
}

static int32_t read_node(Builder* builder, const TSJson* object, Node* node) {
  const char* op = string_member(object, "op");
  node->name = string_member(object, "name");
  if (!op || !node->name)
    return MISMATCH("node %d needs an 'op' and a 'name'", builder->node_count);
  node->is_unlisted_placeholder = !strcmp(op, "null");
  if (node->is_unlisted_placeholder && node->outputs == 1) return 0;
  const TSJson *inputs, *attrs = ts_json_member(object, "attrs", TS_JSON_OBJECT);
  attrs = attrs ? attrs : ts_json_member(object, "attr", TS_JSON_OBJECT);
  const char* function = string_member(attrs, "func_name");
  const char* flattens = string_member(attrs, "flatten_data");
  if (strcmp(op, "tvm_op") || !function) {
    return MISMATCH("node '%s' should be a placeholder, or a 'tvm_op' with a 'func_name'",
                    node->name);
  }
  TS_TRY(require_array(object, "inputs", &inputs));
  if (!strcmp(function, "__nop")) return check_view(builder, node, inputs);
  return add_step(builder, node, inputs, function, flattens && !strcmp(flattens, "1"));
}

static int32_t read_nodes(Builder* builder, const TSJson* graph) {
  const TSJson *nodes, *rows;
  TS_TRY(require_array(graph, "nodes", &nodes));
  TS_TRY(require_array(graph, "node_row_ptr", &rows));
  if (rows->count != nodes->count + 1) {
    return MISMATCH("'node_row_ptr' has %d items, expected %d", rows->count, nodes->count + 1);
  }
  OWN(builder->nodes, builder, nodes->count);
  OWN(builder->executor->steps, builder, nodes->count);
  const TSJson* row = rows->first;
  for (const TSJson* object = nodes->first; object; object = object->next, row = row->next) {
    if (!is_below(row->next, builder->entry_count + 1) || !is_below(row, row->next->integer + 1)) {
      return MISMATCH("'node_row_ptr' should rise from 0 to %d", builder->entry_count);
    }
    Node* node = &builder->nodes[builder->node_count];
    node->first_entry = (int32_t)row->integer;
    node->outputs = (int32_t)(row->next->integer - row->integer);
    TS_TRY(read_node(builder, object, node));
    ++builder->node_count;
  }
  return 0;
}

/* As in TVM, one output of several is called "node:position". */
static int32_t add_port(Builder* builder, const Node* node, TSEntry* entry, bool is_output) {
  TSExecutor* executor = builder->executor;
  const TSTensor* tensor = &entry->tensor;
  size_t room = strlen(node->name) + sizeof ":2147483647";
  TSText* shape_text;
  char* name;
  OWN(shape_text, builder, 1);
  OWN(name, builder, room);
  *shape_text = ts_shape_text(tensor->ndim, tensor->shape);
  snprintf(name, room, node->outputs == 1 ? "%s" : "%s:%d", node->name,
           (int)(entry - builder->entries - node->first_entry));
  executor->ports[executor->input_count + executor->output_count] = (TSPort){
      .parameter = {name, tensor->dtype, tensor->ndim, tensor->shape, shape_text->text, is_output,
                    false},
      .entry = entry,
  };
  ++*(is_output ? &executor->output_count : &executor->input_count);
  return 0;
}

static int32_t read_ports(Builder* builder, const TSJson* graph) {
  const TSJson *placeholders, *heads;
  TS_TRY(require_array(graph, "arg_nodes", &placeholders));
  TS_TRY(require_array(graph, "heads", &heads));
  OWN(builder->executor->ports, builder, placeholders->count + heads->count);
  for (const TSJson* number = placeholders->first; number; number = number->next) {
    Node* node = is_below(number, builder->node_count) ? &builder->nodes[number->integer] : NULL;
    if (!node || !node->is_unlisted_placeholder) {
      return MISMATCH("'arg_nodes' should list only placeholders, and each once");
    }
    node->is_unlisted_placeholder = false;
    TS_TRY(add_port(builder, node, &builder->entries[node->first_entry], false));
  }
  for (const Node* node = builder->nodes; node < builder->nodes + builder->node_count; ++node) {
    if (node->is_unlisted_placeholder) return MISMATCH("'arg_nodes' should list '%s'", node->name);
  }
  for (const TSJson* head = heads->first; head; head = head->next) {
    TSEntry* entry;
    const Node* node = resolve(builder, head, &entry);
    TS_TRY(!node || add_port(builder, node, entry, true));
  }
  return 0;
}

static int32_t read_metadata(TSExecutor* executor) {
  const TSJson* metadata = ts_json_member(executor->document, "metadata", TS_JSON_OBJECT);
  const TSJson* ours = ts_json_member(metadata, "tensorsmith", TS_JSON_OBJECT);
  const TSJson* version = ts_json_member(ours, "version", TS_JSON_INTEGER);
  if (version && version->integer > GRAPH_VERSION) {
    return MISMATCH("the version is %lld, expected %d at most", (long long)version->integer,
                    GRAPH_VERSION);
  }
  executor->layout = string_member(ours, "layout");
  const char* expected = ts_program.layout ? ts_program.layout : "none";
  if (!executor->layout || !strcmp(executor->layout, expected)) return 0;
  return MISMATCH("the layout is %s, expected %s; export the graph with this library",
                  executor->layout, expected);
}

static int32_t build_graph(TSExecutor* executor, TSBytes text) {
  const TSJson* graph = executor->document = ts_parse_json(text, ts_thread_error());
  if (!graph) return -1;
  Builder builder = {.executor = executor};
  TS_TRY(read_metadata(executor));
  TS_TRY(read_entries(&builder, ts_json_member(graph, "attrs", TS_JSON_OBJECT)));
  TS_TRY(allocate_storage(&builder));
  TS_TRY(read_nodes(&builder, graph));
  return read_ports(&builder, graph);
}

static int32_t create_over(const TSLibrary* library, TSInstance* instance, const char* json,
                           size_t size, TSDevice device, TSExecutor** result) {
  if (device.type != DEVICE_TYPE) {
    return ts_raise(ts_thread_error(), "ValueError", "the device type is %d, expected %d, %s",
                    device.type, DEVICE_TYPE, DEVICE_WORDS);
  }
  TSExecutor* executor = calloc(1, sizeof *executor);
  if (!executor) return ts_raise(ts_thread_error(), "MemoryError", "cannot allocate an executor");
  executor->library = library;
  executor->instance = instance;
  executor->device = (TSDevice){device.type, TS_GPU ? device.index : 0};
  if (build_graph(executor, (TSBytes){json, size})) {
    ts_destroy_executor(executor);
    return -1;
  }
  *result = executor;
  return 0;
}

const TSExecutorExtension ts_executor_extension = {create_over};

int32_t ts_create_executor(TSInstance* instance, const char* json, size_t size, TSDevice device,
                           TSExecutor** result) {
  return create_over(&ts_library_table, instance, json, size, device, result);
}

void ts_destroy_executor(TSExecutor* executor) {
  if (!executor) return;
  for (int32_t i = 0; TS_GPU && i < executor->storage_count; ++i) {
    ts_device_table.release(executor->device.index, executor->storages[i].memory);
  }
  for (TSOwned *block = executor->owned, *next; block; block = next) {
    next = block->next;
    ts_free_aligned(block);
  }
  free(executor->document);
  free(executor->info);
  free(executor);
}
