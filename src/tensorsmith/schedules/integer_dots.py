"""The instruction that multiplies pairs of 16-bit integers and adds each pair into a 32-bit lane.

Quantized operands fit in 16 bits once their zero points are subtracted, so the sums are exact.
"""

from __future__ import annotations

from functools import cache

from tensorsmith.ir.dtype import INT32
from tensorsmith.lang.define import compute, placeholder, reduce_axis
from tensorsmith.lang.reducers import sum_over
from tensorsmith.lang.tensor import Tensor
from tensorsmith.lang.tensorize import Intrinsic

_SOURCE = """
TS_INLINE void {name}(const int16_t* pair, const int16_t* pairs, int32_t* sums) {{
  typedef int16_t Pairs __attribute__((vector_size({bytes}), aligned(2), may_alias));
  typedef uint32_t Sums __attribute__((vector_size({bytes}), aligned(4), may_alias));
  uint32_t both;
  __builtin_memcpy(&both, pair, sizeof both);
  Pairs repeated = (Pairs)((Sums){{0}} + both);
  *(Sums*)sums += (Sums)__builtin_ia32_pmaddwd{bits}(repeated, *(const Pairs*)pairs);
}}
"""


@cache
def pair_dot(lanes: int) -> tuple[Tensor, Intrinsic]:
    """What x86's `pmaddwd` adds to a vector of `lanes` sums, and the C function that runs it."""
    pair, pairs = placeholder(2, "int16", "pair"), placeholder(2 * lanes, "int16", "pairs")
    k = reduce_axis(2)
    sums = compute(
        lanes, lambda j: sum_over(pair[k].astype(INT32) * pairs[2 * j + k].astype(INT32), k), "sums"
    )
    name = f"ts_pair_dot{lanes}"
    return sums, Intrinsic(name, _SOURCE.format(name=name, bytes=4 * lanes, bits=32 * lanes))
