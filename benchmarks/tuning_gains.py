"""What tuning gains on each model, timed afresh against the untuned library."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

from compare import CASES
from models import MODELS
from timing import in_turns, print_table, speed_up

import tensorsmith as ts
from tensorsmith.tuning import tune


def measure(name: str, budget: str, log: Path) -> list[object]:
    model = MODELS[CASES[name].model]
    feed = model.inputs(**CASES[name].sizes)
    shapes = {key: x.shape for key, x in feed.items()}
    outcome = tune(model.path(), log, budget=budget, shapes=shapes, inputs=feed)
    modules = [ts.compile(model.path(), shapes=shapes, tuning=given) for given in (None, log)]
    before, after = in_turns([partial(module.run, feed) for module in modules], 7)
    cells = (f"{statistics.median(seconds) * 1e3:.3g}" for seconds in (before, after))
    gains = (outcome.before / outcome.after, speed_up(after, before))
    return [name, outcome.trials, *cells, *(f"{gain:.2f}x" for gain in gains)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--budget", default="5m")
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.logs or Path(scratch)
        rows = (measure(name, options.budget, folder / f"{name}.jsonl") for name in options.cases)
        print_table(["Model", "Candidates", "Untuned, ms", "Tuned, ms", "Claimed", "Timed"], rows)


if __name__ == "__main__":
    main()
