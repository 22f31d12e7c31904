"""Generated kernels under the address and undefined behaviour sanitizers."""

import subprocess
from random import Random

from random_kernels import random_case
from support import tool

import tensorsmith as ts
from tensorsmith.common.errors import ScheduleError
from tensorsmith.compiler.codegen.c_function import kernel_symbol
from tensorsmith.compiler.codegen.c_program import kernels_unit
from tensorsmith.compiler.codegen.toolchain import RUNTIME
from tensorsmith.compiler.lang.lowering.lower import specialise

# The real runtime hands out parts of one block, between which the sanitizer sees no border.
HOST = """
#include <stdlib.h>
#include <string.h>
int32_t ts_fail(TSContext* c, const char* kind, const char* message, const int64_t* d) { abort(); }
void* ts_push(TSContext* c, int64_t bytes) {
  void* memory;
  return posix_memalign(&memory, 64, bytes) ? 0 : memory;
}
void ts_pop(TSContext* c, void* memory) { free(memory); }
int32_t ts_parallel(TSContext* c, TSTask task, const void* closure, int64_t count) {
  return task(c, closure, 0, count);
}
"""


def call(kernel, data, sizes, expected):
    """C that runs `kernel` once, and exits if the result is wrong."""
    given, wanted = (", ".join(map(str, [*array.flat, 0])) for array in (data, expected))
    arguments = ", ".join(["0", "in", "out", *(str(sizes[v]) for v in kernel.parameters[2:])])
    return f"""{{
      static const int32_t given[] = {{{given}}}, wanted[] = {{{wanted}}};
      int32_t *in = malloc({data.nbytes}), *out = malloc({expected.nbytes});
      memcpy(in, given, {data.nbytes});
      if ({kernel_symbol(kernel.name)}({arguments})) return 2;
      if (memcmp(out, wanted, {expected.nbytes})) return 3;
      free(in), free(out);
    }}"""


def test_random_schedules(tmp_path):
    compiler, random = tool("gcc"), Random(100)
    kernels, calls = [], []
    while len(kernels) < 12:
        case = random_case(random)
        try:
            kernel = ts.lower(case.schedule, [case.input, case.output], f"case{len(kernels)}")
        except ScheduleError:
            continue
        kernels.append(specialise(kernel, vector_bytes=16))
        calls += [call(kernel, *example) for example in case.examples(random)]
    main = f"int main(void) {{ {''.join(calls)} return 0; }}"
    (tmp_path / "main.c").write_text(kernels_unit(kernels) + HOST + main)
    checks = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    folders = [f"-I{RUNTIME / name}" for name in ("c", "include")]
    subprocess.run([compiler, "-w", *checks, *folders, "main.c", "-lm"], cwd=tmp_path, check=True)
    environment = {"ASAN_OPTIONS": "detect_leaks=0"}  # which needs ptrace, and containers deny that
    done = subprocess.run(tmp_path / "a.out", env=environment, capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, b"")
