// An emulated libcuda. It cannot run PTX or cubins, so it runs the CUDA source that lies beside
// them in the calling library. Its streams wait for no other, as PyTorch's do.
#include <set>

#include "machine.hpp"
#define TS_NO_LOADER
#include "tensorsmith.h"

namespace {

enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kNoBinary = 209,
  kInvalidPtx = 218,
  kInvalidHandle = 400,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
};

// The first runs a cubin of an earlier architecture, the second only PTX, and the third neither.
constexpr int kArchitectures[] = {86, 100, 70};
constexpr int kDevices = 3;
constexpr uint64_t kTag = uint64_t{1} << 56;  // so that the host faults on a device's pointer

struct Context;

struct Object {
  Context* context = nullptr;
  virtual ~Object() = default;
};

struct Stream : Object {
  std::shared_ptr<Work> work = std::make_shared<Work>();
};

struct Context : Object {
  int device = 0;
  Stream null_stream;
};

struct Event : Object {
  bool is_timed = true;
  std::shared_ptr<Work> work;
  uint64_t task = 0;
  std::shared_ptr<double> time;
};

struct Function : Object {
  const EmulatedKernel* code;
  EmulatedThread* running;
};

struct Module : Object {
  Kernels kernels;
  std::string image;
  std::vector<Function*> functions;
};

struct Allocation {
  std::unique_ptr<Memory> memory;
  Context* context;
};

bool is_initialized;
Context* primaries[kDevices];
std::set<Object*> objects;
std::map<uint64_t, Allocation> allocations;
std::string last_image;
thread_local std::vector<Context*> stack;

Context* current() { return stack.empty() ? nullptr : stack.back(); }

template <typename T>
T* create() {
  T* object = new T;
  object->context = current();
  objects.insert(object);
  ++counters.objects;
  return object;
}

void destroy(Object* object) {
  objects.erase(object);
  --counters.objects;
  delete object;
}

// Null unless it is a live object of that type in the current context.
template <typename T>
T* own(void* handle) {
  Object* object = static_cast<Object*>(handle);
  return objects.count(object) && object->context == current() ? dynamic_cast<T*>(object) : nullptr;
}

Stream* stream_of(void* handle) {
  return uintptr_t(handle) <= 1 ? &current()->null_stream : own<Stream>(handle);
}

Context* new_context(int device) {
  Context* context = new Context;
  context->device = device;
  objects.insert(context);
  return context;
}

Allocation* allocation_of(uint64_t address, size_t bytes) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  auto& [start, found] = *--after;
  return address + bytes <= start + found.memory->size ? &found : nullptr;
}

char* reach(uint64_t address, size_t bytes) {
  Allocation* found = allocation_of(address, bytes);
  return found && found->context == current() ? (char*)(address ^ kTag) : nullptr;
}

int refuse(int status, const char* call, const char* condition) {
  complain(std::string(call) + " needs " + condition);
  return status;
}

