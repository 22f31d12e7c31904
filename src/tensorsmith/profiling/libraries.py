"""Builds whole models and single kernels with a stopwatch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tensorsmith.choices import Decisions, Tuning
from tensorsmith.codegen.data import Weights
from tensorsmith.driver.compile import blocking_for, optimize
from tensorsmith.driver.host import host_program
from tensorsmith.driver.kernels import KernelTable, Scheduled
from tensorsmith.driver.module import Lowered, Progress, make_module, silent
from tensorsmith.graph.fusion import Group
from tensorsmith.graph.graph import Graph
from tensorsmith.ir.program import Program
from tensorsmith.ir.stmt import Invoke
from tensorsmith.profiling.stopwatch import sites, with_stopwatch
from tensorsmith.target import Target


@dataclass(frozen=True)
class Site:
    """A place where a model calls a kernel, to compute `group`."""

    call: Invoke
    scheduled: Scheduled
    group: Group

    @property
    def layers(self) -> list[str]:
        """The model's own names for what is computed here. The one that does the work is first."""
        nodes = [*self.group.anchors, *self.group.nodes]
        return list(dict.fromkeys(node.label for node in nodes if node.label))

    @property
    def weights(self) -> list[int]:
        """Which of the kernel's inputs are constants."""
        return [at for at, value in enumerate(self.group.inputs) if value.data is not None]


@dataclass(frozen=True)
class TimedModel:
    path: Path
    sites: Sequence[Site]
    decisions: Decisions
    weight_bytes: int


def write_timed(
    program: Program,
    target: Target,
    path: Path,
    weights: Weights = (),
    progress: Progress = silent,
) -> None:
    lowered = Lowered(with_stopwatch(program), weights)
    make_module(lambda _: lowered, target, progress).export_library(path)


def build_timed_model(
    graph: Graph,
    target: Target,
    tuning: Tuning,
    path: Path,
    *,
    winograd: bool = True,
    progress: Progress = silent,
) -> TimedModel:
    """Compile `graph` as `ts.compile` does, but with a stopwatch."""
    decisions = Decisions(tuning)
    blocking = blocking_for(target, winograd, decisions)
    graph, table = optimize(graph, blocking, progress), KernelTable(target, decisions)
    program, weights = host_program(graph, table, partial(progress, "scheduling"))
    write_timed(program, target, path, weights.arrays, progress)
    weight_bytes = sum(array.nbytes for _, array in weights.arrays)
    return TimedModel(path, _sites(program, table.scheduled), decisions, weight_bytes)


def _sites(program: Program, table: Mapping[str, Scheduled]) -> list[Site]:
    by_name = {entry.kernel.name: (entry, iter(entry.groups)) for entry in table.values()}
    found = []
    for call in sites(program):
        entry, groups = by_name[call.kernel]
        # The host asks once for the kernel that copies, however often it calls it.
        found.append(Site(call, entry, next(groups, entry.groups[-1])))
    return found
