// What tensorsmith.hpp offers, and what it says of mistakes.
#include <dlpack/dlpack.h>

#include <sstream>

#include "harness.hpp"

static void tensors() {
  const int16_t elements[] = {1, 2, 3, 4, 5, 6};
  ts::Tensor view = ts::Tensor::borrow(elements, {2, 3});
  CHECK(view.size() == 6 && view.dtype().name() == "int16" &&
        view.data<const int16_t>() == elements);
  FAILS("ValueError", "read-only", view.data<int16_t>());
  FAILS("TypeError", "int16, not float32", view.to_vector<float>());
  FAILS("ShapeError", "2 elements, expected 3", ts::Tensor::from_vector(Floats{1, 2}, {3}));
  FAILS("MemoryError", "cannot allocate", ts::Tensor::empty<float>({1LL << 40, 1LL << 40}));

  TSTensor transposed = view.view();
  const int64_t shape[] = {3, 2}, strides[] = {1, 3};
  transposed.shape = shape;
  transposed.strides = strides;
  CHECK(ts::Tensor(transposed).to_vector<int16_t>() == std::vector<int16_t>{1, 4, 2, 5, 3, 6});

  DLManagedTensor* managed =
      ts::Tensor::from_vector(Floats{1, 2}, {1, 2}).to_dlpack<DLManagedTensor>();
  CHECK(managed->dl_tensor.dtype.code == kDLFloat && managed->dl_tensor.strides[0] == 2);
  CHECK(ts::Tensor::from_dlpack(managed).to_vector<float>() == Floats{1, 2});
  CHECK(ts::Tensor::from_dlpack(view.to_dlpack<DLManagedTensorVersioned>()).is_read_only());
  auto* pinned = ts::Tensor::from_vector(Floats{3}, {1}).to_dlpack<DLManagedTensorVersioned>();
  pinned->dl_tensor.device.device_type = kDLCUDAHost;
  pinned->flags = DLPACK_FLAG_BITMASK_IS_COPIED;
  ts::Tensor copy = ts::Tensor::from_dlpack(pinned);
  CHECK(copy.is_read_only() && copy.view().device.type == TS_CPU);
  FAILS("ValueError", "Versioned", view.to_dlpack<DLManagedTensor>());
}

static void functions() {
  ts::Module module = load("kernels.so");
  CHECK(module.function_names() == std::vector<std::string>{"add", "through_host", "outer"});
  CHECK(module.threads() == 2 && module.description().find("\"functions\"") != std::string::npos);
  FAILS("KeyError", "the functions are add, through_host, outer", module.get_function("sub"));
  ts::Function add = module.entry(), outer = module.get_function("outer");
  module = load("model.so");
  CHECK(add.signature() == "add(a: float32(n,), b: float32(n,)) -> (c: float32(n,))");

  ts::Tensor x = ts::Tensor::from_vector(Floats{3, 4}, {2}), sum = ts::Tensor::empty<float>({2});
  FAILS("ShapeError", "(3,), expected (2,)", add(x, x, ts::Tensor::empty<float>({3})));
  FAILS("TypeError", "int32, expected float32", add(x, ts::Tensor::empty<int32_t>({2}), sum));
  FAILS("TypeError", "takes 3 arguments (a, b, c), got 1", add(x));
  FAILS("ValueError", "read-only", add(x, x, ts::Tensor::borrow(sum.data<const float>(), {2})));
  add(x, x, sum);
  CHECK(sum.to_vector<float>() == Floats{6, 8});

  // The output would take 2^62 bytes, and no element of the input is read before that fails.
  ts::Tensor vast = ts::Tensor::borrow(x.data<float>(), {1 << 30});
  CHECK(outer.output_shapes({vast}) == std::vector<ts::Shape>{{1 << 30, 1 << 30}});
  FAILS("MemoryError", "cannot allocate output 'table'", outer.run({vast}));
  CHECK(outer.run({x}).at(0).to_vector<float>() == Floats{9, 12, 12, 16});

  FAILS("KeyError", "the inputs are data", module.run({{"image", x}}));
  FAILS("KeyError", "data: float32(n, 3, 8, 8) is missing", module.run({}));
  CHECK(are_the_logits(classify(module)));
}

