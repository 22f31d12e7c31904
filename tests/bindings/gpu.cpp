// tensorsmith.hpp with a library for a GPU, whose type of device is in TENSORSMITH_GPU.
#include <thread>

#include "harness.hpp"

static const TSDevice cpu = {TS_CPU, 0};
static const bool is_cuda = std::string(std::getenv("TENSORSMITH_GPU")) == "cuda";
static const TSDevice gpu = {is_cuda ? TS_CUDA : TS_OPENCL, 0};

static void tensors() {
  CHECK(ts::exists(cpu) && !ts::exists(gpu));
  FAILS("ValueError", "first load a library", ts::Tensor::empty<float>({2}, gpu));
  std::optional<ts::Module> kernels = load("kernels.so");
  CHECK(ts::exists(gpu) && !ts::exists({gpu.type, 99}));
  ts::Tensor on_host = ts::Tensor::from_vector(Floats{3, 4}, {2}), a = on_host.to(gpu);
  ts::Tensor sum = ts::Tensor::empty<float>({2}, gpu);
  std::string format = is_cuda ? "ptx" : "cl";
  kernels->load_code(format, ts::Bytes(contents("kernels." + format)));
  kernels->get_function("add")(a, on_host, sum);
  ts::synchronize(gpu);
  CHECK(sum.to_vector<float>() == Floats{6, 8});
  ts::Tensor made = kernels->get_function("mirror").run({sum}).front();
  FAILS("ValueError", "not on the CPU", made.data<float>());
  FAILS("ValueError", "there is no device", a.to({gpu.type, 99}));
  FAILS("MemoryError", "out of device memory", ts::Tensor::empty<float>({1ll << 50}, gpu));
  FAILS("ValueError", "no kernel",
        kernels->load_code(format, ts::Bytes(contents("other." + format))));
  kernels.reset();
  CHECK(made.device().type == gpu.type && made.clone().to_vector<float>() == Floats{16, 12});
}

static void executor() {
  ts::GraphExecutor graph(contents("graph.json"), load("graph.so"), gpu);
  graph.load_params(ts::Bytes(contents("graph.params")));
  graph.set_input("data", image().to(gpu));
  graph.run();
  ts::Tensor logits = graph.get_output(0);
  CHECK(logits.device().type == gpu.type && are_the_logits(logits.to_vector<float>()));
}

static void threads() {
  ts::Module model = load("apart.so");
  std::string params = contents("apart.params");
  model.load_params(ts::Bytes(params));
  std::vector<std::thread> callers;
  for (int i = 0; i < 4; ++i) {
    callers.emplace_back([&, i] {
      for (int call = 0; call < 10; ++call) {
        if (i == 0) model.load_params(ts::Bytes(params));
        CHECK(are_the_logits(classify(model, i % 2 ? image().to(gpu) : image())));
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
}

// These are destroyed at exit, after the driver has taken itself apart.
static std::optional<ts::Module> lasting_module;
static std::optional<ts::Tensor> lasting_tensor;

static void at_exit() {
  lasting_module = load("kernels.so");
  ts::Tensor a = ts::Tensor::from_vector(Floats{3, 4}, {2}).to(gpu);
  lasting_tensor = lasting_module->get_function("mirror").run({a}).front();
}

int main(int argc, char** argv) {
  return run_tests(
      argc, argv,
      {{"tensors", tensors}, {"executor", executor}, {"threads", threads}, {"at_exit", at_exit}});
}
