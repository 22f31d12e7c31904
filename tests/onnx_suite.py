"""Runs the node tests of the onnx package through `tensorsmith.onnx_backend`.

    python tests/onnx_suite.py 'conv_|maxpool'    # the cases whose names match, or by default all
    python tests/onnx_suite.py '' opencl          # for another target than the CPU

It prints what differs from `onnx_suite.toml`, the record of the cases that do not simply pass.
"""

import itertools
import pickle
import re
import sys
import tomllib
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from tensorsmith import onnx_backend
from tensorsmith.common.errors import UnsupportedError
from tensorsmith.common.files import replacing
from tensorsmith.frontends.onnx.narrow_types import NARROW_TYPES

RECORD = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
EXPECTED = {
    name: status
    for status in ("fixed", "refused", "differs")
    for group in RECORD.get(status, ())
    for name in group["cases"]
}

_TYPES = "bool float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_ELEMENT_TYPES = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in _TYPES.split()}
_ELEMENT_TYPES |= NARROW_TYPES.keys()
# Starting the C compiler and the linker costs more than most cases do, so they share libraries.
_CASES_PER_LIBRARY = 24


@dataclass(frozen=True)
class Outcome:
    """`status` is passed, fixed (passed with inputs fixed), refused, differs or failed."""

    name: str
    status: str
    detail: str = ""

    @property
    def is_expected(self):
        return self.status == EXPECTED.get(self.name, "passed")

    def __str__(self):
        expected = EXPECTED.get(self.name, "passed")
        detail = " ".join(self.detail.split())[:300]
        return f"{self.name}: {self.status} (on record: {expected}) {detail}"


def count(status):
    return sum(one == status for one in EXPECTED.values())


@cache
def cases():
    """The cases in the default domain whose inputs and outputs are tensors of the usual types."""
    # onnx generates them by running its reference code, which takes seconds.
    name = f"onnx-{onnx.__version__}-cases-of-{len(_ELEMENT_TYPES)}-types.pickle"
    saved = Path(__file__).parents[1] / ".pytest_cache" / name
    if not saved.exists():
        with warnings.catch_warnings(action="ignore"):
            generated = list(filter(_is_in_scope, load_model_tests(kind="node")))
        saved.parent.mkdir(exist_ok=True)
        with replacing(saved) as file:
            pickle.dump(generated, file)
    return {case.name.removeprefix("test_"): case for case in pickle.loads(saved.read_bytes())}


def _is_in_scope(case):
    graph = case.model.graph
    types = {info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)}
    return types <= _ELEMENT_TYPES and all(node.domain in ("", "ai.onnx") for node in graph.node)


def batches(names):
    """Lists of cases that can share a library."""

    def kind(name):
        model = cases()[name].model
        alone = model.functions or EXPECTED.get(name) in ("refused", "differs")
        opsets = [(entry.domain, entry.version) for entry in model.opset_import]
        return name if alone else "", opsets, model.ir_version

    for _, group in itertools.groupby(sorted(sorted(names), key=kind), kind):
        while batch := list(itertools.islice(group, _CASES_PER_LIBRARY)):
            yield batch


def run(names, target="cpu"):
    """The outcomes of one batch. If it raises, it is split until the cause is found."""
    try:
        return _run_together(names, target)
    except Exception as error:
        if len(names) == 1:
            status = "refused" if isinstance(error, UnsupportedError) else "failed"
            return [Outcome(names[0], status, f"{type(error).__name__}: {error}")]
        first = [name for name in names if f"'{name}/" in str(error)][:1] or names[::2]
        outcomes = run(first, target) + run([name for name in names if name not in first], target)
        if not any(outcome.status in ("refused", "failed") for outcome in outcomes):
            outcomes.append(Outcome(f"{names[0]} and its batch", "failed", repr(error)))
        return outcomes


def _run_together(names, target):
    data = {name: _data(cases()[name]) for name in names}
    prepared = onnx_backend.PreparedModel(_joined(names), target)
    results = iter(prepared.run([array for inputs, _ in data.values() for array in inputs]))
    outcomes = []
    for name, (_, expected) in data.items():
        case, actual = cases()[name], list(itertools.islice(results, len(expected)))
        fixed = [one for one in prepared.fixed if one.startswith(f"{name}/")]
        try:
            Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)
            outcomes.append(Outcome(name, "fixed" if fixed else "passed", " ".join(fixed)))
        except AssertionError as error:
            outcomes.append(Outcome(name, "differs", str(error)))
    return outcomes


def _data(case):
    def array(item):
        is_proto = isinstance(item, onnx.TensorProto)
        return onnx.numpy_helper.to_array(item) if is_proto else np.asarray(item)

    ((inputs, outputs),) = case.data_sets
    return list(map(array, inputs)), list(map(array, outputs))


def _joined(names):
    """One model with the graphs of all the cases side by side."""
    model = onnx.ModelProto()
    model.CopyFrom(cases()[names[0]].model)
    model.ClearField("graph")
    for name in names:
        graph = onnx.GraphProto()
        graph.CopyFrom(cases()[name].model.graph)
        _prefix(graph, f"{name}/")
        model.graph.MergeFrom(graph)
    return model


def _prefix(graph, prefix):
    infos = (*graph.input, *graph.output, *graph.value_info)
    for item in (*infos, *graph.initializer):
        item.name = prefix + item.name
    for dim in (dim for info in infos for dim in info.type.tensor_type.shape.dim):
        if dim.dim_param:
            dim.dim_param = prefix + dim.dim_param
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name and prefix + name for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _prefix(attribute.g, prefix)


def main(pattern="", target="cpu"):
    names = [name for name in cases() if re.search(pattern, name)]
    surprises = 0
    for batch in batches(names):
        for outcome in run(batch, target):
            if not outcome.is_expected:
                surprises += 1
                print(outcome, flush=True)
    print(f"{surprises} of {len(names)} cases are not as on record")
    return bool(surprises)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
