"""Random legal schedules of random expressions, against NumPy."""

import math
from contextlib import suppress
from functools import cache
from random import Random
from unittest import mock

import numpy as np
import pytest
from emulation.backends import EMULATED, HARDWARE, on
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from random_kernels import random_case

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.common.errors import ScheduleError
from tensorsmith.compiler.lang.interpret import interpret
from tensorsmith.compiler.lang.lowering import updates
from tensorsmith.compiler.lang.lowering.gpu.launches import split_launches
from tensorsmith.compiler.lang.lowering.lower import specialise

# The interpreter is slow, and a schedule may compute an element many times over.
LARGEST_INTERPRETED = 60
LARGEST_ON_GPU = 100


def lowered(case, name="main"):
    """None if the primitives, each legal alone, do not fit together."""
    try:
        return ts.lower(case.schedule, [case.input, case.output], name)
    except ScheduleError:
        return None


def check_interpreted(case, random):
    kernel = lowered(case)
    assume(kernel)
    vectors = specialise(kernel, vector_bytes=16)
    for data, sizes, expected in case.examples(random):
        if max(data.size, expected.size) <= LARGEST_INTERPRETED:
            result = np.full(expected.shape, -77, "int32")
            interpret(vectors.body, {case.input: data, case.output: result, **sizes})
            np.testing.assert_array_equal(result, expected, err_msg=str(case.schedule))


@settings(max_examples=60)
@given(seed=st.integers(0, 2**32))
def test_vector_code_in_the_interpreter(seed):
    random = Random(seed)
    check_interpreted(random_case(random), random)


@pytest.mark.slow
@settings(max_examples=300)
@given(seed=st.integers(2**32, 2**33))
def test_more_vector_code_in_the_interpreter(seed):
    random = Random(seed)
    check_interpreted(random_case(random), random)


@settings(max_examples=12)
@given(seed=st.integers(0, 2**32))
def test_gpu_schedules_in_the_interpreter(seed):
    random = Random(seed)
    check_interpreted(random_case(random, gpu=True), random)


@cache
def gpu_cases(seed, count):
    """Functions that any GPU can run, of which half have barriers, each with its examples."""
    random, found = Random(seed), {False: [], True: []}
    while any(len(cases) < count // 2 for cases in found.values()):
        case = random_case(random, gpu=True)
        function = lowered(case, f"case{sum(map(len, found.values()))}")
        examples = [e for e in case.examples(random) if max(e[0].size, e[2].size) <= LARGEST_ON_GPU]
        with suppress(ScheduleError):
            if function and examples:
                split_launches(function, ts.Target("metal").gpu)
                found["barrier" in str(function)].append((case, function, examples))
    return [case for cases in found.values() for case in cases[: count // 2]]


def check_on_gpu(backend, cases):
    module = ts.build([function for _, function, _ in cases], target=backend.target)
    for case, function, examples in cases:
        for data, _, expected in examples:
            result = np.full(expected.shape, -77, "int32")
            module[function.name](data, result)
            np.testing.assert_array_equal(result, expected, err_msg=str(case.schedule))


@on("oclgrind")
def test_on_a_gpu(gpu_backend):
    check_on_gpu(gpu_backend, gpu_cases(0, 10))


@pytest.mark.slow
@on("opencl", "oclgrind", *EMULATED, *HARDWARE)
def test_more_on_a_gpu(gpu_backend):
    check_on_gpu(gpu_backend, gpu_cases(1, 24))


@pytest.mark.parametrize(
    ("seed", "debug"),
    [(0, False), (1, True), *(pytest.param(n, False, marks=pytest.mark.slow) for n in range(2, 8))],
)
def test_compiled(seed, debug):
    random = Random(seed)
    cases = {f"case{number}": random_case(random) for number in range(16)}
    functions = [f for name, case in cases.items() if (f := lowered(case, name))]
    module = ts.build(functions, debug=debug)
    for function in functions:
        case = cases[function.name]
        for data, _, expected in case.examples(random, 6):
            result = np.full(expected.shape, -77, "int32")
            module[function.name](data, result)
            np.testing.assert_array_equal(result, expected, err_msg=str(case.schedule))


@pytest.mark.parametrize("gpu", [False, True])
@settings(max_examples=15)
@given(seed=st.integers(0, 2**32))
def test_sums_in_runs(gpu, seed):
    """Only long sums of floats are cut into runs, so here short ones of integers are."""

    def operation(reducer):
        return "+" if reducer.name == "sum" else None

    limits = {"RUN": 2, "RUN_OF_PRODUCTS": 2, "_FEW_RUNS": math.inf}
    with mock.patch.multiple(updates, float_operation=operation, **limits):
        random = Random(seed)
        check_interpreted(random_case(random, gpu=gpu), random)


@settings(max_examples=30)
@given(seed=st.integers(0, 2**32))
def test_a_schedule_prints_as_the_python_that_rebuilds_it(seed):
    case = random_case(Random(seed))
    kernel = lowered(case)
    assume(kernel)
    scope = {"te": te}
    exec(str(case.schedule), scope)
    rebuilt = scope["schedule"](case.output)
    assert str(rebuilt) == str(case.schedule)
    assert str(ts.lower(rebuilt, [case.input, case.output])) == str(kernel)
