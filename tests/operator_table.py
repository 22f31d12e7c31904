"""Writes docs/operators.md from the converters and the record of the node tests."""
# ruff: noqa: E501 (the rows of a table cannot be wrapped)

from collections import defaultdict
from pathlib import Path

import onnx
from onnx_suite import RECORD, count

from tensorsmith.frontends.onnx import converters  # noqa: F401
from tensorsmith.frontends.onnx.functions import is_expandable
from tensorsmith.frontends.onnx.node import CONVERTERS
from tensorsmith.frontends.onnx.walker import CONTROL_FLOW

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
_OLDEST, _NEWEST = 7, onnx.defs.onnx_opset_version()

_TEMPLATE = """\
# ONNX operators

<!-- Written by `python tests/operator_table.py`. Edit that, or tests/onnx_suite.toml. -->

tensorsmith reads opsets {oldest} to {newest}, each with the meaning of its own version. Tensors hold
bool, integers of 8 to 64 bits, float16, bfloat16, float32 or float64. Strings, complex numbers and
the narrower types, such as float8 and int4, are refused.

## Node tests

The onnx {version} package has {cases:,} node tests in the default domain whose inputs and outputs
are all tensors of bool, 8 to 64-bit integers, float16, float32 or float64. They run through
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

[tests/onnx_suite.toml](../tests/onnx_suite.toml) names each case in the last three rows. The suite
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

| Topic | Behaviour |
|---|---|
| NaN | Activations, Clip, Max, Min, ReduceMax and ReduceMin pass it on, as NumPy does. ArgMax and ArgMin give the position of a NaN. |
| Integers | Overflow wraps. Div and ReduceMean round toward zero, and Pow is exact. Dividing by zero is an error. |
| Cast | A float becomes an integer by rounding toward zero. It saturates, and NaN becomes 0. |
| float16, bfloat16 | Activations, reductions, normalisations, Einsum and Attention work in float32 and round once. |
| Normalisations | The variance takes a second pass over the data, so a large mean does not cancel it. |
| Quantised products | Sums are exact in int32: no partial sum saturates at 16 bits. |
| Random operators | A number depends only on the seed and its position, so **every call, and every iteration of a Loop, gives the same numbers**. Without `seed`, the name of the node's output is the seed. To sample afresh, make the noise an input. |

## Operators

"Direct" operators have a definition in tensorsmith. "Expanded" ones are compiled from the function
that ONNX defines them by. The versions are the opsets in which the operator appeared or changed.

| Operator | Versions | Support |
|---|---|---|
{operators}
"""


def _operators():
    versions = defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain:
            versions[schema.name].add(max(schema.since_version, _OLDEST))
    for name, opsets in sorted(versions.items()):
        if name in CONVERTERS or name in CONTROL_FLOW:
            support = "direct"
        else:
            support = "expanded" if is_expandable(name, _NEWEST) else "**not supported**"
        yield f"| {name} | {', '.join(map(str, sorted(opsets)))} | {support} |"
    yield from (f"| {name} | | direct |" for name in sorted(CONVERTERS) if "." in name)


def page():
    counts = {status: count(status) for status in ("fixed", "refused", "differs")}
    reasons = (
        f"| {status.capitalize()} | {len(group['cases'])} | {' '.join(group['why'].split())} |"
        for status in counts
        for group in RECORD.get(status, ())
    )
    return _TEMPLATE.format(
        oldest=_OLDEST,
        newest=_NEWEST,
        version=RECORD["onnx"],
        cases=RECORD["cases"],
        passed=RECORD["cases"] - sum(counts.values()),
        reasons="\n".join(reasons),
        operators="\n".join(_operators()),
        **counts,
    )


if __name__ == "__main__":
    PAGE.write_text(page())
