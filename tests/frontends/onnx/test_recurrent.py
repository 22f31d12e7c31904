import random

import numpy as np
import pytest
from onnx_cases import Case, Const, Open, compare_cases, onnx_reference, run_cases
from support import normal

import tensorsmith as ts

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FEATURES = 5
# The steps and the batch of two runs.
RUNS = [(4, 3), (1, 2)]


def layer(op, units, *, direction="forward", lengths=None, extras=True, runs=RUNS, **attributes):
    count, rows = 2 if direction == "bidirectional" else 1, GATES[op] * units
    order = (1, 0, 2) if attributes.get("layout") else (0, 1, 2)

    def arrays(shapes, seed):
        return Open([normal(*shape, seed=seed).transpose(order).copy() for shape in shapes])

    inputs = [
        arrays([(*run, FEATURES) for run in runs], 0),
        Const(normal(count, rows, FEATURES) / 2),
        Const(normal(count, rows, units) / np.float32(units**0.5)),
    ]
    if extras:
        states = [(count, batch, units) for _, batch in runs]
        inputs += [Const(normal(count, 2 * rows)), lengths, arrays(states, 1)]
        inputs += [arrays(states, 2), Const(normal(count, 3 * units))] if op == "LSTM" else []
    outputs = 3 if op == "LSTM" else 2
    return Case(op, *inputs, outputs=outputs, direction=direction, hidden_size=units, **attributes)


def _random_layer(rng, op):
    direction = rng.choice(["forward", "reverse", "bidirectional"])
    lengths = Open([np.array([4, 1, 3], "int32"), np.array([0, 1], "int32")])
    attributes = {
        "RNN": {},
        "GRU": {"linear_before_reset": rng.randrange(2)},
        "LSTM": {"input_forget": rng.randrange(2)},
    }[op]
    return layer(
        op,
        rng.choice([3, 16, 70]),
        direction=direction,
        lengths=rng.choice([None, lengths]),
        extras=rng.random() < 0.8,
        clip=rng.choice([None, 0.7]),
        **attributes,
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_random_attributes(seed):
    rng = random.Random(seed)
    compare_cases([_random_layer(rng, op) for op in ("RNN", "GRU", "GRU", "LSTM", "LSTM")])


def test_activations_take_their_parameters_in_turn():
    names = ["HardSigmoid", "Elu", "Softsign", "Sigmoid", "ScaledTanh", "LeakyRelu"]
    parameters = {"activation_alpha": [0.3, 0.9, 1.2, 0.1], "activation_beta": [0.4, 0.6]}
    both = {"direction": "bidirectional"}
    compare_cases(
        [
            layer("LSTM", 4, activations=names, **both, **parameters),
            layer("RNN", 4, activations=["Relu", "Softplus"], **both),
        ]
    )


def test_batch_first():
    compare_cases([layer("LSTM", 4, direction="bidirectional", layout=1)], peer=onnx_reference)


def test_a_wide_layer_shares_each_step_among_threads():
    compare_cases([layer("LSTM", 200, runs=[(3, 1), (5, 1)])])


def test_a_length_beyond_the_steps_is_refused():
    with pytest.raises(ts.Error, match="4 steps cannot have the length 5"):
        run_cases(layer("RNN", 2, lengths=np.array([1, 5, 2], "int32"), runs=RUNS[:1]))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"activations": ["Sigmoid", "Cosine"]}, "no activation 'cosine'"),
        ({"activations": ["Sigmoid"]}, "expected 2 activations"),
        ({"direction": "bidirectional"}, "directions of the recurrence: got 1, expected 2"),
        ({"hidden_size": 3}, "hidden_size is 3"),
    ],
)
def test_bad_attributes(attributes, message):
    case = layer("GRU", 2)
    case.attributes |= attributes
    with pytest.raises(ts.Error, match=message):
        run_cases(case)
