/* The TensorFlow operators that call a function of a library. native.py puts the headers of this
 * folder and loaded.c before it.
 *
 * The library is an input, so it goes wherever the graph goes. `arguments` has a letter for each
 * input of the function: 't' takes the next of `tensors`, 's' the next of `scalars`, and 'd' asks
 * for the default. `shapes` has a shape for every output, or is empty to leave them to the library.
 * Graphs store all this, so a change needs operators with new names.
 */
#include <stdatomic.h>

typedef struct Kernel {
  char *digest, *function, *arguments;
  int32_t threads;
  _Atomic(Loaded*) loaded;
  /* These are set before `loaded`. */
  int32_t number, parameters, axes;
} Kernel;

typedef struct Call {
  const Kernel* kernel;
  TF_OpKernelContext* context;
  TF_Status* status;
  TSDevice device;
  TF_Tensor** inputs;
  TSError error;
} Call;

static const TSDataType dtypes[] = {
    [TF_BOOL] = {TS_BOOL, 8, 1},     [TF_BFLOAT16] = {TS_BFLOAT, 16, 1},
    [TF_INT8] = {TS_INT, 8, 1},      [TF_UINT8] = {TS_UINT, 8, 1},
    [TF_INT16] = {TS_INT, 16, 1},    [TF_UINT16] = {TS_UINT, 16, 1},
    [TF_INT32] = {TS_INT, 32, 1},    [TF_UINT32] = {TS_UINT, 32, 1},
    [TF_INT64] = {TS_INT, 64, 1},    [TF_UINT64] = {TS_UINT, 64, 1},
    [TF_HALF] = {TS_FLOAT, 16, 1},   [TF_FLOAT] = {TS_FLOAT, 32, 1},
    [TF_DOUBLE] = {TS_FLOAT, 64, 1},
};

/* Zero for a type that no library has. */
static TSDataType our_dtype(TF_DataType type) {
  return (size_t)type < sizeof dtypes / sizeof *dtypes ? dtypes[type] : (TSDataType){0};
}

static TF_Code code_of(const TSError* error) {
  if (strstr("IndexError ShapeError TypeError ValueError ZeroDivisionError", error->kind)) {
    return TF_INVALID_ARGUMENT;
  }
  if (!strcmp(error->kind, "KeyError")) return TF_NOT_FOUND;
  if (!strcmp(error->kind, "MemoryError")) return TF_RESOURCE_EXHAUSTED;
  return strcmp(error->kind, "OSError") ? TF_UNKNOWN : TF_FAILED_PRECONDITION;
}

static char* read_text(TF_OpKernelConstruction* node, const char* name, TF_Status* status) {
  int32_t items, length = 0;
  if (TF_GetCode(status)) return NULL;
  TF_OpKernelConstruction_GetAttrSize(node, name, &items, &length, status);
  char* text = calloc((size_t)length + 1, 1);
  if (text) TF_OpKernelConstruction_GetAttrString(node, name, text, (size_t)length, status);
  if (!text) TF_SetStatus(status, TF_RESOURCE_EXHAUSTED, "no memory");
  return text;
}

static void* create_kernel(TF_OpKernelConstruction* node) {
  TF_Status* status = TF_NewStatus();
  Kernel* kernel = calloc(1, sizeof *kernel);
  if (kernel) {
    TF_OpKernelConstruction_GetAttrInt32(node, "threads", &kernel->threads, status);
    kernel->digest = read_text(node, "digest", status);
    kernel->function = read_text(node, "function", status);
    kernel->arguments = read_text(node, "arguments", status);
  } else {
    TF_SetStatus(status, TF_RESOURCE_EXHAUSTED, "no memory");
  }
  if (TF_GetCode(status)) TF_OpKernelConstruction_Failure(node, status);
  TF_DeleteStatus(status);
  return kernel;
}

