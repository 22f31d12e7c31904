"""A library with open batch and length, against one compiled for the very sizes it is given."""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial

from models import MODELS
from timing import in_turns, print_table, speed_up

import tensorsmith as ts

# The axes that stay open in each input, where None is as the file has them, and the sizes to time.
CASES = {
    "minilm": (None, [{"length": 128}, {"length": 23}, {"length": 5}, {"batch": 4, "length": 301}]),
    "distilgpt2": (None, [{"length": 1, "past": 128}, {"length": 100, "past": 1}]),
    "text_reader": (None, [{"length": 320}]),
    "vocoder": (None, [{"length": 100}]),
    "resnet18": ({"data": ("batch", 3, 224, 224)}, [{"batch": 1}, {"batch": 8}]),
    "mobilenet_v2": ({"data": ("batch", 3, 224, 224)}, [{"batch": 1}]),
}


def measure(name: str, rounds: int) -> Iterator[list[object]]:
    model, (shapes, settings) = MODELS[name], CASES[name]
    general = ts.compile(model.path(), shapes=shapes)
    for sizes in settings:
        feed = model.inputs(**sizes)
        exact = ts.compile(model.path(), shapes={key: x.shape for key, x in feed.items()})
        times = in_turns([partial(module.run, feed) for module in (general, exact)], rounds)
        cells = (f"{statistics.median(seconds) * 1e3:.3g}" for seconds in times)
        setting = ", ".join(f"{key} {size}" for key, size in sizes.items())
        yield [name, setting, *cells, f"{speed_up(*times):.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    rows = (row for name in options.cases for row in measure(name, options.rounds))
    print_table(["Model", "Sizes", "Open, ms", "Fixed, ms", "Open over fixed"], rows)


if __name__ == "__main__":
    main()
