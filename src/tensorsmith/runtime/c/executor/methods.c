/* The graph executor's methods. They are packed functions, so each language needs only one door. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "executor.h"

typedef struct Request {
  TSExecutor* executor;
  const TSValue* arguments;
  int32_t count;
  bool of_outputs;
  TSValue* result;
  TSError* error;
} Request;

typedef struct Ports {
  TSPort *begin, *end;
} Ports;

static Ports ports_of(const Request* request) {
  const TSExecutor* executor = request->executor;
  TSPort* outputs = executor->ports + executor->input_count;
  if (request->of_outputs) return (Ports){outputs, outputs + executor->output_count};
  return (Ports){executor->ports, outputs};
}

static TSPort* port_named(const Request* request, TSBytes name) {
  Ports ports = ports_of(request);
  for (TSPort* port = ports.begin; port < ports.end; ++port) {
    if (ts_bytes_equal(name, port->parameter.name)) return port;
  }
  TSText names = {""};
  for (TSPort* port = ports.begin; port < ports.end; ++port) {
    if (!port->parameter.is_optional) ts_list(&names, port->parameter.name);
  }
  const char* side = request->of_outputs ? "output" : "input";
  ts_raise(request->error, "KeyError", "the graph has no %s '%s'; the %ss are %s", side,
           ts_bytes_text(name).text, side, names.text);
  return NULL;
}

/* The first argument is a name or a position. */
static TSPort* chosen_port(const Request* request) {
  const TSValue* key = request->arguments;
  if (key->tag == TS_TAG_STRING && key->as.pointer) {
    return port_named(request, (TSBytes){key->as.pointer, strlen(key->as.pointer)});
  }
  Ports ports = ports_of(request);
  int count = (int)(ports.end - ports.begin);
  const char* side = request->of_outputs ? "output" : "input";
  if (key->tag != TS_TAG_INT) {
    ts_raise(request->error, "TypeError", "expected the name or the position of an %s", side);
  } else if (key->as.integer < 0 || key->as.integer >= count) {
    ts_raise(request->error, "IndexError", "the graph has no %s %lld; expected a position below %d",
             side, (long long)key->as.integer, count);
  } else {
    return ports.begin + key->as.integer;
  }
  return NULL;
}

/* Copies between a port and the second argument. */
static int32_t transfer(const Request* request, const TSPort* port, bool inward) {
  TSParameter parameter = port->parameter;
  parameter.is_output = !inward;
  const TSTensor* tensor = ts_bind_tensor(request->error, &parameter, &request->arguments[1]);
  if (!tensor) return -1;
  const TSTensor* own = &port->entry->tensor;
  if (TS_GPU) return ts_device_table.copy(inward ? tensor : own, inward ? own : tensor, NULL);
  return ts_copy_tensor(request->error, &parameter, tensor, port->entry->tensor.data);
}

static int32_t set_input(const Request* request) {
  TSPort* port = chosen_port(request);
  TS_TRY(!port || transfer(request, port, true));
  port->is_filled = true;
  return 0;
}

static int32_t require_filled(const TSPort* port, TSError* error) {
  if (port->is_filled) return 0;
  return ts_raise(error, "RuntimeError", "'%s' has no value yet; call %s first",
                  port->parameter.name,
                  port->parameter.is_output ? "run" : "set_input or load_params");
}

static int32_t get_tensor(const Request* request) {
  const TSPort* port = chosen_port(request);
  TS_TRY(!port || require_filled(port, request->error));
  if (request->count == 2) return transfer(request, port, false);
  *request->result = (TSValue){TS_TAG_TENSOR, TS_READ_ONLY, {.pointer = &port->entry->tensor}};
  return 0;
}

static int32_t count_ports(const Request* request) {
  Ports ports = ports_of(request);
  *request->result = (TSValue){.tag = TS_TAG_INT, .as.integer = ports.end - ports.begin};
  return 0;
}

static int32_t fill_entry(const TSEntry* entry, const void* data) {
  TSTensor source = entry->tensor;
  source.data = (void*)data;
  source.device = (TSDevice){TS_CPU, 0};
  if (TS_GPU) return ts_device_table.copy(&source, &entry->tensor, NULL);
  memcpy(entry->tensor.data, data, (size_t)entry->bytes);
  return 0;
}

static int32_t fill_placeholders(const Request* request) {
  const TSValue* argument = request->arguments;
  if (argument->tag != TS_TAG_BYTES || !argument->as.pointer) {
    return ts_raise(request->error, "TypeError", "load_params takes the bytes of a .params file");
  }
  TSParams params;
  TSRecord record;
  TS_TRY(ts_open_params(*(const TSBytes*)argument->as.pointer, request->executor->layout, &params,
                        request->error));
  /* Everything is checked before anything changes. */
  for (TSParams checked = params; ts_next_record(&checked, &record);) {
    const TSPort* port = port_named(request, record.name);
    TSTensor tensor = {NULL, {TS_CPU, 0}, record.ndim, record.dtype, record.shape, NULL, 0};
    TSValue value = {.tag = TS_TAG_TENSOR, .as.pointer = &tensor};
    if (!port || !ts_bind_tensor(request->error, &port->parameter, &value)) {
      return ts_add_origin(request->error, "the .params file's", ts_bytes_text(record.name).text);
    }
  }
  while (ts_next_record(&params, &record)) {
    TSPort* port = port_named(request, record.name);
    TS_TRY(fill_entry(port->entry, record.data.data));
    port->is_filled = port->parameter.is_optional = true;
  }
  return 0;
}

