"""Writes docs/reference/operators.md from the converters and the record of the node tests."""
# ruff: noqa: E501 (the rows of a table cannot be wrapped)

from pathlib import Path
from textwrap import fill

import onnx
from onnx_suite import RECORD, count

from tensorsmith.frontends.onnx import converters  # noqa: F401
from tensorsmith.frontends.onnx.contrib import UNOFFICIAL
from tensorsmith.frontends.onnx.function_bodies import is_expandable
from tensorsmith.frontends.onnx.node import CONVERTERS
from tensorsmith.frontends.onnx.validity import NEWEST_OPSET, OLDEST_OPSET
from tensorsmith.frontends.onnx.walker import CONTROL_FLOW

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "operators.md"

_TEMPLATE = """\
# ONNX operators

<!-- Written by `python tests/operator_table.py`. Edit that, or tests/onnx_suite.toml. -->

tensorsmith reads opsets {oldest} to {newest}, each with the meaning of its own version. Tensors hold
bool, integers of 8 to 64 bits, float16, bfloat16, float32, float64 or a [narrow type](#narrow-types).
Strings and complex numbers are refused.

## Node tests

The onnx {version} package has {cases:,} node tests in the default domain whose inputs and outputs
are all tensors of bool, integers, float16, float32, float64 or a narrow type. They run through
`tensorsmith.onnx_backend` on the CPU, at their own tolerances.

| Outcome | Cases |
|---|--:|
| Pass, with every input given at run time | {passed:,} |
| Pass, with the inputs that decide a rank or an axis fixed | {fixed} |
| Refused with an error | {refused} |
| Give other numbers | {differs} |

```sh
python tests/onnx_suite.py                # all of them
python tests/onnx_suite.py 'conv|pool'    # those whose names match
```

[tests/onnx_suite.toml](../../tests/onnx_suite.toml) names each case in the last three rows. The suite
fails if a case does worse or better than that file says.

| Outcome | Cases | Why |
|---|--:|---|
{reasons}

## The backend

`tensorsmith.onnx_backend` has `prepare`, `run_model`, `run_node` and `supports_device`, so ONNX's own
runner takes it: `onnx.backend.test.BackendTest(tensorsmith.onnx_backend)`.

```python
from tensorsmith import onnx_backend

prepared = onnx_backend.prepare(model)  # an onnx.ModelProto
outputs = prepared.run([x, axes])  # a list or a dict; index the result by position or name
```

Where an input decides a rank or an axis, the backend compiles once for each value that it is given.
`ts.compile` asks for that value in `constants=` instead.

## Arithmetic

These add to [the general rules](arithmetic.md). [Corner cases](layers.md) have a page of their own.

| Topic | Behaviour |
|---|---|
| NaN | Activations, Clip, Max, Min, ReduceMax and ReduceMin pass it on, as NumPy does. ArgMax and ArgMin give the position of a NaN. |
| Integers | Div and ReduceMean round toward zero, and Pow is exact. |
| float16, bfloat16 | A formula works in float32 from operator to operator, and rounds where it ends: at an output, a Cast to another type, or a product with weights. Sums are in float32. |
| Normalisations | The variance takes a second pass over the data, so a large mean does not cancel it. |
| Quantised products | Sums are exact in int32: no partial sum saturates at 16 bits. |
| Random operators | Without `seed`, each call draws anew. With it, each call gives the same numbers, on any target. The trips of a Loop always differ. |

## Narrow types

Integers of 2 and 4 bits and floats of 4, 6 and 8 can be cast, quantised, dequantised and moved, but
not carried by a loop. As a library's inputs and outputs they take a byte for each element: in Python
an array of [ml_dtypes](https://pypi.org/project/ml-dtypes/), and in C the same bytes as uint8.

| Weights | Stored in |
|---|---|
| Integers of up to 4 bits, and DequantizePacked's Q4_0 | 4 bits, with their own scales and zero points |
| Its Q5_0 and MXFP4 | 6 bits |
| Its Q8_0, Q8_1 and IQ4_NL | 8 bits |
| Its other formats, narrow floats and MatMulBnb4 | The type that they are decoded to |

DequantizePacked needs a constant input unless its blocks have 32 weights.

## ONNX Runtime's operators

The operators that ONNX Runtime's optimisers, quantisers and model builder write are
[listed below](#operators). Each means what it does on ONNX Runtime's CPU provider.

| Operator | Limits |
|---|---|
| Attention, MultiHeadAttention | No `do_rotary`, `past_present_share_buffer`, `cache_indirection` or output of scores |
| GroupQueryAttention | No quantised cache, `query_seqlens` or output of scores. The cache is written anew in each call. |
| MatMulNBits | Constant weights of 2, 4 or 8 bits. With `accuracy_level=4`, activations are rounded to int8 in the same blocks, which is faster. |
| DynamicQuantizeLSTM | The input is rounded to 8 bits and the state is not. |
| MoE, QMoE | No third matrix, and SwiGLU only interleaved. QMoE's levels are integers, and its activations are not rounded. |
| `com.microsoft.nchwc` | Refused: `ORT_ENABLE_ALL` lays float convolutions out for a processor that the file does not name. Save with `ORT_ENABLE_EXTENDED`. |

## Operators

{operators}
"""

_DIRECT = "**Defined in tensorsmith:**"
_EXPANDED = "**Compiled from the function that ONNX defines them by:**"
_MISSING = "**Not supported:**"
_FOREIGN = "**From other domains, and ONNX Runtime's own:**"


def _operators():
    groups = {_DIRECT: [], _EXPANDED: [], _FOREIGN: [], _MISSING: []}
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    for name in sorted(standard | {name for name in CONVERTERS if "." in name} | UNOFFICIAL):
        if name in CONVERTERS or name in CONTROL_FLOW:
            groups[_DIRECT if name in standard else _FOREIGN].append(name)
        else:
            groups[_EXPANDED if is_expandable(name, NEWEST_OPSET) else _MISSING].append(name)
    return (fill(f"{title} {', '.join(names)}.", 100) for title, names in groups.items())


def page():
    counts = {status: count(status) for status in ("fixed", "refused", "differs")}
    reasons = (
        f"| {status.capitalize()} | {len(group['cases'])} | {' '.join(group['why'].split())} |"
        for status in counts
        for group in RECORD.get(status, ())
    )
    return _TEMPLATE.format(
        oldest=OLDEST_OPSET,
        newest=NEWEST_OPSET,
        version=RECORD["onnx"],
        cases=RECORD["cases"],
        passed=RECORD["cases"] - sum(counts.values()),
        reasons="\n".join(reasons),
        operators="\n\n".join(_operators()),
        **counts,
    )


if __name__ == "__main__":
    PAGE.write_text(page())
