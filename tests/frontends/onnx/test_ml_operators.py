"""What `ai.onnx.ml` defines beyond the files of the usual converters, and damaged nodes."""

import itertools
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_cases import onnx_runtime
from onnx_text import assert_same, ints
from support import normal

import tensorsmith as ts
from tensorsmith.common.errors import InternalError
from tensorsmith.frontends import import_model

EDGES = np.array([-np.inf, -1, -0.0, 0, 1e-45, 1, 2, 3, np.inf, np.nan], np.float32)
TESTS = [f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
FEED = {"x": normal(9, 2), "n": ints([[0, 7], [3, 1]]), "edges": EDGES[:, None]}
FEED["wide"] = FEED["edges"].astype("float64")


def node(op_type, *inputs, outputs=1, **attributes):
    return helper.make_node(op_type, inputs, [""] * outputs, domain="ai.onnx.ml", **attributes)


def model_of(nodes, version):
    for at, one in enumerate(nodes):
        one.output[:] = [f"y{at}_{place}" for place in range(len(one.output))]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in FEED.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for one in nodes for name in one.output]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", version)]
    graph = helper.make_graph(nodes, "cases", inputs, outputs)
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def tensor(values, dtype="float32"):
    return numpy_helper.from_array(np.array(values, dtype))


def stumps(source, tests, width, **attributes):
    """A tree for each mode, threshold and way of NaN."""
    trees = np.arange(len(tests))
    modes, thresholds, takes_nan = zip(*tests, strict=True)
    return node(
        "TreeEnsembleRegressor",
        source,
        n_targets=width,
        nodes_treeids=trees.repeat(3),
        nodes_nodeids=[1, 0, 2] * len(tests),
        nodes_featureids=[0] * 3 * len(tests),
        nodes_modes=[x for mode in modes for x in (mode, "LEAF", "LEAF")],
        nodes_values=np.repeat(thresholds, 3).tolist(),
        nodes_missing_value_tracks_true=np.repeat(takes_nan, 3),
        nodes_truenodeids=[0, 0, 0] * len(tests),
        nodes_falsenodeids=[2, 0, 0] * len(tests),
        target_treeids=trees.repeat(2),
        target_nodeids=[0, 2] * len(tests),
        target_ids=trees.repeat(2) % width,
        target_weights=[x for at in trees for x in (0.25 + at % 3, -0.5)],
        **attributes,
    )


def sets(source="edges", dtype="float32", **attributes):
    """Two trees of version 5 that share a node."""
    return node(
        "TreeEnsemble",
        source,
        n_targets=2,
        tree_roots=[0, 2],
        nodes_modes=tensor([6, 6, 1], "uint8"),
        nodes_featureids=[0, 0, 0],
        nodes_splits=tensor([0, 0, 2], dtype),
        nodes_missing_value_tracks_true=[1, 0, 0],
        membership_values=tensor([3, -1, 0, np.inf, 7, np.nan, 1, np.nan], dtype),
        nodes_truenodeids=[0, 1, 1],
        nodes_trueleafs=[1, 1, 0],
        nodes_falsenodeids=[1, 2, 3],
        nodes_falseleafs=[0, 1, 1],
        leaf_targetids=[0, 1, 0, 1],
        leaf_weights=tensor([1, 2, 4, 8], dtype),
        **attributes,
    )


def others():
    few = [(mode, 1.0, 0) for mode in TESTS[:4]]
    line = {"coefficients": [1.0, -2.0, 0.0, 0.0, 0.5, 3.0], "intercepts": [0.1, 0.0, -0.2]}
    labels = {"classlabels_ints": [5, 7]}
    return [
        stumps("edges", few, 5, aggregate_function="MIN"),
        stumps("wide", few, 2, aggregate_function="MAX", base_values=[1.0, 2.0]),
        stumps("x", few[:1], 1, aggregate_function="AVERAGE", base_values=[0.5]),
        node("LinearRegressor", "x", targets=3, post_transform="SOFTMAX_ZERO", **line),
        node(
            "LinearRegressor",
            "x",
            coefficients=[0.1, 0.1],
            intercepts=[0.5],
            post_transform="PROBIT",
        ),
        node(
            "LinearClassifier", "x", outputs=2, coefficients=[1.0, 2.0], intercepts=[0.1], **labels
        ),
        node("SVMRegressor", "x", coefficients=[1.0, 2.0], rho=[0.5], kernel_params=[0.0] * 3),
        node("Scaler", "n", offset=[1.0], scale=[0.5]),
        *(node("Normalizer", "x", norm=norm) for norm in ("MAX", "L2")),
        node("Binarizer", "x", threshold=0.2),
        node("Imputer", "n", replaced_value_int64=7, imputed_value_int64s=[4, 5]),
        node("FeatureVectorizer", "x", "x", inputdimensions=[1, 3]),
        node("OneHotEncoder", "n", cats_int64s=[7, 0, 1, 3], zeros=0),
        node("LabelEncoder", "edges", keys_floats=[2.0, np.nan, 0.0], values_int64s=[1, 2, 3]),
        node("LabelEncoder", "n", keys_int64s=[7, 1], values_floats=[0.5, 2.0], default_float=9.0),
    ]


