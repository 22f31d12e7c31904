"""What a model's opset does not have is refused, and a placeholder names no size."""

import numpy as np
import pytest
from onnx import helper
from onnx_text import floats, parse

import tensorsmith as ts
from tensorsmith.common import errors
from tensorsmith.frontends import import_model

PLACES = {
    "graph": "{{ {node} }}",
    "branch": """{{ z = If (c) <then_branch = a () => (y) {{ {node} }},
                                else_branch = b () => (x) {{}}>  y = Neg (z) }}""",
    "loop": """{{ y = Loop ("", c, x) <body = b (i, go, v) => (stop, y) {{
                      stop = Not (go)  {node} }}> }}""",
    "function": """{{ y = local.f (x) }}
        <domain: "local", opset_import: ["": {opset}]> f (x) => (y) {{ {node} }}""",
}


def model_of(body, opset=19):
    return parse(f"g (float[2, 3] x, bool c) => (y) {body}", opset)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("opset", "node", "message"),
    [
        (18, "y = ReduceMean <axes = [1]> (x)", "ReduceMean .*attribute 'axes', which opset 18"),
        (13, "y = Clip <max = 2.0> (x)", "attribute 'max', which opset 13 .*it takes none"),
        (13, "y = Squeeze <axes = [1]> (x)", "attribute 'axes'"),
        (13, "y = Shape <start = 1> (x)", "attribute 'start'"),
        (13, "y = Add <broadcast = 1, axis = 0> (x, x)", "attribute 'broadcast'"),
        (19, "y = Softmax <axes = 0> (x)", "attribute 'axes'.*it takes axis"),
        (28, "y = SwiGLU <bogus = 1> (x, x)", "attribute 'bogus'"),
        (19, "y = Softmax <axis = 0, axis = 1> (x)", "attribute 'axis' twice"),
        (13, "y = ReduceMean (x, x)", "2 input.*at most 1 in opset 13"),
        (7, "y, at = MaxPool <kernel_shape = [1]> (x)", "2 outputs.*at most 1 in opset 7"),
        (17, "y = Gelu (x)", "opset 17 has no such operator; it came with opset 20"),
    ],
)
def test_what_the_opset_lacks_is_refused(place, opset, node, message):
    with pytest.raises(errors.ModelError, match=message):
        import_model(model_of(PLACES[place].format(node=node, opset=opset), opset))


@pytest.mark.parametrize(
    ("node", "message"),
    [("Not (i)", "input 0 is int32"), ("Clip (x, i)", "it mixes float32 and int32")],
)
def test_types_that_no_opset_has_are_refused(node, message):
    with pytest.raises(errors.ArgumentTypeError, match=message):
        import_model(parse(f"g (float[2] x) => (y) <int32 i = {{1}}> {{ y = {node} }}"))


def test_a_function_is_held_to_its_own_opset_and_attributes():
    text = """{ y = local.f <%s = [1]> (x) }
        <domain: "local", opset_import: ["": %d]>
        f <axes> (x) => (y) { y = ReduceSum <axes: ints = @axes, keepdims = 0> (x) }"""
    assert ts.compile(model_of(text % ("axes", 11)))(floats(2, 3), np.array(True)).tolist() == [
        3,
        12,
    ]
    for name, opset, message in [
        ("axes", 13, "attribute 'axes', which opset 13"),
        ("axis", 11, "attribute 'axis', which the model's function .*it takes axes"),
        ("axes", 99, "the function local.f: .*opset 99"),
        ("axes", 0, "the function local.f: .*opset 0"),
    ]:
        with pytest.raises(ts.Error, match=message):
            import_model(model_of(text % (name, opset)))
    with pytest.raises(errors.ModelError, match="a reference, outside a function"):
        import_model(model_of("{ y = Softmax <axis: int = @axis> (x) }"))


def test_unknown_versions_are_refused():
    with pytest.raises(errors.UnsupportedError, match="opset 99, and the newest"):
        import_model(model_of("{ y = Neg (x) }", 99))
    with pytest.raises(errors.UnsupportedError, match="IR version 99"):
        import_model(parse("g (float x) => (y) { y = Neg (x) }", ir_version=99))


@pytest.mark.parametrize(
    ("attribute", "version", "message"),
    [("beta", 1, "attribute 'beta', which ONNX Runtime"), ("alpha", 2, "no version 2")],
)
def test_so_it_is_for_onnx_runtimes_operators(attribute, version, message):
    model = parse(f"""g (uint8[2] x, float s, uint8 z) => (y) {{
        y = com.microsoft.QLinearLeakyRelu <{attribute} = 0.5> (x, s, z, s, z) }}""")
    model.opset_import.append(helper.make_opsetid("com.microsoft", version))
    with pytest.raises(ts.Error, match=message):
        import_model(model)


def test_what_has_only_one_meaning_is_still_read():
    model = parse(
        """g (int8[2] i, float[2] x) => (j, y) { j = Add (i, i)  y = LayerNormalization (x, x) }""",
        opset=13,
    )
    model.graph.node[0].attribute.append(helper.make_attribute("__note", "of a tool"))
    j, y = ts.compile(model)(np.int8([1, 2]), np.float32([2, 4]))
    assert j.tolist() == [2, 4]
    np.testing.assert_allclose(y, [-2, 4], rtol=1e-4)


def with_sizes(name):
    model = parse("g (float[n, n] a, float[n] b) => (y, z) { y = Neg (a)  z = Neg (b) }")
    for info in model.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            dim.dim_param = name
    return model


def count_sizes(graph):
    return len({id(size) for value in graph.inputs for size in value.shape})


@pytest.mark.parametrize(
    "name", ["None", "?", "*", "-1", "", " ", "_", "??", "none", "NULL", "<unknown>", "dynamic"]
)
def test_placeholders_are_not_tied(name):
    assert count_sizes(import_model(with_sizes(name))) == 3
    assert count_sizes(import_model(with_sizes("n"), {"a": (name, name), "b": (name,)})) == 3


@pytest.mark.parametrize("name", ["n", "unk__12", "batch size", "past + 1", "批"])
def test_names_are(name):
    assert count_sizes(import_model(with_sizes(name))) == 1


def test_a_library_takes_other_sizes_for_each_placeholder():
    y, z = ts.compile(with_sizes("None"))(floats(2, 3), floats(4))
    assert (y.shape, z.shape) == ((2, 3), (4,))
