"""Tunes a whole model: first its algorithms, then its schedules. Only what speeds it up is kept."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from dataclasses import dataclass, replace

from tensorsmith.common.errors import Error, RemoteError
from tensorsmith.compiler.choices import Tuning
from tensorsmith.compiler.driver.options import Options
from tensorsmith.compiler.driver.tuning_log import Gain, Trial
from tensorsmith.compiler.graph.control_flow import with_fixed_seeds
from tensorsmith.compiler.graph.graph import Graph
from tensorsmith.compiler.graph.patterns import algorithm_key
from tensorsmith.compiler.ir.expr import Var
from tensorsmith.compiler.products.direct import depthwise_conv
from tensorsmith.measure.comparison import Arrays
from tensorsmith.measure.profiling.breakdown import MODEL_TIMEOUT
from tensorsmith.measure.profiling.stopwatch import sizes_at
from tensorsmith.measure.profiling.timed_builds import TimedModel, build_timed_model
from tensorsmith.measure.profiling.timed_runs import Job, Result
from tensorsmith.tuning.campaign import Session
from tensorsmith.tuning.candidates import Workload
from tensorsmith.tuning.search import Task, neighbours, search
from tensorsmith.tuning.verdicts import MODEL_TOLERANCE, is_faster, ratio, require_same

_DUEL_SECONDS = 1.5
_DUEL_RUNS = 21

_log = logging.getLogger("tensorsmith")


@dataclass(frozen=True)
class Outcome:
    """The model's seconds before and after this call, and the candidates that it took."""

    before: float
    after: float
    trials: int
    failures: int


class ModelTuner:
    def __init__(self, session: Session, graph: Graph, inputs: Arrays, options: Options) -> None:
        self._session = session
        self._graph = with_fixed_seeds(graph)
        self._inputs = inputs
        self._options = options
        session.report("building the model")
        start = time.monotonic()
        self._model = self._build({})
        job = Job([self._model.path], inputs, 0.2, MODEL_TIMEOUT, fewest_runs=3)
        (self._result,) = session.device.measure(job)
        session.threads = self._result.threads
        # Every later build is held to these, so that small differences cannot add up.
        self._expected = self._result.outputs
        self._seconds = self._result.typical()
        duel_seconds = max(_DUEL_SECONDS, 4 * _DUEL_RUNS * self._seconds)
        self._challenge_seconds = time.monotonic() - start + duel_seconds

    def run(self) -> Outcome:
        session = self._session
        self._choose_algorithms()
        tasks = self._tasks()
        # A short budget is overrun, since it would otherwise all go to confirming nothing.
        search(session, tasks, min(2 * self._challenge_seconds, session.seconds_left / 2))
        self._confirm([task.key for task in tasks], sift=True)
        after = before = self._seconds
        for entry in session.new_entries:
            after *= entry.after / entry.before if isinstance(entry, Gain) else 1
        trials = [entry for entry in session.new_entries if isinstance(entry, Trial)]
        return Outcome(before, after, len(trials), sum(bool(trial.error) for trial in trials))

    def _choose_algorithms(self) -> None:
        """An algorithm changes the weights too, so these candidates are timed in the model, one
        for every convolution at once. Half of the time is left for the schedules."""
        session, asked = self._session, self._model.decisions.asked
        keys = sorted(asked.keys() - {site.kernel.key for site in self._model.sites})
        reserve = session.seconds_left / 2
        while session.seconds_left - self._challenge_seconds > reserve:
            changes = {}
            for key in keys:
                tried = [trial.choices for trial in session.trials(key)]
                untried = [x for x in neighbours({}, asked[key].offered) if x not in tried]
                if untried and key not in session.tuning:
                    changes[key] = untried[0]
            if not changes:
                break
            session.report("choosing algorithms")
            if (duel := self._challenge(changes)) is None:
                break
            for key, options in changes.items():
                found = round(ratio(*duel.times(key)), 4)
                session.record(Trial(key, options, session.threads, found or None))
        self._confirm(keys, sift=False)

    def _tasks(self) -> list[Task]:
        places = defaultdict(list)
        for at, site in enumerate(self._model.sites):
            if self._result.runs[0][at].calls:
                places[site.kernel].append(at)
        tasks = []
        for kernel, found in places.items():
            site = self._model.sites[found[0]]
            sizes = sizes_at(site.call, self._result.runs[0][found[0]])
            has_options = self._model.decisions.asked[kernel.key].offered
            if has_options and all(x in sizes for x in site.call.arguments if isinstance(x, Var)):
                inputs, footprint = kernel.recipe.inputs, self._model.weight_bytes
                weights = [inputs[at] for at in site.weights]
                workload = Workload(inputs, kernel.recipe.outputs, sizes, weights, footprint)
                name = next(iter(site.layers), kernel.name)
                seconds = self._result.typical(found)
                tasks.append(Task(self._session, kernel.key, name, workload, seconds))
        return tasks

    def _confirm(self, keys: list[str], *, sift: bool) -> None:
        """Keep the best candidates for `keys` if the whole model is faster with them. To `sift`
        is to drop first those that were faster alone, but are not inside the model."""
        session = self._session
        changes = {key: options for key in keys if (options := session.proposal(key))}
        if not changes:
            return
        session.report("confirming gains on the whole model")
        duel = self._challenge(changes)
        if duel and sift:
            winners = {key: x for key, x in changes.items() if is_faster(*duel.times(key))}
            if winners != changes:
                changes, duel = winners, self._challenge(winners) if winners else None
        if duel and is_faster(*duel.times()):
            before = duel.old.typical()
            session.record(Gain(changes, before, before * ratio(*duel.times())))
            self._model, self._result = duel.challenger, duel.new

    def _challenge(self, changes: Tuning) -> _Duel | None:
        """Time the model with and without `changes`. None means that they break it."""
        holder = self._model
        try:
            challenger = self._build(changes)
            old, new = self._session.measure(
                [holder.path, challenger.path],
                self._inputs,
                _DUEL_SECONDS,
                _DUEL_RUNS,
                self._seconds,
            )
            require_same(new.outputs, self._expected, MODEL_TOLERANCE)
        except RemoteError:
            raise
        except Error as error:
            _log.warning("warning: dropping %d candidate(s) for the model: %s", len(changes), error)
            return None
        return _Duel(holder, challenger, old, new)

    def _build(self, changes: Tuning) -> TimedModel:
        session = self._session
        tuning, path = {**session.tuning, **changes}, session.new_path()
        return build_timed_model(self._graph, replace(self._options, tuning=tuning), path)


@dataclass(frozen=True)
class _Duel:
    holder: TimedModel
    challenger: TimedModel
    old: Result
    new: Result

    def times(self, key: str | None = None) -> tuple[list[float], list[float]]:
        """Each side's seconds in the kernels that `key` decides about, or in all."""
        old, new = (_sites_of(model, key) for model in (self.holder, self.challenger))
        return self.old.totals(old), self.new.totals(new)


def _sites_of(model: TimedModel, key: str | None) -> list[int]:
    """A depthwise convolution counts with the kernel before it, which it may take in."""
    groups = [site.group for site in model.sites]
    nodes = [x for group in groups for x in group.anchors if x.inputs and algorithm_key(x) == key]
    fed = {x.inputs[0] for x in nodes if x.operator is depthwise_conv}
    return [
        at
        for at, (site, group) in enumerate(zip(model.sites, groups, strict=True))
        if key in (None, site.kernel.key) or {*nodes} & {*group.nodes} or fed & {*group.outputs}
    ]
