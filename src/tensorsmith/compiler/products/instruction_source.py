"""An instruction as `tensorize` takes it: a tensor expression, and a C function that runs it."""

from __future__ import annotations

from functools import cache

from tensorsmith.common.target import feature_macro
from tensorsmith.compiler.ir.dtype import BFLOAT16, FLOAT16, DType
from tensorsmith.compiler.ir.expr import Binary, Cast, Const, Expr, Var
from tensorsmith.compiler.lang.define import compute, placeholder, reduce_axis
from tensorsmith.compiler.lang.operations import Tensor
from tensorsmith.compiler.lang.reducers import sum_over
from tensorsmith.compiler.lang.tensorize import Intrinsic
from tensorsmith.compiler.products.instructions import Instruction

# The loop serves exported C that is built without the instruction. GCC has only masked forms of the
# 512-bit ones.
_SOURCE = """
TS_INLINE void {name}(const {left}* x, int64_t pitch, const {right}* w, int64_t stride,
                      {total}* totals, int64_t width) {{
#if defined({macro})
  typedef char Bytes __attribute__((vector_size({bytes})));
  typedef short Halves __attribute__((vector_size({bytes})));
  typedef int Ints __attribute__((vector_size({bytes})));
  typedef uint32_t Words __attribute__((vector_size({bytes})));
  typedef uint64_t Rows __attribute__((vector_size({bytes})));
  typedef {lane} Sums __attribute__((vector_size({bytes}), aligned(4), may_alias));
  typedef {right} Weights __attribute__((vector_size({weights}), aligned(1), may_alias));
  uint32_t words[{words}];
  __builtin_memcpy(words, x, sizeof words);
  Sums sums = *(Sums*)totals;
#define X(n) ((Words){{0}} + words[n])
#define W(n) *(const Weights*)(w + n * stride)
#define ROW(n) ({{ uint64_t row; __builtin_memcpy(&row, x + n * pitch, 8); row; }})
#define PAIR ((Rows){{ROW(0), ROW(1)}})
#define VEX "{encoding}"
#if {bits} == 512 && !defined(__clang__)
#define X86(Result, name, a, b) __builtin_ia32_##name##512_mask(a, b, (Result){{0}}, -1)
#else
#define X86(Result, name, a, b) __builtin_ia32_##name##{bits}(a, b)
#endif
  {statement}
#undef X86
#undef VEX
#undef PAIR
#undef ROW
#undef X
#undef W
  *(Sums*)totals = sums;
#else
  for (int row = 0; row < {rows}; ++row, x += pitch, totals += width) {{
    for (int lane = 0; lane < {columns}; ++lane) totals[lane] = ({lane})totals[lane] + {term};
  }}
#endif
}}
"""
_WIDENED = {
    BFLOAT16: "((union {{ uint32_t bits; float value; }}){{(uint32_t){} << 16}}).value",
    FLOAT16: "(float)((union {{ uint16_t bits; _Float16 value; }}){{{}}}).value",
}


@cache
def intrinsic(instruction: Instruction, lanes: int) -> tuple[Tensor, Intrinsic]:
    """What `instruction` adds to a vector of `lanes` sums, and the C function that runs it."""
    run, steps, once = instruction.run, range(instruction.steps), reduce_axis(1)
    rows, columns = instruction.rows, lanes // instruction.rows
    x = placeholder((rows, len(steps)), instruction.left, "activations")
    w = placeholder((instruction.vectors, columns * run), instruction.right, "weights")

    def element(row: Expr, lane: Expr) -> Expr:
        weights = [w[at // run, lane * run + at % run] for at in steps]
        return sum_over(instruction.term([x[row, at] for at in steps], weights), once)

    term = instruction.term(
        [Var(f"x[{at}]", x.dtype) for at in steps],
        [Var(f"w[{at // run} * stride + lane * {run} + {at % run}]", w.dtype) for at in steps],
    )
    name, size = f"ts_{instruction.name}_x{lanes}", lanes * instruction.total.size
    details = {
        **{role: _type(getattr(instruction, role)) for role in ("left", "right", "total")},
        "name": name,
        "lane": "float" if instruction.total.is_float else "uint32_t",
        "macro": feature_macro(str(instruction.feature(size))),
        "encoding": "%{vex%} " if size < 64 else "",
        "columns": columns,
        "bits": 8 * size,
        "bytes": size,
        "weights": columns * run * w.dtype.size,
        "words": len(steps) * x.dtype.size // 4,
        "term": _in_c(term),
    }
    source = _SOURCE.format_map(vars(instruction) | details)
    return compute((rows, columns), element, "sums"), Intrinsic(name, source)


def _type(dtype: DType) -> str:
    return "uint16_t" if dtype.is_half else "float" if dtype.is_float else f"{dtype}_t"


def _in_c(term: Expr) -> str:
    operands = [_in_c(child) for child in term.children]
    match term:
        case Cast(dtype, value):
            return _WIDENED.get(value.dtype, f"({_type(dtype)}){{}}").format(*operands)
        case Binary("min" | "max" as op):
            return "({0} {2} {1} ? {0} : {1})".format(*operands, "<" if op == "min" else ">")
        case Binary(op):
            return f"({f' {op} '.join(operands)})"
        case Const(value):
            return str(value)
    return str(term)
