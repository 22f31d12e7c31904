// Element types and tensors. Include <tensorsmith.hpp> rather than this file.
#ifndef TENSORSMITH_TENSOR_HPP
#define TENSORSMITH_TENSOR_HPP

#include <cstring>
#include <memory>
#include <new>
#include <string>
#include <type_traits>
#include <vector>

#include "device.hpp"

namespace tensorsmith {

struct DataType : TSDataType {
  DataType(TSDataType type) : TSDataType(type) {}

  template <typename T>
  static DataType of() {
    using Plain = std::remove_cv_t<T>;
    static_assert(std::is_arithmetic_v<Plain>, "an element is a number or a bool");
    uint8_t kind = std::is_same_v<Plain, bool>       ? TS_BOOL
                   : std::is_floating_point_v<Plain> ? TS_FLOAT
                   : std::is_signed_v<Plain>         ? TS_INT
                                                     : TS_UINT;
    return TSDataType{kind, 8 * sizeof(Plain), 1};
  }

  size_t bytes() const { return (size_t{bits} * lanes + 7) / 8; }

  std::string name() const {
    static const char* const kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
    if (code == TS_BOOL) return "bool";
    std::string text = (code < TS_BOOL ? kinds[code] : "unknown") + std::to_string(bits);
    return lanes == 1 ? text : text + "x" + std::to_string(lanes);
  }

  bool operator==(DataType other) const {
    return code == other.code && bits == other.bits && lanes == other.lanes;
  }
  bool operator!=(DataType other) const { return !(*this == other); }
};

using Shape = std::vector<int64_t>;

namespace detail {

template <typename Managed, typename = void>
inline constexpr bool is_versioned = false;
template <typename Managed>
inline constexpr bool is_versioned<Managed, std::void_t<decltype(Managed::flags)>> = true;

inline constexpr uint64_t dlpack_read_only = 1, dlpack_copied = 2;
inline constexpr std::align_val_t cache_line{64};

}  // namespace detail

// Copies of a tensor share its elements; `clone` does not.
class Tensor {
 public:
  // A view of the caller's memory, which `owner` may keep alive. The shape and strides are copied.
  explicit Tensor(const TSTensor& view, bool is_read_only = false, std::shared_ptr<void> owner = {})
      : state_(std::make_shared<State>(view, is_read_only, std::move(owner))) {}

  // A dense tensor whose elements are not set. A GPU needs a library for it to be loaded.
  static Tensor empty(const Shape& shape, DataType dtype, TSDevice device = {TS_CPU, 0}) {
    size_t bytes = dtype.bytes();
    for (int64_t size : shape) {
      if (size < 0) throw Error("ShapeError", "a size is " + std::to_string(size));
      bool fits = !size || bytes <= static_cast<uint64_t>(PTRDIFF_MAX / size);
      if (!fits) throw Error("MemoryError", "cannot allocate a tensor that large");
      bytes *= static_cast<size_t>(size);
    }
    if (device.type != TS_CPU) return on_gpu(shape, dtype, device, bytes);
    void* data = operator new(bytes, detail::cache_line, std::nothrow);
    if (!data) throw Error("MemoryError", "cannot allocate " + std::to_string(bytes) + " bytes");
    auto release = [](void* memory) { operator delete(memory, detail::cache_line); };
    return Tensor(dense(data, shape, dtype), false, std::shared_ptr<void>(data, release));
  }

  template <typename T>
  static Tensor empty(const Shape& shape, TSDevice device = {TS_CPU, 0}) {
    return empty(shape, DataType::of<T>(), device);
  }

  // A view of the caller's row-major elements, read-only if they are const.
  template <typename T>
  static Tensor borrow(T* data, const Shape& shape) {
    void* elements = const_cast<std::remove_const_t<T>*>(data);
    return Tensor(dense(elements, shape, DataType::of<T>()), std::is_const_v<T>);
  }

  template <typename T>
  static Tensor from_vector(const std::vector<T>& elements, const Shape& shape) {
    Tensor tensor = empty<T>(shape);
    if (tensor.size() != elements.size()) {
      throw Error("ShapeError", "the vector has " + std::to_string(elements.size()) +
                                    " elements, expected " + std::to_string(tensor.size()));
    }
    T* out = tensor.data<T>();
    for (T element : elements) *out++ = element;
    return tensor;
  }

  // Takes over a DLManagedTensor or a DLManagedTensorVersioned of your own dlpack.h.
  template <typename Managed>
  static Tensor from_dlpack(Managed* managed) {
    std::shared_ptr<void> owner(managed, [](Managed* self) {
      if (self->deleter) self->deleter(self);
    });
    bool is_read_only = false;
    if constexpr (detail::is_versioned<Managed>) {
      if (managed->version.major != 1) throw Error("ValueError", "expected DLPack version 1");
      // What is written to a producer's copy would never reach its tensor.
      is_read_only = managed->flags & (detail::dlpack_read_only | detail::dlpack_copied);
    }
    TSTensor view;
    static_assert(sizeof view == sizeof managed->dl_tensor);
    std::memcpy(&view, &managed->dl_tensor, sizeof view);
    return Tensor(view, is_read_only, std::move(owner));
  }

