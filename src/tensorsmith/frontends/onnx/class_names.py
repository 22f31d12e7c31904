"""Rewrites a classical model so that it gives only tensors of numbers.

A string becomes its place in one list of all the model's strings, which begins with the classes.
A ZipMap passes its probabilities on.
"""

from __future__ import annotations

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper

from tensorsmith.common.errors import ModelError, UnsupportedError, originating_in
from tensorsmith.frontends.onnx.function_bodies import full_name, opset_versions
from tensorsmith.frontends.onnx.ml_nodes import DOMAIN
from tensorsmith.frontends.onnx.scopes import Scope, origin

Labels: TypeAlias = dict[str, list[str] | list[int]]

_MOVES = "Identity Reshape Flatten Squeeze Unsqueeze Transpose Concat Split Slice Gather Expand "
_MOVES += "GatherElements GatherND Tile Where ArrayFeatureExtractor"
_NUMBERS_FOR = {
    "Constant": {"value_strings": "value_ints", "value_string": "value_int"},
    "TreeEnsembleClassifier": {"classlabels_strings": "classlabels_int64s"},
    "LinearClassifier": {"classlabels_strings": "classlabels_ints"},
    "SVMClassifier": {"classlabels_strings": "classlabels_ints"},
    "OneHotEncoder": {"cats_strings": "cats_int64s"},
    "LabelEncoder": {
        "keys_strings": "keys_int64s",
        "values_strings": "values_int64s",
        "default_string": "default_int64",
    },
}


def only_numbers(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Labels]:
    """The model, or a rewritten copy. And for some outputs, what their values or columns name."""
    for info in model.graph.input:
        if info.type.tensor_type.elem_type == TensorProto.STRING:
            raise UnsupportedError(
                f"the input {info.name!r} is text, and a library takes only numbers",
                hint="encode it first, and export the steps that follow the encoder",
            )
    opsets = opset_versions(model.opset_import)
    if DOMAIN not in opsets or not any(map(_has_labels, model.graph.node)):
        return model, {}
    model = deepcopy(model)
    _split_sequences(model.graph)
    strings, columns = _Strings(model.graph), Labels()
    for node in Scope(model.graph, opsets).nodes:
        with originating_in(origin(node)):
            if full_name(node) == f"{DOMAIN}.ZipMap":
                kinds = [helper.get_attribute_value(one) for one in node.attribute]
                labels = [_text(x) if isinstance(x, bytes) else x for one in kinds for x in one]
                columns |= dict.fromkeys(node.output, labels)
                _become(node, "Identity")
            elif node.op_type == "Identity" and node.input and node.input[0] in columns:
                columns |= dict.fromkeys(node.output, columns[node.input[0]])
            strings.rewrite(node)
    for entry in model.opset_import:
        entry.version = max(entry.version, 2 if entry.domain == DOMAIN else 0)
    if "" not in opsets:
        model.opset_import.append(helper.make_opsetid("", 13))
    for info in (*model.graph.output, *model.graph.value_info):
        if info.name in columns:
            info.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
        elif info.name in strings.tensors:
            info.type.tensor_type.elem_type = TensorProto.INT64
    found = columns | {name: list(map(_text, strings.places)) for name in strings.tensors}
    return model, {x.name: found[x.name] for x in model.graph.output if x.name in found}


def _has_labels(node: onnx.NodeProto) -> bool:
    """Whether it may. The trees of a regressor, which can be many, are then not copied."""
    return node.domain == DOMAIN and not node.op_type.endswith(("Regressor", "Ensemble"))


def _split_sequences(graph: onnx.GraphProto) -> None:
    """A classifier of several targets gives a list, whose items become outputs with numbers."""
    lists = {x.output[0]: x for x in graph.node if x.op_type == "SequenceConstruct" and x.output}
    for info in [info for info in graph.output if info.name in lists]:
        graph.output.remove(info)
        for at, item in enumerate(lists[info.name].input):
            graph.node.append(helper.make_node("Identity", [item], [f"{info.name}_{at}"]))
            graph.output.add(name=f"{info.name}_{at}")


def _text(string: bytes) -> str:
    return string.decode(errors="replace")


def _become(node: onnx.NodeProto, op_type: str, domain: str = "", **attributes: Any) -> None:
    made = helper.make_node(op_type, node.input, node.output, node.name, None, domain, **attributes)
    node.CopyFrom(made)


class _Strings:
    """Numbers the strings of a graph. `tensors` are those that held any."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.places: dict[bytes, int] = {}
        for node in reversed(graph.node):
            for one in node.attribute:
                self._numbers(one.strings if one.name == "classlabels_strings" else ())
        self.tensors = {x.name for x in graph.initializer if self._renumber(x)}

    def _numbers(self, strings: Iterable[bytes]) -> list[int]:
        return [self.places.setdefault(string, len(self.places)) for string in strings]

    def _renumber(self, tensor: TensorProto) -> bool:
        if is_text := tensor.data_type == TensorProto.STRING:
            tensor.int64_data[:] = self._numbers(tensor.string_data)
            tensor.data_type = TensorProto.INT64
            del tensor.string_data[:]
        return bool(is_text)

    def rewrite(self, node: onnx.NodeProto) -> None:
        reads = not self.tensors.isdisjoint(node.input)
        given = {one.name: one for one in node.attribute}
        if node.op_type == "Cast" and "to" in given and given["to"].i == TensorProto.STRING:
            if not reads:
                raise UnsupportedError("it turns numbers into text")
            _become(node, "Identity")
        if node.op_type in ("LabelEncoder", "CategoryMapper"):
            _spell_out(node, reads)
        if node.op_type in _NUMBERS_FOR:
            changed = self._renumber_attributes(node)
            if reads != any(name.startswith(("keys", "cats")) for name in changed):
                raise ModelError("its input and its attributes must both be text, or neither")
            gives = any(name.startswith(("value", "class")) for name in changed)
        else:
            gives = reads and node.op_type in _MOVES.split()
            if reads and not gives and node.op_type not in ("Equal", "Shape", "Size"):
                raise UnsupportedError("it computes with text")
        self.tensors.update(node.output[: 1 if "Classifier" in node.op_type else None] * gives)

    def _renumber_attributes(self, node: onnx.NodeProto) -> list[str]:
        """Gives the names of those that held strings."""
        names, changed = _NUMBERS_FOR[node.op_type], []
        for one in node.attribute:
            if self._renumber(one.t):
                changed.append(one.name)
            elif one.name in names and (one.strings or one.type == one.STRING):
                changed.append(one.name)
                numbers = self._numbers(one.strings or [one.s])
                one.CopyFrom(
                    helper.make_attribute(names[one.name], numbers if one.strings else numbers[0])
                )
        return changed


def _spell_out(node: onnx.NodeProto, reads_text: bool) -> None:
    """Make a mapping a LabelEncoder with keys, values and only the default that applies."""
    given = {one.name: helper.get_attribute_value(one) for one in node.attribute}
    if strings := given.pop("classes_strings", None) or given.pop("cats_strings", None):
        numbers = given.pop("cats_int64s", np.arange(len(strings)).tolist())
        text, other = ("keys", "values") if reads_text else ("values", "keys")
        given |= {f"{text}_strings": strings, f"{other}_int64s": numbers}
    values = given.get("values_tensor", TensorProto())
    if "values_strings" in given or values.data_type == TensorProto.STRING:
        given.pop("default_int64", None)
        given = given if "default_tensor" in given else {"default_string": b"_Unused"} | given
    else:
        given.pop("default_string", None)
    _become(node, "LabelEncoder", DOMAIN, **{k: v for k, v in given.items() if v != []})
