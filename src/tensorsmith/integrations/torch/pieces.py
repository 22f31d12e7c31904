"""A part of a PyTorch graph that runs as one library."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tensorsmith.driver.compile import compile as compile_model
from tensorsmith.driver.tuning_log import read_tuning
from tensorsmith.files import StrPath
from tensorsmith.integrations import libraries
from tensorsmith.integrations.torch.calls import Caller
from tensorsmith.integrations.torch.fallback import reason, report
from tensorsmith.integrations.torch.translation import Translation, example, inverse, storage_order
from tensorsmith.integrations.torch.weights import Snapshot, joint_stamp
from tensorsmith.runtime.loader import require_threads
from tensorsmith.target import Target

_log = logging.getLogger("tensorsmith")
# A weight that changes this often is being trained, or is state. It then becomes an input.
_MOST_CHANGES = 2
_MOST_VARIANTS = 64


@dataclass(frozen=True)
class Options:
    """What `torch.compile` takes as `options`."""

    threads: int | None = None
    winograd: bool = True
    tuning: StrPath | None = None
    freeze: bool = True

    def __post_init__(self) -> None:
        """Later, a faulty option would look like a part that cannot be compiled."""
        require_threads(self.threads)
        read_tuning(self.tuning, Target())


@dataclass(eq=False)
class _Variant:
    """The piece, compiled for the weights that some of its arguments held."""

    snapshots: dict[int, Snapshot]
    run: Callable[..., Sequence[torch.Tensor]]
    last_seen: Any = None

    def differences(self, arguments: Sequence[Any]) -> list[int]:
        return [at for at, old in self.snapshots.items() if not old.matches(arguments[at])]


class Piece:
    """Runs `module` through a library, with the arguments at the positions `weights` compiled in.

    PyTorch uses one graph for all modules of a class, so each set of weights gets a library.
    """

    def __init__(
        self, module: torch.fx.GraphModule, weights: Collection[int], options: Options
    ) -> None:
        self._module = module
        self._frozen = set(weights if options.freeze else ())
        self._options = options
        self._variants: list[_Variant] = []
        self._changes: Counter[int] = Counter()
        self._choosing = threading.Lock()

    def run(self, *arguments: Any) -> Sequence[torch.Tensor]:
        with self._choosing:
            variant = self._find(arguments) or self._add(arguments)
        return variant.run(*arguments)

    def _find(self, arguments: Sequence[Any]) -> _Variant | None:
        current = joint_stamp([arguments[at] for at in self._frozen])
        for variant in self._variants:
            if variant.last_seen == current:
                return variant
        for variant in self._variants:
            if all(old.matches(arguments[at]) for at, old in variant.snapshots.items()):
                variant.last_seen = current
                return variant
        return None

    def _add(self, arguments: Sequence[Any]) -> _Variant:
        for variant in list(self._variants):
            changed = variant.differences(arguments)
            if all(variant.snapshots[at].is_replaced_by(arguments[at]) for at in changed):
                self._variants.remove(variant)
                self._changes.update(changed)
            elif len(self._variants) >= _MOST_VARIANTS:
                self._changes.update(changed)
        if restless := {at for at in self._frozen if self._changes[at] >= _MOST_CHANGES}:
            _log.info("%d weights keep changing, and are inputs from now on", len(restless))
            self._frozen -= restless
            self._variants = [v for v in self._variants if self._frozen >= v.snapshots.keys()]
        snapshots = {at: Snapshot(arguments[at]) for at in self._frozen}
        try:
            variant = _Variant(snapshots, self._compile(snapshots))
        except Exception as error:
            report(f"a part that failed to compile: {reason(error)}")
            variant = _Variant({}, self._module)
        self._variants.append(variant)
        return variant

    def _compile(self, snapshots: dict[int, Snapshot]) -> Callable[..., Sequence[torch.Tensor]]:
        graph, options = self._module.graph, self._options
        placeholders, results = (
            graph.find_nodes(op="placeholder"),
            graph.output_node().all_input_nodes,
        )
        calls = [node for node in graph.nodes if node.op == "call_function"]
        _log.info("compiling %d operators with %d weights", len(calls), len(snapshots))
        translation = Translation(self._module)
        for at, snapshot in snapshots.items():
            translation.freeze(placeholders[at], snapshot.contents)
        for node in calls:
            if not isinstance(example(node), torch.SymInt):
                translation.add(node)
        for node in results:
            translation.output(node)
        compiled = compile_model(
            translation.graph, winograd=options.winograd, tuning=options.tuning
        )
        threads = options.threads or torch.get_num_threads()
        caller = Caller(libraries.with_threads(compiled, threads)["main"])
        inputs = [
            (placeholders.index(node), _passing(example(node))) for node in translation.inputs
        ]
        orders = [(order := storage_order(example(node))) and inverse(order) for node in results]

        def run(*arguments: Any) -> list[torch.Tensor]:
            outputs = caller(*[prepare(arguments[at]) for at, prepare in inputs])
            return [
                y.permute(order) if order else y for y, order in zip(outputs, orders, strict=True)
            ]

        return run


def _passing(traced: Any) -> Callable[[Any], torch.Tensor]:
    """How an argument becomes the input that a `Translation` declared for it."""
    if not isinstance(traced, torch.Tensor):
        return lambda size: torch.empty((size, 0), dtype=torch.bool, device="cpu")
    order = storage_order(traced)
    return lambda x: (x.permute(order) if order else x).resolve_neg().contiguous()
