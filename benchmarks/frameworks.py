"""What running inside TensorFlow or PyTorch costs, beyond the library itself.

python benchmarks/frameworks.py [tensorflow] [torch] [resnet18] [--threads N] [--rounds N]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

from call_overhead import best, vector_add
from timing import median_seconds, print_table, speed_up

import tensorsmith as ts

_SETTLING_SECONDS = 0.1


def print_calls(pairs: dict[str, tuple[Callable, Callable]], x: object) -> None:
    """Each pair is our add and the framework's, which both take `x` twice."""

    def row(name: str, ours: Callable, theirs: Callable) -> list[str]:
        first, second = (1e6 * best("add(x, x)", 30, add=add, x=x) for add in (ours, theirs))
        return [name, f"{first:.1f}", f"{second:.1f}", f"{first - second:+.1f}"]

    header = ["Adding 8 floats", "tensorsmith, µs", "Its own add, µs", "Difference"]
    print_table(header, (row(name, *pair) for name, pair in pairs.items()))


def tensorflow_calls(_: argparse.Namespace) -> None:
    import tensorflow as tf

    from tensorsmith.integrations.tensorflow import Module

    module = Module(vector_add())
    pairs = {
        "TensorFlow, eager": (module["add"], tf.add),
        "TensorFlow, eager, with output_shape": (module.func("add", output_shape=[8]), tf.add),
        "TensorFlow, tf.function": (tf.function(module["add"]), tf.function(tf.add)),
    }
    print_calls(pairs, tf.ones(8))


def torch_calls(_: argparse.Namespace) -> None:
    import torch

    from tensorsmith.integrations.torch import Module, operator

    add = vector_add()["add"]
    pairs = {
        "PyTorch, operator": (operator(add), torch.add),
        "PyTorch, module": (Module(add), torch.add),
    }
    print_calls(pairs, torch.ones(8))


def resnet18(options: argparse.Namespace) -> None:
    import torch
    from torch_resnet import published_resnet18

    from tensorsmith.integrations.libraries import with_threads

    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    model, x = published_resnet18(), torch.randn(1, 3, 224, 224)
    library = with_threads(ts.compile(model, example_inputs=(x,)), options.threads)
    engines = {
        "torch.compile, tensorsmith": partial(torch.compile(model, backend="tensorsmith"), x),
        "The plain library": partial(library, x.numpy()),
        "torch.compile, Inductor": partial(torch.compile(model), x),
        "Inductor with freezing": partial(torch.compile(model, options={"freezing": True}), x),
        "Eager": partial(model, x),
    }
    expected, times = model(x), {name: [] for name in engines}
    for call in engines.values():
        torch.testing.assert_close(torch.as_tensor(call()), expected, rtol=0, atol=1e-3)
    for _ in range(options.rounds):
        for name, call in engines.items():
            time.sleep(_SETTLING_SECONDS)
            times[name].append(median_seconds(call, 0.2))
    ours = times["torch.compile, tensorsmith"]
    print_table(
        [f"ResNet-18, {options.threads} threads", "ms", "Time over that of the back end"],
        (
            [name, f"{1e3 * statistics.median(theirs):.1f}", f"{speed_up(ours, theirs):.2f}"]
            for name, theirs in times.items()
        ),
    )


def main() -> None:
    parts = {"tensorflow": tensorflow_calls, "torch": torch_calls, "resnet18": resnet18}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
