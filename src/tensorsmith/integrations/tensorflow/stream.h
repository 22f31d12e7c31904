/* The stream on which TensorFlow runs a GPU kernel.
 *
 * `TF_GetStream` serves pluggable devices only, and TensorFlow's own CUDA device is none. So this
 * takes the route of every C++ operator, `context->eigen_device<GpuDevice>().stream()`. The first
 * call is an exported function, and the second is a virtual one of `Eigen::StreamInterface`.
 */
#define EIGEN_DEVICE_SYMBOL \
  "_ZNK10tensorflow15OpKernelContext12eigen_deviceIN5Eigen9GpuDeviceEEERKT_v"

typedef struct EigenStreams EigenStreams;

typedef struct EigenStreamsMethods {
  void (*destructors[2])(void);
  void* const* (*stream)(const EigenStreams*);
} EigenStreamsMethods;

struct EigenStreams {
  const EigenStreamsMethods* methods;
};

typedef struct EigenDevice {
  const EigenStreams* streams;
} EigenDevice;

static inline void* stream_of(const EigenDevice* device) {
  return *device->streams->methods->stream(device->streams);
}