  // The result shares the elements, until its deleter is called.
  template <typename Managed>
  Managed* to_dlpack() const {
    auto managed = std::make_unique<Managed>();
    if constexpr (detail::is_versioned<Managed>) {
      managed->version = {1, 0};
      managed->flags = is_read_only() ? detail::dlpack_read_only : 0;
    } else if (is_read_only()) {
      throw Error("ValueError", "a read-only tensor needs DLManagedTensorVersioned");
    }
    TSTensor exported = view();
    exported.strides = state_->strides.data();
    std::memcpy(static_cast<void*>(&managed->dl_tensor), &exported, sizeof exported);
    managed->manager_ctx = new Tensor(*this);
    managed->deleter = [](Managed* self) {
      delete static_cast<Tensor*>(self->manager_ctx);
      delete self;
    };
    return managed.release();
  }

  const TSTensor& view() const { return state_->view; }
  const Shape& shape() const { return state_->shape; }
  DataType dtype() const { return view().dtype; }
  TSDevice device() const { return view().device; }
  bool is_read_only() const { return state_->is_read_only; }
  bool is_dense() const { return !view().strides; }

  // The number of elements.
  size_t size() const {
    size_t count = 1;
    for (int64_t extent : shape()) count *= static_cast<size_t>(extent);
    return count;
  }

  // The elements of a dense tensor. `T` must be their type, and const if they are read-only.
  template <typename T>
  T* data() const {
    if (dtype() != DataType::of<T>()) {
      throw Error("TypeError",
                  "the tensor has dtype " + dtype().name() + ", not " + DataType::of<T>().name());
    }
    if (!is_dense()) throw Error("ValueError", "the tensor is strided; clone it first");
    if (is_read_only() && !std::is_const_v<T>) throw Error("ValueError", "the tensor is read-only");
    return reinterpret_cast<T*>(first_element());
  }

  template <typename T>
  std::vector<T> to_vector() const {
    Tensor source = is_dense() && device().type == TS_CPU ? *this : to({TS_CPU, 0});
    const T* first = source.data<const T>();
    return std::vector<T>(first, first + size());
  }

  // A dense copy.
  Tensor clone() const { return to(device()); }

  // A dense copy on `target`.
  Tensor to(TSDevice target) const {
    Tensor copy = empty(shape(), dtype(), target);
    if (target.type != TS_CPU || device().type != TS_CPU) {
      auto driver = detail::Driver::of(target.type == TS_CPU ? device() : target);
      driver->check(driver->devices->copy(&view(), &copy.view(), nullptr));
    } else if (size()) {
      gather(0, first_element(), copy.first_element());
    }
    return copy;
  }

 private:
  struct State {
    State(const TSTensor& given, bool read_only, std::shared_ptr<void> keeper)
        : view(given), is_read_only(read_only), owner(std::move(keeper)) {
      if (given.ndim < 0) throw Error("ShapeError", "a tensor's rank is negative");
      shape.assign(given.shape, given.shape + given.ndim);
      strides.resize(shape.size());
      bool is_strided = false;
      uint64_t step = 1;
      for (size_t axis = shape.size(); axis--; step *= static_cast<uint64_t>(shape[axis])) {
        strides[axis] = given.strides ? given.strides[axis] : static_cast<int64_t>(step);
        is_strided |= shape[axis] > 1 && static_cast<uint64_t>(strides[axis]) != step;
      }
      // DLPack's pinned and managed memory, which the host can address.
      if (int32_t t = given.device.type; t == 3 || t == 11 || t == 13) view.device = {TS_CPU, 0};
      view.shape = shape.data();
      view.strides = is_strided ? strides.data() : nullptr;
    }

    TSTensor view;
    Shape shape, strides;
    bool is_read_only;
    std::shared_ptr<void> owner;
  };

  static TSTensor dense(void* data, const Shape& shape, DataType dtype) {
    return {data, {TS_CPU, 0}, static_cast<int32_t>(shape.size()), dtype, shape.data(), nullptr, 0};
  }

  static Tensor on_gpu(const Shape& shape, DataType dtype, TSDevice device, size_t bytes) {
    auto driver = detail::Driver::of(device);
    TSTensor view = dense(nullptr, shape, dtype);
    view.device = device;
    driver->check(driver->devices->allocate(device.index, bytes, &view.data));
    auto release = [driver, device](void* data) { driver->devices->release(device.index, data); };
    return Tensor(view, false, std::shared_ptr<void>(view.data, release));
  }

  char* first_element() const {
    if (view().device.type != TS_CPU) throw Error("ValueError", "the tensor is not on the CPU");
    return static_cast<char*>(view().data) + view().byte_offset;
  }

  // Copies the axes from `axis` on, and returns the end of what it wrote.
  char* gather(size_t axis, const char* from, char* to) const {
    if (is_dense() || axis == shape().size()) {
      size_t bytes = dtype().bytes() * (is_dense() ? size() : 1);
      return static_cast<char*>(std::memcpy(to, from, bytes)) + bytes;
    }
    int64_t step = state_->strides[axis] * static_cast<int64_t>(dtype().bytes());
    for (int64_t i = 0; i < shape()[axis]; ++i) to = gather(axis + 1, from + i * step, to);
    return to;
  }

  std::shared_ptr<const State> state_;
};

}  // namespace tensorsmith

#endif
