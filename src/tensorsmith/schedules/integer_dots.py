"""The instructions that add several products of small integers to each 32-bit lane of a vector."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from tensorsmith.ir.dtype import INT8, INT16, UINT8
from tensorsmith.lang.define import compute, placeholder, reduce_axis
from tensorsmith.lang.dots import Dot
from tensorsmith.lang.reducers import sum_over
from tensorsmith.lang.tensor import Tensor
from tensorsmith.lang.tensorize import Intrinsic
from tensorsmith.target import Processor


@dataclass(frozen=True)
class Instruction:
    """`statement` is C that adds `dot` to `sums`, where the macro `feature` is defined.

    In it, `X(n)` is the nth 32 bits of activations in every lane, and `W(n)` the nth vector of
    weights. It needs `spare` registers besides those.
    """

    name: str
    dot: Dot
    feature: str
    statement: str
    spare: int = 0


_MADD = "sums += (Sums)X86(Ints, pmaddwd, %s, %s);"
_MADDUBS = [f"X86(Halves, pmaddubsw, (Bytes)X({n}), W({n}))" for n in range(2)]
_ONES = "(Halves){{0}} + 1"
_PAIRS = tuple(
    Instruction(
        f"pairs_of_{weights}",
        Dot(INT16, weights, 2, speed),
        "{madd}",
        _MADD % ("(Halves)X(0)", "__builtin_convertvector(W(0), Halves)"),
        spare=1,
    )
    for weights, speed in ((INT8, 1.55), (INT16, 1.5))
)
_SATURATING = (
    Instruction(
        "saturating_octets",
        Dot(UINT8, INT8, 4, 2.3, vectors=2, saturates=True),
        "{maddubs}",
        _MADD % (" + ".join(_MADDUBS), _ONES),
        spare=3,
    ),
    Instruction(
        "saturating_quads",
        Dot(UINT8, INT8, 4, 1.85, saturates=True),
        "{maddubs}",
        _MADD % (_MADDUBS[0], _ONES),
        spare=2,
    ),
)
# Compilers do not agree on built-in functions for these two, and their headers are slow to read.
_VNNI = Instruction(
    "vpdpbusd",
    Dot(UINT8, INT8, 4, 4),
    "{vnni}",
    '__asm__("{encoding}vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(X(0)), "v"(W(0)));',
)
_SDOT = Instruction(
    "sdot",
    Dot(INT8, INT8, 4, 4),
    "__ARM_FEATURE_DOTPROD",
    '__asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(W(0)), "w"(words[0]));',
)
_INSTRUCTIONS = {
    "": (),
    "pmaddwd": _PAIRS,
    "pmaddubsw": (*_SATURATING, *_PAIRS),
    "vnni": (_VNNI, *_PAIRS),
    "sdot": (_SDOT,),
}
# One product at a time needs no instruction of its own, and still reads fewer bytes than floats.
_PLAIN = (Dot(INT16, INT8, 1, 1), Dot(INT16, INT16, 1, 1))
_X86_SPELLINGS = {
    128: {"madd": "__SSE2__", "maddubs": "__SSSE3__"},
    256: {"madd": "__AVX2__", "maddubs": "__AVX2__", "vnni": "__AVXVNNI__", "encoding": "%{vex%} "},
    512: {
        "madd": "__AVX512BW__",
        "maddubs": "__AVX512BW__",
        "vnni": "__AVX512VNNI__",
        "encoding": "",
    },
}

# The loops serve exported C that is built without the instruction. GCC has only masked forms of the
# 512-bit ones.
_SOURCE = """
TS_INLINE void {name}(const {left}_t* x, const {right}_t* w, int64_t stride, int32_t* totals) {{
#if defined({feature})
  typedef char Bytes __attribute__((vector_size({bytes})));
  typedef short Halves __attribute__((vector_size({bytes})));
  typedef int Ints __attribute__((vector_size({bytes})));
  typedef uint32_t Sums __attribute__((vector_size({bytes}), aligned(4), may_alias));
  typedef {right}_t Weights __attribute__((vector_size({weights}), aligned(1), may_alias));
  uint32_t words[{vectors}];
  __builtin_memcpy(words, x, sizeof words);
  Sums sums = *(Sums*)totals;
#define X(n) ((Sums){{0}} + words[n])
#define W(n) {as_bytes}*(const Weights*)(w + n * stride)
#if {bits} == 512 && !defined(__clang__)
#define X86(Result, name, a, b) __builtin_ia32_##name##512_mask(a, b, (Result){{0}}, -1)
#else
#define X86(Result, name, a, b) __builtin_ia32_##name##{bits}(a, b)
#endif
  {statement}
#undef X86
#undef X
#undef W
  *(Sums*)totals = sums;
#else
  for (int lane = 0; lane < {lanes}; ++lane) {{
    for (int at = 0; at < {run}; at += 2) {{
      {partial} partial = 0;
      for (int n = 0; n < {vectors}; ++n) {{
        const {left}_t* a = x + n * {run} + at;
        const {right}_t* b = w + n * stride + lane * {run} + at;
        int64_t pair = (int64_t)a[0] * b[0] + a[1] * b[1];
        partial += {pair};
      }}
      totals[lane] = (int32_t)((int64_t)totals[lane] + partial);
    }}
  }}
#endif
}}
"""


def instructions(processor: Processor) -> tuple[Instruction, ...]:
    return _INSTRUCTIONS[processor.integer_dots]


def dots_of(processor: Processor) -> tuple[Dot, ...]:
    """Every way in which the schedules for `processor` can multiply small integers."""
    return (*(instruction.dot for instruction in instructions(processor)), *_PLAIN)


@cache
def intrinsic(instruction: Instruction, lanes: int) -> tuple[Tensor, Intrinsic]:
    """What `instruction` adds to a vector of `lanes` sums, and the C function that runs it."""
    dot, once = instruction.dot, reduce_axis(1)
    x = placeholder(dot.steps, dot.left, "activations")
    w = placeholder((dot.vectors, lanes * dot.run), dot.right, "weights")
    sums = compute(
        lanes,
        lambda lane: sum_over(
            dot.term(
                [x[at] for at in range(dot.steps)],
                [w[at // dot.run, lane * dot.run + at % dot.run] for at in range(dot.steps)],
            ),
            once,
        ),
        "sums",
    )
    name, spellings = f"ts_{instruction.name}_x{lanes}", _X86_SPELLINGS[32 * lanes]
    source = _SOURCE.format(
        name=name,
        feature=instruction.feature.format(**spellings),
        statement=instruction.statement.format(**spellings),
        lanes=lanes,
        bits=32 * lanes,
        bytes=4 * lanes,
        weights=lanes * dot.run * dot.right.size,
        as_bytes="(Bytes)" if dot.run == 4 else "",
        partial="int16_t" if dot.saturates else "int64_t",
        pair="pair < -32768 ? -32768 : pair > 32767 ? 32767 : pair" if dot.saturates else "pair",
        **vars(dot),
    )
    return sums, Intrinsic(name, source)