static void destroy_kernel(void* state) {
  Kernel* kernel = state;
  if (!kernel) return;
  if (kernel->loaded) release(kernel->loaded);
  free(kernel->digest);
  free(kernel->function);
  free(kernel->arguments);
  free(kernel);
}

/* Finds the function, and holds the node to its signature, on which all the rest relies. */
static int32_t bind(Kernel* kernel, const TSLibrary* library, Call* call) {
  if ((kernel->number = library->find(kernel->function)) < 0) return pass_on(&call->error, library);
  const char* letter = kernel->arguments;
  int inputs = 1, outputs = 0, total = TF_NumInputs(call->context);
  bool fits = true;
  const TSParameter* parameter;
  kernel->parameters = kernel->axes = 0;
  for (; fits && (parameter = library->parameter(kernel->number, kernel->parameters));
       ++kernel->parameters) {
    kernel->axes += parameter->ndim < 0 ? 0 : parameter->ndim;
    if (parameter->is_output) {
      fits = outputs < TF_NumOutputs(call->context);
      TSDataType dtype = our_dtype(fits ? TF_ExpectedOutputDataType(call->context, outputs++) : 0);
      fits = !memcmp(&dtype, &parameter->dtype, sizeof dtype);
    } else {
      fits = *letter == 'd' || *letter == (parameter->ndim < 0 ? 's' : 't');
      inputs += *letter++ != 'd';
    }
  }
  fits = fits && !*letter && outputs == TF_NumOutputs(call->context);
  if (fits && (total == inputs || total == inputs + outputs)) return 0;
  return fail(&call->error, "TypeError", "the node does not have the function's signature");
}

static int32_t prepare(Kernel* kernel, Call* call) {
  const TF_Tensor* file = call->inputs[0];
  TSBytes contents = {TF_TensorData(file), (size_t)TF_TensorElementCount(file)};
  pthread_mutex_lock(&loading);
  bool is_ready = kernel->loaded;
  Loaded* loaded =
      is_ready ? NULL : acquire(kernel->digest, kernel->threads, contents, &call->error);
  if (loaded && (is_ready = !bind(kernel, loaded->library, call))) kernel->loaded = loaded;
  pthread_mutex_unlock(&loading);
  if (loaded && !is_ready) release(loaded);
  return is_ready ? 0 : -1;
}

/* TensorFlow ends the process if it is given an impossible shape. */
static void* allocate_output(void* user, int32_t output, TSDataType dtype, int32_t ndim,
                             const int64_t* shape) {
  Call* call = user;
  int64_t bytes = dtype.bits / 8;
  for (int32_t axis = 0; axis < ndim; ++axis) {
    if (shape[axis] < 0 || __builtin_mul_overflow(bytes, shape[axis], &bytes)) {
      TF_SetStatus(call->status, TF_INVALID_ARGUMENT, "an output's size is negative or too large");
      return NULL;
    }
  }
  TF_DataType type = TF_ExpectedOutputDataType(call->context, output);
  TF_Tensor* tensor =
      TF_AllocateOutput(call->context, output, type, shape, ndim, (size_t)bytes, call->status);
  if (!tensor) return NULL;
  void* data = TF_TensorData(tensor);
  TF_DeleteTensor(tensor); /* The context keeps the memory. */
  return data;
}

static int32_t pass_input(Call* call, const TSParameter* parameter, const TF_Tensor* given,
                          TSTensor* tensor, int64_t* shape) {
  int ndim = TF_NumDims(given);
  if (ndim != parameter->ndim) {
    return fail(&call->error, "ShapeError", "input '%s' has %d axes, expected the shape %s",
                parameter->name, ndim, parameter->shape_text);
  }
  for (int axis = 0; axis < ndim; ++axis) shape[axis] = TF_Dim(given, axis);
  TSDataType dtype = our_dtype(TF_TensorType(given));
  *tensor = (TSTensor){TF_TensorData(given), call->device, ndim, dtype, shape};
  if (dtype.bits) return 0;
  return fail(&call->error, "TypeError", "input '%s' is not of real numbers", parameter->name);
}