#define REQUIRE(condition, status) \
  if (!(condition)) return refuse(status, __func__, #condition)
#define STARTED \
  LOCKED;       \
  REQUIRE(is_initialized, kNotInitialized)
#define IN_CONTEXT \
  STARTED;         \
  REQUIRE(current(), kInvalidContext)
#define ON_DEVICE(device) \
  STARTED;                \
  REQUIRE(0 <= device && device < kDevices, kInvalidDevice)

// The task fails if one of `addresses` has been freed by the time that it runs.
int enqueue(void* handle, std::vector<uint64_t> addresses, std::function<bool()> task) {
  Stream* stream = stream_of(handle);
  REQUIRE(stream, kInvalidHandle);
  stream->work->add([=] {
    for (uint64_t address : addresses) {
      if (!allocation_of(address, 0)) return complain("memory was freed while in use"), false;
    }
    return task();
  });
  return kSuccess;
}

const TSDevices* devices_of(void* caller) {
  Dl_info found;
  void* library =
      dladdr(caller, &found) ? dlopen(found.dli_fname, RTLD_NOW | RTLD_NOLOAD) : nullptr;
  auto entry = library ? (TSLibraryFunction)dlsym(library, "tensorsmith_library") : nullptr;
  if (library) dlclose(library);
  return entry ? ts_devices(entry()) : nullptr;
}

int load(Module& module, const char* image, const TSDevices* caller, std::string& log) {
  const int device = kArchitectures[current()->device];
  const TSDeviceCode *source = nullptr, *embedded = nullptr;
  for (int i = 0; const TSDeviceCode* code = caller->code(i); ++i) {
    if (!strcmp(code->format, "cu")) source = code;
    if (code->data == image) embedded = code;
  }
  REQUIRE(source, kInvalidValue);
  module.image = embedded ? std::string(image, embedded->size) : image;
  if (!strncmp(image, "\177ELF", 4)) {
    REQUIRE(embedded && embedded->architecture / 10 == device / 10, kNoBinary);
    REQUIRE(embedded->architecture <= device, kNoBinary);
  } else if (const char* target = strstr(image, "\n.target sm_"); !target) {
    return log = "ptxas fatal: missing .target directive", kInvalidPtx;
  } else if (atoi(target + strlen("\n.target sm_")) > device) {
    return log = "ptxas fatal: the .target is higher than the device's", kInvalidPtx;
  }
  last_image = module.image;
  if (module.kernels.compile((const char*)source->data, ".cu", log)) return kSuccess;
  complain("the source does not compile as C++:\n" + log);
  return kInvalidPtx;
}

}  // namespace

EXPORT const char* emulation_last_image() { return last_image.c_str(); }

EXPORT int cuInit(unsigned flags) {
  LOCKED;
  REQUIRE(flags == 0, kInvalidValue);
  is_initialized = true;
  return kSuccess;
}

EXPORT int cuGetErrorName(int status, const char** name) {
  *name = status == kOutOfMemory      ? "CUDA_ERROR_OUT_OF_MEMORY"
          : status == kInvalidPtx     ? "CUDA_ERROR_INVALID_PTX"
          : status == kIllegalAddress ? "CUDA_ERROR_ILLEGAL_ADDRESS"
                                      : nullptr;
  return *name ? kSuccess : kInvalidValue;
}

EXPORT int cuGetErrorString(int, const char** text) { return *text = "emulated", kSuccess; }

EXPORT int cuDeviceGetCount(int* count) {
  STARTED;
  return *count = kDevices, kSuccess;
}

EXPORT int cuDeviceGet(int* device, int index) {
  ON_DEVICE(index);
  return *device = index, kSuccess;
}

EXPORT int cuDeviceGetName(char* name, int room, int device) {
  ON_DEVICE(device);
  return snprintf(name, room, "Emulated sm_%d", kArchitectures[device]), kSuccess;
}

EXPORT int cuDeviceGetAttribute(int* value, int attribute, int device) {
  ON_DEVICE(device);
  const int major = kArchitectures[device] / 10, minor = kArchitectures[device] % 10;
  const std::map<int, int> known = {
      {1, 1024},  {2, 1024},     {3, 1024}, {4, 64}, {5, INT32_MAX}, {6, 65535},
      {7, 65535}, {8, 48 << 10}, {10, 32},  {16, 4}, {75, major},    {76, minor},
  };
  REQUIRE(known.count(attribute), kInvalidValue);
  return *value = known.at(attribute), kSuccess;
}

EXPORT int cuDeviceTotalMem_v2(size_t* bytes, int device) {
  ON_DEVICE(device);
  return *bytes = Memory::kCapacity, kSuccess;
}

EXPORT int cuDevicePrimaryCtxRetain(void** context, int device) {
  ON_DEVICE(device);
  if (!primaries[device]) primaries[device] = new_context(device);
  return *context = primaries[device], kSuccess;
}

EXPORT int cuCtxCreate_v2(void** context, unsigned, int device) {
  ON_DEVICE(device);
  return *context = stack.emplace_back(new_context(device)), kSuccess;
}

EXPORT int cuCtxPushCurrent_v2(void* context) {
  STARTED;
  REQUIRE(objects.count((Object*)context), kInvalidContext);
  return stack.push_back((Context*)context), kSuccess;
}

