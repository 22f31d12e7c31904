"""An instruction as `tensorize` takes it: a tensor expression, and a C function that runs it."""

from __future__ import annotations

from functools import cache

from tensorsmith.compiler.ir.expr import Binary, Cast, Const, Expr, Var
from tensorsmith.compiler.lang.define import compute, placeholder, reduce_axis
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.reducers import sum_over
from tensorsmith.compiler.lang.tensorize import Intrinsic
from tensorsmith.compiler.products.instructions import Instruction

# The loop serves exported C that is built without the instruction. GCC has only masked forms of the
# 512-bit ones.
_SOURCE = """
TS_INLINE void {name}(const {left}_t* x, const {right}_t* w, int64_t stride, int32_t* totals) {{
#if defined(__{feature}__) || defined(__ARM_FEATURE_{feature})
  typedef char Bytes __attribute__((vector_size({bytes})));
  typedef short Halves __attribute__((vector_size({bytes})));
  typedef int Ints __attribute__((vector_size({bytes})));
  typedef uint32_t Sums __attribute__((vector_size({bytes}), aligned(4), may_alias));
  typedef {right}_t Weights __attribute__((vector_size({weights}), aligned(1), may_alias));
  uint32_t words[{vectors}];
  __builtin_memcpy(words, x, sizeof words);
  Sums sums = *(Sums*)totals;
#define X(n) ((Sums){{0}} + words[n])
#define W(n) *(const Weights*)(w + n * stride)
#define VEX "{encoding}"
#if {bits} == 512 && !defined(__clang__)
#define X86(Result, name, a, b) __builtin_ia32_##name##512_mask(a, b, (Result){{0}}, -1)
#else
#define X86(Result, name, a, b) __builtin_ia32_##name##{bits}(a, b)
#endif
  {statement}
#undef X86
#undef VEX
#undef X
#undef W
  *(Sums*)totals = sums;
#else
  for (int lane = 0; lane < {lanes}; ++lane, w += {run}) {{
    totals[lane] = (int32_t)((int64_t)totals[lane] + {term});
  }}
#endif
}}
"""


@cache
def intrinsic(instruction: Instruction, lanes: int) -> tuple[Tensor, Intrinsic]:
    """What `instruction` adds to a vector of `lanes` sums, and the C function that runs it."""
    run, steps, once = instruction.run, range(instruction.steps), reduce_axis(1)
    x = placeholder(len(steps), instruction.left, "activations")
    w = placeholder((instruction.vectors, lanes * run), instruction.right, "weights")

    def element(lane: Expr) -> Expr:
        weights = [w[at // run, lane * run + at % run] for at in steps]
        return sum_over(instruction.term([x[at] for at in steps], weights), once)

    term = instruction.term(
        [Var(f"x[{at}]", x.dtype) for at in steps],
        [Var(f"w[{at // run} * stride + {at % run}]", w.dtype) for at in steps],
    )
    name, size = f"ts_{instruction.name}_x{lanes}", lanes * instruction.total.size
    details = {
        "name": name,
        "feature": str(instruction.feature(size)).upper(),
        "encoding": "%{vex%} " if size < 64 else "",
        "lanes": lanes,
        "bits": 8 * size,
        "bytes": size,
        "weights": lanes * run * w.dtype.size,
        "term": _in_c(term),
    }
    source = _SOURCE.format_map(vars(instruction) | details)
    return compute(lanes, element, "sums"), Intrinsic(name, source)


def _in_c(term: Expr) -> str:
    operands = [_in_c(child) for child in term.children]
    match term:
        case Cast(dtype):
            return f"({dtype}_t){operands[0]}"
        case Binary("min" | "max" as op):
            return "({0} {2} {1} ? {0} : {1})".format(*operands, "<" if op == "min" else ">")
        case Binary(op):
            return f"({f' {op} '.join(operands)})"
        case Const(value):
            return str(value)
    return str(term)
