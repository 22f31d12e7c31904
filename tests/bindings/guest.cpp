// How a library behaves in its host's process: under threads, forks, reloading and damaged files.
#include <malloc.h>
#include <sched.h>
#include <sys/wait.h>

#include <atomic>
#include <filesystem>
#include <numeric>
#include <random>
#include <thread>

#include "harness.hpp"

using namespace std::chrono_literals;

// Large enough that the pool's workers take part.
static bool squares_right(const ts::Function& outer, float first) {
  Floats x(200);
  std::iota(x.begin(), x.end(), first);
  Floats table = outer.run({ts::Tensor::from_vector(x, {200})}).at(0).to_vector<float>();
  for (size_t i = 0; i < table.size(); ++i) {
    if (table[i] != x[i / 200] * x[i % 200]) return false;
  }
  return true;
}

static long entries(const char* path) {
  return std::distance(std::filesystem::directory_iterator(path), {});
}

template <typename Condition>
static bool eventually(Condition holds) {
  for (int attempt = 0; attempt < 200; ++attempt, std::this_thread::sleep_for(50ms)) {
    if (holds()) return true;
  }
  return false;
}

static void threads() {
  ts::Module model = load("apart.so", 3);
  ts::Function outer = load("kernels.so", 3).get_function("outer");
  std::string params = contents("apart.params");
  model.load_params(ts::Bytes(params));
  std::vector<std::thread> callers;
  for (int i = 0; i < 8; ++i) {
    ts::Tensor data = image();
    data.data<float>()[0] = i;
    callers.emplace_back([&, i, data, serial = classify(model, data)] {
      for (int round = 0; round < 40; ++round) {
        CHECK(classify(model, data) == serial && squares_right(outer, i));
        FAILS("TypeError", "got " + std::to_string(i + 3),
              outer.call(std::vector<ts::Value>(i + 3)));
        if (i < 2) model.load_params(ts::Bytes(params));
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
}

static void forks() {
  std::optional<ts::Function> outer = load("kernels.so").get_function("outer");
  auto child_succeeds = [&] {
    pid_t child = fork();
    if (!child) {
      alarm(60);
      bool right = squares_right(*outer, 1) && entries("/proc/self/task") == 2;
      outer.reset();
      _exit(!right);
    }
    int status = -1;
    return waitpid(child, &status, 0) == child && status == 0;
  };
  CHECK(squares_right(*outer, 0) && child_succeeds());

  std::atomic<bool> stop = false;
  std::thread caller([&] {
    ts::Tensor x = ts::Tensor::from_vector(Floats(900), {900}),
               table = ts::Tensor::empty<float>({900, 900});
    while (!stop) (*outer)(x, table);
  });
  for (int i = 0; i < 30; ++i) CHECK(child_succeeds());
  stop = true;
  caller.join();
}

static void cycle() {
  CHECK(are_the_logits(classify(load("model.so"))));
  ts::Function add = load("kernels.so").entry();
  ts::Tensor x = ts::Tensor::from_vector(Floats(64), {64});
  add(x, x, x);
  FAILS("TypeError", "got 0", add());
}

static void cycles() {
  auto mappings = [] {
    std::ifstream maps("/proc/self/maps");
    return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
  };
  for (int i = 0; i < 20; ++i) cycle();
  long descriptors = entries("/proc/self/fd"), mapped = mappings();
  size_t heap = mallinfo2().uordblks;
  for (int i = 0; i < 1000; ++i) cycle();
  // The slack is for the allocator's caches, and is less than the smallest block for each cycle.
  CHECK(mallinfo2().uordblks < heap + 16000);
  CHECK(entries("/proc/self/fd") == descriptors && mappings() <= mapped + 2);
  CHECK(eventually([] { return entries("/proc/self/task") == 1; }));
}

static void idle() {
  ts::Function outer = load("kernels.so", 4).get_function("outer");
  CHECK(entries("/proc/self/task") == 1);
  CHECK(squares_right(outer, 0) && entries("/proc/self/task") == 4);
  CHECK(eventually([] {
    std::clock_t before = std::clock();
    std::this_thread::sleep_for(200ms);
    return std::clock() - before < CLOCKS_PER_SEC / 2000;
  }));
}

static void affinity() {
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  CHECK(!sched_setaffinity(0, sizeof one, &one));
  ts::Module module = load("kernels.so", 0);
  CHECK(module.threads() == 1 && squares_right(module.get_function("outer"), 0));
  CHECK(entries("/proc/self/task") == 1);
}

// The result has no spare capacity, so that a sanitizer sees any read beyond it.
static std::vector<char> damaged(std::string text, size_t span, std::mt19937& random) {
  static const std::string pieces[] = {"0",
                                       "1",
                                       "2",
                                       "7",
                                       "-1",
                                       "99999999999",
                                       "[",
                                       "]",
                                       "{",
                                       "}",
                                       ",",
                                       "\"",
                                       "\\ud83d",
                                       "[]",
                                       "",
                                       "null",
                                       std::string(1, '\0'),
                                       "\xff",
                                       "\x01",
                                       "\x40",
                                       "\xff\xff\xff\xff\xff\xff\xff\x7f"};
  for (int edits = 1 + random() % 3; edits--;) {
    size_t at = random() % std::min(span, text.size());
    const std::string& piece = pieces[random() % std::size(pieces)];
    size_t digit = text.find_first_of("0123456789", at);
    switch (random() % 4) {
      case 0: text.replace(at, piece.size(), piece); break;
      case 1: text.replace(at, random() % 4, piece); break;
      default: text[digit < span ? digit : at] = '0' + random() % 10;
    }
  }
  return {text.begin(), text.end() - (random() % 16 ? 0 : random() % text.size())};
}

template <typename Attempt>
static void fuzz(const std::string& original, size_t span, Attempt attempt) {
  std::mt19937 random(1);
  int accepted = 0, refused = 0;
  for (int round = 0; round < 10000; ++round) {
    try {
      attempt(damaged(original, span, random));
      ++accepted;
    } catch (const ts::Error&) {
      ++refused;
    }
  }
  CHECK(accepted > 50 && refused > 50);
}

static void fuzz_graphs() {
  ts::Module kernels = load("graph.so", 1);
  std::string json = contents("graph.json"), params = contents("graph.params");
  ts::Tensor data = image();
  fuzz(json, json.find("\"metadata\""), [&](const std::vector<char>& text) {
    ts::GraphExecutor executor({text.begin(), text.end()}, kernels);
    executor.get_function("get_input_info")();
    executor.load_params(ts::Bytes(params));
    executor.set_input(0, data);
    executor.run();
    for (size_t i = 0; i < executor.get_num_outputs(); ++i) executor.get_output(i);
  });
}

static void fuzz_params() {
  ts::GraphExecutor executor(contents("graph.json"), load("graph.so", 1));
  ts::Module model = load("apart.so", 1);
  for (auto [module, name] :
       {std::pair<ts::Module, std::string>{executor, "graph"}, {model, "apart"}}) {
    std::string params = contents(name + ".params");
    for (size_t span : {size_t{300}, params.size()}) {
      fuzz(params, span, [module = module](auto bytes) { module.load_params(ts::Bytes(bytes)); });
    }
    module.load_params(ts::Bytes(params));
  }
  CHECK(are_the_logits(classify(model)));
}

int main(int argc, char** argv) {
  return run_tests(argc, argv,
                   {{"threads", threads},
                    {"forks", forks},
                    {"cycle", cycle},
                    {"cycles", cycles},
                    {"idle", idle},
                    {"affinity", affinity},
                    {"fuzz_graphs", fuzz_graphs},
                    {"fuzz_params", fuzz_params}});
}