EXPORT int cuCtxPopCurrent_v2(void** context) {
  IN_CONTEXT;
  return *context = current(), stack.pop_back(), kSuccess;
}

EXPORT int cuCtxGetCurrent(void** context) { return *context = current(), kSuccess; }

// The null stream goes first, so that work which needed another stream's result shows it.
EXPORT int cuCtxSynchronize() {
  IN_CONTEXT;
  bool succeeded = current()->null_stream.work->complete();
  for (Object* object : objects) {
    if (Stream* stream = own<Stream>(object)) succeeded &= stream->work->complete();
  }
  return succeeded ? kSuccess : kIllegalAddress;
}

EXPORT int cuPointerGetAttributes(unsigned count, int* attributes, void** values, uint64_t at) {
  STARTED;
  Allocation* found = allocation_of(at, 1);
  for (unsigned i = 0; i < count; ++i) {
    REQUIRE(attributes[i] == 1 || attributes[i] == 2 || attributes[i] == 9, kInvalidValue);
    if (attributes[i] == 1) *(void**)values[i] = found ? found->context : nullptr;
    if (attributes[i] == 2) *(int*)values[i] = found ? 2 : 0;
    if (attributes[i] == 9) *(int*)values[i] = found ? found->context->device : -2;
  }
  return kSuccess;
}

EXPORT int cuMemAlloc_v2(uint64_t* address, size_t bytes) {
  IN_CONTEXT;
  REQUIRE(bytes, kInvalidValue);
  if (!Memory::fits(bytes)) return kOutOfMemory;
  auto memory = std::make_unique<Memory>(bytes);
  *address = uint64_t(memory->data) ^ kTag;
  allocations[*address] = {std::move(memory), current()};
  return ++counters.objects, kSuccess;
}

EXPORT int cuMemFree_v2(uint64_t address) {
  IN_CONTEXT;
  REQUIRE(reach(address, 0) && allocations.erase(address), kInvalidValue);
  return --counters.objects, kSuccess;
}

// All of the host's memory counts as pinned, so these return before they have touched it.
EXPORT int cuMemcpyHtoDAsync_v2(uint64_t to, const void* from, size_t bytes, void* stream) {
  IN_CONTEXT;
  char* target = reach(to, bytes);
  REQUIRE(target, kInvalidValue);
  counters.uploaded_bytes += bytes;
  return enqueue(stream, {to}, [=] { return bool(memcpy(target, from, bytes)); });
}

EXPORT int cuMemcpyDtoHAsync_v2(void* to, uint64_t from, size_t bytes, void* stream) {
  IN_CONTEXT;
  char* source = reach(from, bytes);
  REQUIRE(source, kInvalidValue);
  return enqueue(stream, {from}, [=] { return bool(memcpy(to, source, bytes)); });
}

EXPORT int cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t bytes, void* stream) {
  IN_CONTEXT;
  char *target = reach(to, bytes), *source = reach(from, bytes);
  REQUIRE(target && source && (to + bytes <= from || from + bytes <= to), kInvalidValue);
  return enqueue(stream, {to, from}, [=] { return bool(memcpy(target, source, bytes)); });
}

EXPORT int cuStreamCreate(void** stream, unsigned) {
  IN_CONTEXT;
  return *stream = create<Stream>(), kSuccess;
}

EXPORT int cuStreamSynchronize(void* stream) {
  IN_CONTEXT;
  REQUIRE(stream_of(stream), kInvalidHandle);
  return stream_of(stream)->work->complete() ? kSuccess : kIllegalAddress;
}

EXPORT int cuEventCreate(void** handle, unsigned flags) {
  IN_CONTEXT;
  Event* event = create<Event>();
  event->is_timed = !(flags & 2);
  return *handle = event, kSuccess;
}

EXPORT int cuEventRecord(void* handle, void* stream) {
  IN_CONTEXT;
  Event* event = own<Event>(handle);
  REQUIRE(event && stream_of(stream), kInvalidHandle);
  event->work = stream_of(stream)->work;
  event->time = std::make_shared<double>();
  event->task = event->work->add([time = event->time] { return *time = now(), true; });
  return kSuccess;
}

