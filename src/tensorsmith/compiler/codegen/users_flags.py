"""What exported C does about the flags that its user compiles it with."""

from __future__ import annotations

from tensorsmith.common.target import feature_macro

# The instructions that a compiler may pick for plain C, by the names of runtime/c/machine.c.
_X86 = """sse3 ssse3 sse4.1 sse4.2 sse4a popcnt movbe lzcnt bmi bmi2 tbm gfni avx avx2 fma fma4 xop
f16c avxvnni avxifma avxneconvert avxvnniint8 avxvnniint16 avx512f avx512bw avx512cd avx512dq
avx512vl avx512vnni avx512ifma avx512vbmi avx512vbmi2 avx512bitalg avx512vpopcntdq avx512bf16
avx512fp16 apx_f"""
_ARM_LINUX = "atomics fp16 fp16fml sha3 sve sve2 i8mm bf16"
_CONDITIONS = {
    **{name: f"defined({feature_macro(name)})" for name in (*_X86.split(), "dotprod")},
    **{
        name: f"defined(__linux__) && defined({feature_macro(name)})" for name in _ARM_LINUX.split()
    },
    "v": "defined(__linux__) && defined(__riscv_v)",
}

_NO_FAST_MATH = """\
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || __FINITE_MATH_ONLY__
#error "fast math makes this model's results wrong; compile this file with -fno-fast-math"
#endif"""
_BASELINE = """#if defined(__x86_64__) && defined(__clang__)
#pragma clang attribute push(__attribute__((target("arch=x86-64,no-sse3,no-popcnt,no-movbe,"  \\
                                                   "no-lzcnt,no-bmi,no-bmi2,no-tbm,no-gfni"))), \\
                             apply_to = function)
#elif defined(__x86_64__)
#pragma GCC push_options
#pragma GCC target("arch=x86-64")
#endif"""
_END_OF_BASELINE = """#if defined(__x86_64__) && defined(__clang__)
#pragma clang attribute pop
#elif defined(__x86_64__)
#pragma GCC pop_options
#endif"""


def under_users_flags(runtime: str) -> str:
    """`runtime`, made to check for the features that the flags chose, and to run without them."""
    names = "".join(
        f'#if {condition}\n"{name}",\n#endif\n' for name, condition in _CONDITIONS.items()
    )
    level = f"(const char* const[]){{\n{names}0}}"
    table = f"static const char* const* const ts_chosen_features[] = {{{level}, 0}};"
    chosen = "#define TS_FEATURES ts_chosen_features"
    return "\n".join([_NO_FAST_MATH, table, chosen, _BASELINE, runtime, _END_OF_BASELINE])