static int32_t pass_output(Call* call, const TSParameter* parameter, int32_t output,
                           const TF_Tensor* sizes, TSTensor* tensor, int64_t* shape) {
  int64_t ndim = TF_TensorElementCount(sizes);
  if (ndim != parameter->ndim) {
    return fail(&call->error, "ShapeError", "output_shape gives '%s' %lld axes, expected %s",
                parameter->name, (long long)ndim, parameter->shape_text);
  }
  const void* data = TF_TensorData(sizes);
  bool is_long = TF_TensorType(sizes) == TF_INT64;
  for (int axis = 0; axis < ndim; ++axis) {
    shape[axis] = is_long ? ((const int64_t*)data)[axis] : ((const int32_t*)data)[axis];
  }
  void* room = allocate_output(call, output, parameter->dtype, parameter->ndim, shape);
  *tensor = (TSTensor){room, call->device, parameter->ndim, parameter->dtype, shape};
  return TF_GetCode(call->status) ? -1 : 0;
}

static int32_t pass_scalar(Call* call, const TSParameter* parameter, const TF_Tensor* given,
                           TSValue* value) {
  if (TF_NumDims(given) || our_dtype(TF_TensorType(given)).bits != 64) {
    return fail(&call->error, "ShapeError", "input '%s' must be a scalar", parameter->name);
  }
  value->tag = TF_TensorType(given) == TF_DOUBLE ? TS_TAG_FLOAT : TS_TAG_INT;
  memcpy(&value->as, TF_TensorData(given), sizeof value->as);
  return 0;
}

static const EigenDevice* (*eigen_device)(const TF_OpKernelContext*);

static int32_t invoke(Call* call, const TSValue* values, int32_t count,
                      const TSAllocator* outputs) {
  const Loaded* loaded = call->kernel->loaded;
  const TSLibrary* library = loaded->library;
  int32_t number = call->kernel->number, failed;
  if (call->device.type == TS_CPU) {
    failed = library->call(loaded->instance, number, values, count, outputs);
  } else if (!eigen_device || !ts_devices(library)) {
    return fail(&call->error, "OSError", "this library or TensorFlow cannot run on a CUDA stream");
  } else {
    void* stream = stream_of(eigen_device(call->context));
    TSCallOptions options = {sizeof options, call->device.index, stream, outputs, true};
    failed = ts_devices(library)->call(loaded->instance, number, values, count, &options);
  }
  return failed ? pass_on(&call->error, library) : 0;
}

static int32_t run(Call* call) {
  const Kernel* kernel = call->kernel;
  TF_Tensor **next_tensor = call->inputs + 1, **next_scalar = next_tensor, **shapes = next_tensor;
  for (const char* letter = kernel->arguments; *letter; ++letter) {
    next_scalar += *letter == 't';
    shapes += *letter != 'd';
  }
  bool has_shapes = shapes < call->inputs + TF_NumInputs(call->context);
  TSValue values[kernel->parameters + 1];
  TSTensor tensors[kernel->parameters + 1];
  int64_t sizes[kernel->axes + 1], *shape = sizes;
  int32_t count = 0, outputs = 0, failed = 0;
  const char* letter = kernel->arguments;
  for (int32_t at = 0; !failed && at < kernel->parameters; ++at) {
    const TSParameter* parameter = kernel->loaded->library->parameter(kernel->number, at);
    if (parameter->is_output && !has_shapes) continue;
    TSValue* value = &values[count++];
    *value = (TSValue){.tag = TS_TAG_TENSOR, .as.pointer = &tensors[at]};
    switch (parameter->is_output ? 'o' : *letter++) {
      case 'd': *value = (TSValue){0}; continue;
      case 's': failed = pass_scalar(call, parameter, *next_scalar++, value); continue;
      case 't': failed = pass_input(call, parameter, *next_tensor++, &tensors[at], shape); break;
      default: failed = pass_output(call, parameter, outputs++, *shapes++, &tensors[at], shape);
    }
    shape += parameter->ndim;
  }
  TSAllocator allocator = {allocate_output, call};
  return failed ? -1 : invoke(call, values, count, has_shapes ? NULL : &allocator);
}

