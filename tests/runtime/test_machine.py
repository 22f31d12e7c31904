"""The check of the processor, as macOS answers it."""

import subprocess

import pytest
from support import tool

from tensorsmith.compiler.codegen.toolchain import INCLUDES

# A processor with every flag. The one that QEMU emulates preserves no AVX-512 registers.
CPUID = """
#define __get_cpuid(leaf, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0u)
#define __get_cpuid_count(leaf, part, ...) __get_cpuid(leaf, __VA_ARGS__)
"""
SYSCTL = """
#define sysctlbyname(name, value, ...) (*(value) = OFFERED, strcmp(name, "hw.optional.avx512f"))
"""
MAIN = """
#include "machine.c"
int main(void) { printf("%d %d", has_feature(read_flags(), "avx2"),
                        has_feature(read_flags(), "avx512vl")); }
"""


@pytest.mark.parametrize("offered", [0, 1])
def test_macos_is_asked_for_avx512_which_it_enables_at_the_first_use(tmp_path, offered):
    (tmp_path / "sys").mkdir()
    for name, text in {"cpuid.h": CPUID, "sys/sysctl.h": SYSCTL, "main.c": MAIN}.items():
        (tmp_path / name).write_text(text)
    options = ["-D__APPLE__", f"-DOFFERED={offered}", "-ffunction-sections", "-Wl,--gc-sections"]
    folders = [f"-I{folder}" for folder in (tmp_path, *INCLUDES)]
    subprocess.run([tool("gcc"), *options, *folders, "main.c"], cwd=tmp_path, check=True)
    command = [tool("qemu-x86_64"), "-cpu", "Haswell", tmp_path / "a.out"]
    assert subprocess.check_output(command, text=True) == f"1 {offered}"