static void mark_outputs(TSExecutor* executor, bool is_filled) {
  TSPort* outputs = executor->ports + executor->input_count;
  for (int32_t i = 0; i < executor->output_count; ++i) outputs[i].is_filled = is_filled;
}

static int32_t run_graph(const Request* request) {
  TSExecutor* executor = request->executor;
  for (int32_t i = 0; i < executor->input_count; ++i) {
    TS_TRY(require_filled(&executor->ports[i], request->error));
  }
  mark_outputs(executor, false);
  TS_TRY(ts_run_steps(executor));
  mark_outputs(executor, true);
  return 0;
}

/* Only measures while `text` is null. */
typedef struct Writer {
  char* text;
  size_t length;
} Writer;

static void put_text(Writer* out, const char* text) {
  if (out->text) memcpy(out->text + out->length, text, strlen(text) + 1);
  out->length += strlen(text);
}

static void put_quoted(Writer* out, const char* text) {
  put_text(out, "\"");
  for (const unsigned char* c = (const unsigned char*)text; *c; ++c) {
    char piece[8];
    snprintf(piece, sizeof piece, *c < ' ' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    put_text(out, piece);
  }
  put_text(out, "\"");
}

static void put_shape(Writer* out, const TSParameter* parameter) {
  put_text(out, "[");
  for (int32_t axis = 0; axis < parameter->ndim; ++axis) {
    char size[24];
    snprintf(size, sizeof size, axis ? ", %lld" : "%lld", (long long)parameter->shape[axis]);
    put_text(out, size);
  }
  put_text(out, "]");
}

static void put_dtype(Writer* out, const TSParameter* parameter) {
  put_quoted(out, ts_dtype_text(parameter->dtype).text);
}

static void put_by_name(Writer* out, Ports ports, void (*put)(Writer*, const TSParameter*)) {
  const char* separator = "";
  for (const TSPort* port = ports.begin; port < ports.end; ++port) {
    if (port->parameter.is_optional) continue;
    put_text(out, separator);
    put_quoted(out, port->parameter.name);
    put_text(out, ": ");
    put(out, &port->parameter);
    separator = ", ";
  }
}

static size_t put_info(Writer out, Ports ports) {
  put_text(&out, "{\"shape\": {");
  put_by_name(&out, ports, put_shape);
  put_text(&out, "}, \"dtype\": {");
  put_by_name(&out, ports, put_dtype);
  put_text(&out, "}}");
  return out.length;
}

static int32_t get_info(const Request* request) {
  TSExecutor* executor = request->executor;
  free(executor->info);
  executor->info = malloc(put_info((Writer){0}, ports_of(request)) + 1);
  if (!executor->info) return ts_raise(request->error, "MemoryError", "cannot allocate a string");
  put_info((Writer){executor->info, 0}, ports_of(request));
  *request->result = (TSValue){.tag = TS_TAG_STRING, .as.pointer = executor->info};
  return 0;
}

static const struct Method {
  const char *name, *parameters;
  int32_t (*body)(const Request*);
  bool of_outputs;
  int32_t least, most;
} methods[] = {
    {"load_params", "bytes", fill_placeholders, false, 1, 1},
    {"set_input", "key, tensor", set_input, false, 2, 2},
    {"run", "", run_graph, false, 0, 0},
    {"get_input", "key[, tensor]", get_tensor, false, 1, 2},
    {"get_output", "key[, tensor]", get_tensor, true, 1, 2},
    {"get_num_inputs", "", count_ports, false, 0, 0},
    {"get_num_outputs", "", count_ports, true, 0, 0},
    {"get_input_info", "", get_info, false, 0, 0},
    {"get_output_info", "", get_info, true, 0, 0},
};

enum { METHOD_COUNT = sizeof methods / sizeof *methods };

const char* ts_executor_method(int32_t method) {
  return method >= 0 && method < METHOD_COUNT ? methods[method].name : NULL;
}

const TSParameter* ts_executor_parameter(const TSExecutor* executor, int32_t position) {
  bool exists = position >= 0 && position < executor->input_count + executor->output_count;
  return exists ? &executor->ports[position].parameter : NULL;
}

int32_t ts_executor_call(TSExecutor* executor, const char* name, const TSValue* arguments,
                         int32_t count, TSValue* result) {
  TSError* error = ts_thread_error();
  TSValue unwanted;
  result = result ? result : &unwanted;
  *result = (TSValue){0};
  for (const struct Method* method = methods; method < methods + METHOD_COUNT; ++method) {
    if (strcmp(method->name, name)) continue;
    if (count < method->least || count > method->most) {
      return ts_raise(error, "TypeError", "expected %s(%s), got %d arguments", name,
                      method->parameters, count);
    }
    return method->body(&(Request){executor, arguments, count, method->of_outputs, result, error});
  }
  TSText names = {""};
  for (int32_t i = 0; i < METHOD_COUNT; ++i) ts_list(&names, methods[i].name);
  return ts_raise(error, "KeyError", "there is no function '%s'; the functions are %s", name,
                  names.text);
}