static void host_functions() {
  ts::Function function = load("kernels.so").get_function("through_host");
  ts::Tensor x = ts::Tensor::from_vector(Floats{3, 4}, {2});
  FAILS("KeyError", "registered as 'sample.scale'", function.run({x}));

  ts::register_global_function("sample.scale", [](auto&) -> ts::Value { throw 42; });
  try {
    function.run({x});
    CHECK(false);
  } catch (int thrown) {
    CHECK(thrown == 42);
  }
  auto scale = [](const std::vector<ts::Value>& arguments) -> ts::Value {
    auto in = arguments[0].as<ts::Tensor>(), out = arguments[1].as<ts::Tensor>();
    for (size_t i = 0; i < in.size(); ++i) {
      out.data<float>()[i] = in.data<const float>()[i] * arguments[2].as<float>();
    }
    return in.is_read_only();
  };
  FAILS("ValueError", "already registered", ts::register_global_function("sample.scale", scale));
  ts::register_global_function("sample.scale", scale, true);
  CHECK(function.run({x}).at(0).to_vector<float>() == Floats{9, 12});
  CHECK(!ts::get_global_function("sample.scale")(x, x, 0.5).as<bool>());
  FAILS("TypeError", "a string, expected a tensor", ts::get_global_function("sample.scale")("x"));
  CHECK(ts::global_function_names().size() == 2);
}

static void separate_weights() {
  ts::Module module = load("apart.so");
  FAILS("RuntimeError", "without its weights", classify(module));
  FAILS("ValueError", "has layout", module.load_params(ts::Bytes(contents("graph.params"))));
  module.load_params(ts::Bytes(contents("apart.params")));
  CHECK(are_the_logits(classify(module)));
}

static void executor() {
  std::string json = contents("graph.json"), params = contents("graph.params");
  ts::Function create = ts::get_global_function("tvm.graph_runtime.create");
  auto packed = create(json, load("graph.so"), TS_CPU, 0).as<ts::Module>();
  packed.get_function("load_params")(ts::Bytes(params));
  packed.get_function("set_input")("data", image());
  packed.get_function("run")();
  ts::Function get_output = packed.get_function("get_output");
  FAILS("ShapeError", "(1, 256), expected (1, 5)",
        get_output(0, ts::Tensor::empty<float>({1, 256})));
  CHECK(are_the_logits(get_output(0).as<ts::Tensor>().to_vector<float>()));
  FAILS("KeyError", "load_params, set_input", packed.get_function("set_out"));

  ts::GraphExecutor typed(json, load("graph.so"));
  typed.load_params(ts::Bytes(params));
  CHECK(typed.get_num_outputs() == 2 && typed.get_input_info().size() == 1);
  ts::Parameter info = typed.get_output_info().at(0);
  ts::Tensor logits = ts::Tensor::empty(*info.shape, info.dtype);
  typed.set_input(0, image());
  typed.run();
  typed.get_output(info.name, logits);
  CHECK(are_the_logits(logits.to_vector<float>()));
}

static void bad_files() {
  std::istringstream cases(contents("bad.txt"));
  int count = 0;
  for (std::string name, reason; cases >> name >> std::ws && std::getline(cases, reason); ++count) {
    FAILS("OSError", reason, load(name));
  }
  CHECK(count > 9);
  TSLibrary newer = {};
  newer.abi_version = TS_ABI_VERSION + 1;
  FAILS("OSError", "ABI version 2, expected 1", ts::Module{&newer});
}

static void replaced_file() {
  std::string name = "replaced" + std::to_string(getpid()) + ".so";
  std::vector<ts::Module> loaded;
  for (const char* source : {"kernels.so", "model.so"}) {
    std::ofstream(folder + "/" + name, std::ios::binary) << contents(source);
    loaded.push_back(load(name));
    std::remove((folder + "/" + name).c_str());
  }
  CHECK(loaded[0].entry().name() == "add" && loaded[1].entry().name() == "main");
}

int main(int argc, char** argv) {
  return run_tests(argc, argv,
                   {{"tensors", tensors},
                    {"functions", functions},
                    {"host_functions", host_functions},
                    {"separate_weights", separate_weights},
                    {"executor", executor},
                    {"bad_files", bad_files},
                    {"replaced_file", replaced_file}});
}