EXPORT int cuEventSynchronize(void* handle) {
  IN_CONTEXT;
  Event* event = own<Event>(handle);
  REQUIRE(event, kInvalidHandle);
  return !event->work || event->work->complete(event->task) ? kSuccess : kIllegalAddress;
}

EXPORT int cuEventElapsedTime(float* milliseconds, void* first, void* second) {
  IN_CONTEXT;
  Event *start = own<Event>(first), *end = own<Event>(second);
  REQUIRE(start && end && start->is_timed && end->is_timed, kInvalidHandle);
  REQUIRE(start->time && end->time && *start->time && *end->time, kNotReady);
  return *milliseconds = float(1e3 * (*end->time - *start->time)), kSuccess;
}

EXPORT int cuEventDestroy_v2(void* event) {
  IN_CONTEXT;
  REQUIRE(own<Event>(event), kInvalidHandle);
  return destroy(own<Event>(event)), kSuccess;
}

EXPORT int cuModuleLoadDataEx(void** handle, const void* image, unsigned count, int* options,
                              void** values) {
  const TSDevices* caller = devices_of(__builtin_return_address(0));
  IN_CONTEXT;
  REQUIRE(caller && count == 2 && options[0] == 5 && options[1] == 6, kInvalidValue);
  Module* module = create<Module>();
  std::string log;
  int status = load(*module, (const char*)image, caller, log);
  if (!status) return *handle = module, kSuccess;
  snprintf((char*)values[0], size_t(values[1]), "%s", log.c_str());
  return destroy(module), status;
}

EXPORT int cuModuleUnload(void* handle) {
  IN_CONTEXT;
  Module* module = own<Module>(handle);
  REQUIRE(module, kInvalidHandle);
  for (Function* function : module->functions) destroy(function);
  return destroy(module), kSuccess;
}

EXPORT int cuModuleGetFunction(void** handle, void* owner, const char* name) {
  IN_CONTEXT;
  Module* module = own<Module>(owner);
  REQUIRE(module, kInvalidHandle);
  REQUIRE(module->kernels.find(name) && module->image.find(name) != std::string::npos, kNotFound);
  Function* function = module->functions.emplace_back(create<Function>());
  function->code = module->kernels.find(name);
  function->running = module->kernels.running;
  return *handle = function, kSuccess;
}

EXPORT int cuFuncGetAttribute(int* value, int attribute, void* function) {
  IN_CONTEXT;
  REQUIRE(own<Function>(function) && attribute == 0, kInvalidValue);
  return *value = own<Function>(function)->code->most_threads, kSuccess;
}

EXPORT int cuLaunchKernel(void* handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z,
                          unsigned shared_bytes, void* stream, void** parameters, void** extra) {
  IN_CONTEXT;
  Function* function = own<Function>(handle);
  REQUIRE(function, kInvalidHandle);
  const EmulatedKernel* code = function->code;
  Launch launch = {code, function->running, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}};
  const uint64_t threads = fibres::volume(launch.block);
  REQUIRE(threads && threads <= unsigned(code->most_threads) && block_z <= 64, kInvalidValue);
  REQUIRE(fibres::volume(launch.grid) && grid_x <= INT32_MAX, kInvalidValue);
  REQUIRE(grid_y <= 65535 && grid_z <= 65535 && !extra, kInvalidValue);
  REQUIRE(shared_bytes + (code->shared_end - code->shared) <= 48 << 10, kInvalidValue);
  std::vector<uint64_t> addresses;
  for (const char* kind = code->kinds; *kind; ++kind) {
    uint64_t word = *(uint64_t*)*parameters++;
    REQUIRE(*kind != 'p' || reach(word, 0), kIllegalAddress);
    if (*kind == 'p') addresses.push_back(word);
    launch.words.push_back(*kind == 'p' ? word ^ kTag : word);
  }
  return enqueue(stream, addresses, [=] { return fibres::run(launch); });
}