static void compute(Kernel* kernel, TF_OpKernelContext* context, TSDevice device) {
  int count = TF_NumInputs(context), taken = 0;
  TF_Tensor* inputs[count];
  Call call = {kernel, context, TF_NewStatus(), device, inputs};
  for (; taken < count; ++taken) {
    TF_GetInput(context, taken, &inputs[taken], call.status);
    if (TF_GetCode(call.status)) break;
  }
  bool failed = taken < count || (!kernel->loaded && prepare(kernel, &call)) || run(&call);
  if (failed && !TF_GetCode(call.status)) {
    char message[2 * sizeof call.error.message];
    snprintf(message, sizeof message, "%s: %s", kernel->function, call.error.message);
    TF_SetStatus(call.status, code_of(&call.error), message);
  }
  if (TF_GetCode(call.status)) TF_OpKernelContext_Failure(context, call.status);
  while (taken--) TF_DeleteTensor(inputs[taken]);
  TF_DeleteStatus(call.status);
}

static void compute_on_cpu(void* kernel, TF_OpKernelContext* context) {
  compute(kernel, context, (TSDevice){TS_CPU, 0});
}

static void compute_on_gpu(void* kernel, TF_OpKernelContext* context) {
  compute(kernel, context, (TSDevice){TS_CUDA, TF_GetDeviceId(context)});
}

static void define(const char* name, bool is_stateful, bool has_gpu_kernel, TF_Status* status) {
  static const char* const inputs[] = {"library: uint8", "tensors: Ttensors", "scalars: Tscalars",
                                       "shapes: Tshapes", NULL};
  static const char* const attributes[] = {"Ttensors: list(type) >= 0",
                                           "Tscalars: list({int64, double}) >= 0",
                                           "Tshapes: list({int32, int64}) >= 0",
                                           "Toutputs: list(type) >= 1",
                                           "digest: string",
                                           "function: string",
                                           "arguments: string",
                                           "threads: int",
                                           NULL};
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(name);
  for (int i = 0; inputs[i]; ++i) TF_OpDefinitionBuilderAddInput(op, inputs[i]);
  for (int i = 0; attributes[i]; ++i) TF_OpDefinitionBuilderAddAttr(op, attributes[i]);
  TF_OpDefinitionBuilderAddOutput(op, "outputs: Toutputs");
  TF_OpDefinitionBuilderSetIsStateful(op, is_stateful);
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  TF_RegisterOpDefinition(op, status);

  TF_RegisterKernelBuilder(
      name, TF_NewKernelBuilder(name, "CPU", create_kernel, compute_on_cpu, destroy_kernel),
      status);
  if (!has_gpu_kernel) return;
  TF_KernelBuilder* gpu =
      TF_NewKernelBuilder(name, "GPU", create_kernel, compute_on_gpu, destroy_kernel);
  TF_KernelBuilder_HostMemory(gpu, "library");
  TF_KernelBuilder_HostMemory(gpu, "scalars");
  TF_KernelBuilder_HostMemory(gpu, "shapes");
  TF_RegisterKernelBuilder(name, gpu, status);
}

/* TensorFlow places a node on a GPU if its operator has a kernel there, and it merges, folds and
 * drops nodes unless their operator is stateful. So there are four. */
__attribute__((constructor)) static void register_operators(void) {
  TF_Status* status = TF_NewStatus();
  eigen_device = dlsym(RTLD_DEFAULT, EIGEN_DEVICE_SYMBOL);
  define("TensorsmithCall", false, false, status);
  define("TensorsmithCallCuda", false, true, status);
  define("TensorsmithStatefulCall", true, false, status);
  define("TensorsmithStatefulCallCuda", true, true, status);
  TF_DeleteStatus(status);
}
