"""Single ONNX nodes, batched into one model so that many cases cost one build."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import assert_close

import tensorsmith as ts


@dataclass
class Const:
    """An input that is an initializer."""

    value: object
    dtype: str | None = None


@dataclass
class Open:
    """An input whose sizes differ between runs. The model leaves open those that do."""

    arrays: list


class Case:
    """`inputs` are arrays, `Const`, `Open`, or None for an omitted one."""

    def __init__(self, op_type, *inputs, outputs=1, **attributes):
        self.op_type, self.inputs, self.outputs = op_type, inputs, outputs
        self.attributes = {name: value for name, value in attributes.items() if value is not None}

    def __repr__(self):
        shapes = [getattr(x, "shape", x if isinstance(x, Const) else None) for x in self.inputs]
        return f"{self.op_type} {str(shapes)[:200]} {self.attributes}"


def _assemble(cases, opset):
    """The model, the feeds of each run, and the names of each case's outputs."""
    nodes, inputs, constants, arrays = [], [], [], {}
    for n, case in enumerate(cases):
        names = ["" if x is None else f"x{n}_{at}" for at, x in enumerate(case.inputs)]
        for name, x in zip(names, case.inputs, strict=True):
            if isinstance(x, Const):
                constants.append(numpy_helper.from_array(np.asarray(x.value, x.dtype), name))
            elif x is not None:
                arrays[name] = x.arrays if isinstance(x, Open) else [np.asarray(x)]
                sizes = zip(*(array.shape for array in arrays[name]), strict=True)
                shape = [size[0] if len(set(size)) == 1 else None for size in sizes]
                element = helper.np_dtype_to_tensor_dtype(arrays[name][0].dtype)
                inputs.append(helper.make_tensor_value_info(name, element, shape))
        results = [f"y{n}_{at}" for at in range(case.outputs)]
        domain, _, op_type = case.op_type.rpartition(".")
        nodes.append(helper.make_node(op_type, names, results, domain=domain, **case.attributes))
    outputs = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output]
    graph = helper.make_graph(nodes, "cases", inputs, outputs, constants)
    versions = {node.domain: 1 for node in nodes} | {"": opset}
    imports = [helper.make_opsetid(*entry) for entry in versions.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    runs = range(max(map(len, arrays.values()), default=1))
    feeds = [{name: given[at % len(given)] for name, given in arrays.items()} for at in runs]
    return model, feeds, [node.output for node in nodes]


def run_cases(*cases, opset=22):
    """The outputs of all `cases` in one list, for each run."""
    model, feeds, _ = _assemble(cases, opset)
    module = ts.compile(model)
    return [list(module.run(feed).values()) for feed in feeds]


def onnx_runtime(model, feed):
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feed)


def onnx_reference(model, feed):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model).run(None, feed)


def compare_cases(cases, opset=22, tolerance=1e-5, peer=onnx_runtime):
    """Each of `cases` gives what `peer` does. All that do not are named."""
    model, feeds, names = _assemble(cases, opset)
    wanted = [peer(model, feed) for feed in feeds]
    module, failures = ts.compile(model), []
    for feed, arrays in zip(feeds, wanted, strict=True):
        actual = module.run(feed)
        expected = dict(zip(actual, arrays, strict=True))
        for case, outputs in zip(cases, names, strict=True):
            for name in outputs:
                try:
                    assert actual[name].dtype == expected[name].dtype
                    assert actual[name].shape == expected[name].shape
                    if expected[name].dtype.kind == "f":
                        assert_close(actual[name], expected[name], tolerance)
                    else:
                        np.testing.assert_array_equal(actual[name], expected[name])
                except AssertionError as error:
                    shapes = f"{actual[name].shape} against {expected[name].shape}"
                    failures.append(f"{case}: {name}, {shapes}: {str(error)[:300]}")
    assert not failures, "\n\n".join(failures)