@pytest.mark.parametrize("source", ["edges", "wide"])
def test_every_comparison_is_exact_at_the_edges(source):
    tests = list(itertools.product(TESTS, EDGES.tolist(), (0, 1)))
    model = model_of([stumps(source, tests, len(tests))], 3)
    assert_same(list(ts.compile(model).run(FEED).values()), onnx_runtime(model, FEED), 0)


def test_sets_and_shared_nodes():
    model = model_of([sets(), sets("wide", "float64", aggregate_function=0)], 5)
    sums = np.array([[8, 5, 5, 5, 8, 0, 4, 1, 1, 1], [0, 0, 0, 0, 0, 4, 8, 8, 8, 8]]).T
    assert_same(list(ts.compile(model).run(FEED).values()), [sums.astype("float32"), sums / 2])


@pytest.mark.slow
def test_the_other_operators():
    model = model_of(others(), 4)
    module = ts.compile(model)
    assert_same(list(module.run(FEED).values()), onnx_runtime(model, FEED))
    with pytest.raises(ts.Error, match="known categories"):
        module.run(FEED | {"n": FEED["n"] + 1})


def test_strings_inside_a_model_are_numbered():
    nodes = [
        node("CategoryMapper", "n", cats_strings=["a", "b"], cats_int64s=[7, 3]),
        node("LabelEncoder", "y0_0", classes_strings=["b", "c", "a"]),
    ]
    module = ts.compile(model := model_of(nodes, 1))
    (strings, numbers), (places, found) = onnx_runtime(model, FEED), module.run(FEED).values()
    assert np.array(module["main"].outputs[0].labels)[places].tolist() == strings.tolist()
    assert found.tolist() == numbers.tolist()


def changed(one, **attributes):
    for old in one.attribute:
        if old.name in attributes:
            old.CopyFrom(helper.make_attribute(old.name, attributes[old.name]))
    return one


STUMP = [(TESTS[0], 0.0, 0)]


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        (changed(sets(), nodes_falsenodeids=[0, 2, 3]), "a tree has a cycle"),
        (changed(sets(), tree_roots=[3]), "tree_roots names a node that does not exist"),
        (changed(sets(), nodes_featureids=[0, 1, 0]), "test feature 1, and the input has 1"),
        (changed(sets(), leaf_targetids=[0, 1, 2, 0]), "none of the 2 targets"),
        (changed(stumps("x", STUMP, 1), nodes_truenodeids=[5, 0, 0]), "tree 0 has no node 5"),
        (changed(stumps("x", STUMP, 1), nodes_values=[1.0]), "has 1 elements, expected 3"),
        (node("Scaler", "x", offset=[1.0], scale=[1.0], shift=1), "the attribute 'shift'"),
        (node("LabelEncoder", "n", keys_strings=["a"], values_int64s=[1]), "must both be text"),
    ],
)
def test_damaged_nodes_are_refused(damaged, message):
    with pytest.raises(ts.Error, match=message):
        import_model(model_of([damaged], 5))


def test_no_damage_crashes_the_import():
    rng, crashes = random.Random(0), []
    machine = node(
        "SVMClassifier", "x", outputs=2, classlabels_strings=["a", "b"], coefficients=[1.0, -1.0],
        support_vectors=[1.0] * 4, vectors_per_class=[1, 1], rho=[0.0], prob_a=[1.0], prob_b=[0.0],
    )  # fmt: skip
    for original in [sets(), machine, *others()] * 8:
        one = onnx.NodeProto.FromString(original.SerializeToString())
        victim = rng.choice(one.attribute)
        values, number = (
            victim.ints or victim.floats or victim.strings,
            rng.choice([-1, 0, 5, 2**40]),
        )
        match rng.randrange(4):
            case 0:
                one.attribute.remove(victim)
            case 1:
                del values[rng.choice([0, -1]) :]
            case 2:
                victim.type = rng.choice([victim.INT, victim.STRINGS, victim.TENSOR])
            case _:
                victim.i = number
                victim.ints[:1] = [number] * len(victim.ints[:1])
        try:
            import_model(model_of([one], 5))
        except ts.Error as error:
            crashes += [f"{victim.name}: {error}"] * isinstance(error, InternalError)
    assert not crashes
