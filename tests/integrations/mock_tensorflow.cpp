// Stands in for libtensorflow_framework.so.2 with a GPU. It has Eigen's real GpuDevice.
#define EIGEN_USE_GPU
#include <map>
#include <string>
#include <unsupported/Eigen/CXX11/Tensor>
#include <vector>

extern "C" {
#include "c_api.h"
}

struct TF_Status {
  TF_Code code = TF_OK;
  std::string message;
};

struct TF_Tensor {
  TF_DataType type;
  int64_t size;
  void* data;
};

struct TF_KernelBuilder {
  void* (*create)(TF_OpKernelConstruction*);
  void (*compute)(void*, TF_OpKernelContext*);
  void (*destroy)(void*);
};

struct TF_OpKernelConstruction {
  std::map<std::string, std::string> attributes;
};

struct TF_OpKernelContext {
  std::vector<TF_Tensor> inputs;
  TF_Tensor output;
  const Eigen::GpuDevice& device;
  TF_Status status;
};

namespace {

std::map<std::string, TF_KernelBuilder> kernels;

struct Streams : Eigen::StreamInterface {
  cudaStream_t handle;
  cudaDeviceProp properties{};
  const cudaStream_t& stream() const override { return handle; }
  const cudaDeviceProp& deviceProperties() const override { return properties; }
  void* allocate(size_t) const override { return nullptr; }
  void deallocate(void*) const override {}
  void* scratchpad() const override { return nullptr; }
  unsigned* semaphore() const override { return nullptr; }
};

}  // namespace

namespace tensorflow {

struct OpKernelContext : TF_OpKernelContext {
  template <typename Device>
  const Device& eigen_device() const;
};

template <>
const Eigen::GpuDevice& OpKernelContext::eigen_device() const {
  return device;
}

}  // namespace tensorflow

extern "C" {

// Runs `addone` between two vectors on the device, and calls `meanwhile` before it deletes the
// kernel.
const char* run_on_gpu(void* library, int64_t bytes, void* from, void* to, int64_t size,
                       cudaStream_t stream, void (*meanwhile)()) {
  static std::string message;
  Streams streams;
  streams.handle = stream;
  Eigen::GpuDevice device(&streams);
  TF_OpKernelConstruction node{{{"digest", "one"}, {"function", "addone"}, {"arguments", "t"}}};
  TF_OpKernelContext context{
      {{TF_UINT8, bytes, library}, {TF_FLOAT, size, from}}, {TF_FLOAT, size, to}, device};
  const TF_KernelBuilder& builder = kernels.at("TensorsmithCallCuda on GPU");
  void* kernel = builder.create(&node);
  builder.compute(kernel, &context);
  meanwhile();
  builder.destroy(kernel);
  return (message = context.status.message).c_str();
}

TF_Status* TF_NewStatus() { return new TF_Status; }
void TF_DeleteStatus(TF_Status* status) { delete status; }
void TF_SetStatus(TF_Status* status, TF_Code code, const char* text) { *status = {code, text}; }
TF_Code TF_GetCode(const TF_Status* status) { return status->code; }

TF_DataType TF_TensorType(const TF_Tensor* tensor) { return tensor->type; }
int TF_NumDims(const TF_Tensor*) { return 1; }
int64_t TF_Dim(const TF_Tensor* tensor, int) { return tensor->size; }
int64_t TF_TensorElementCount(const TF_Tensor* tensor) { return tensor->size; }
void* TF_TensorData(const TF_Tensor* tensor) { return tensor->data; }
void TF_DeleteTensor(TF_Tensor*) {}

TF_OpDefinitionBuilder* TF_NewOpDefinitionBuilder(const char*) { return nullptr; }
void TF_OpDefinitionBuilderAddAttr(TF_OpDefinitionBuilder*, const char*) {}
void TF_OpDefinitionBuilderAddInput(TF_OpDefinitionBuilder*, const char*) {}
void TF_OpDefinitionBuilderAddOutput(TF_OpDefinitionBuilder*, const char*) {}
void TF_OpDefinitionBuilderSetIsStateful(TF_OpDefinitionBuilder*, bool) {}
void TF_OpDefinitionBuilderSetShapeInferenceFunction(TF_OpDefinitionBuilder*,
                                                     void (*)(TF_ShapeInferenceContext*,
                                                              TF_Status*)) {}
void TF_ShapeInferenceContextSetUnknownShape(TF_ShapeInferenceContext*, TF_Status*) {}
void TF_RegisterOpDefinition(TF_OpDefinitionBuilder*, TF_Status*) {}

TF_KernelBuilder* TF_NewKernelBuilder(const char* name, const char* device,
                                      void* (*create)(TF_OpKernelConstruction*),
                                      void (*compute)(void*, TF_OpKernelContext*),
                                      void (*destroy)(void*)) {
  return &(kernels[std::string(name) + " on " + device] = {create, compute, destroy});
}
void TF_KernelBuilder_HostMemory(TF_KernelBuilder*, const char*) {}
void TF_RegisterKernelBuilder(const char*, TF_KernelBuilder*, TF_Status*) {}

void TF_OpKernelConstruction_GetAttrSize(TF_OpKernelConstruction* node, const char* name, int32_t*,
                                         int32_t* length, TF_Status*) {
  *length = node->attributes.at(name).size();
}
void TF_OpKernelConstruction_GetAttrInt32(TF_OpKernelConstruction*, const char*, int32_t* value,
                                          TF_Status*) {
  *value = 1;
}
void TF_OpKernelConstruction_GetAttrString(TF_OpKernelConstruction* node, const char* name,
                                           char* value, size_t most, TF_Status*) {
  node->attributes.at(name).copy(value, most);
}
void TF_OpKernelConstruction_Failure(TF_OpKernelConstruction*, TF_Status*) {}

int TF_NumInputs(TF_OpKernelContext* context) { return context->inputs.size(); }
int TF_NumOutputs(TF_OpKernelContext*) { return 1; }
int TF_GetDeviceId(TF_OpKernelContext*) { return 0; }
void TF_GetInput(TF_OpKernelContext* context, int at, TF_Tensor** tensor, TF_Status*) {
  *tensor = &context->inputs.at(at);
}
TF_DataType TF_ExpectedOutputDataType(TF_OpKernelContext*, int) { return TF_FLOAT; }
TF_Tensor* TF_AllocateOutput(TF_OpKernelContext* context, int, TF_DataType, const int64_t*, int,
                             size_t, TF_Status*) {
  return &context->output;
}
void TF_OpKernelContext_Failure(TF_OpKernelContext* context, TF_Status* status) {
  context->status = *status;
}
}
