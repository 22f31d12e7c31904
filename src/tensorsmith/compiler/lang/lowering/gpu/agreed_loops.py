"""Opens one loop of a launch, so that all threads agree on it wherever they must."""

from __future__ import annotations

from tensorsmith.common.errors import ScheduleError
from tensorsmith.compiler.ir.bounds import span_of
from tensorsmith.compiler.ir.build import as_index
from tensorsmith.compiler.ir.expr import ONE, ZERO, Axis, Const, Expr, Var
from tensorsmith.compiler.ir.simplify import Simplifier
from tensorsmith.compiler.ir.stmt import NOTHING, For, Stmt, block
from tensorsmith.compiler.lang.lowering.gpu.sharing import thread_loops
from tensorsmith.compiler.lang.lowering.position import Inside, Position
from tensorsmith.compiler.lang.lowering.storage import largest
from tensorsmith.compiler.lang.relations import Fuse, Split, roots

# A loop whose extent has no bound is done in rounds of this many threads.
_ROUND = {"threadIdx.x": 32, "threadIdx.y": 4, "threadIdx.z": 2}


def open_loop(axis: Axis, here: Position, inside: Inside, *, waits: bool) -> Stmt:
    """The loop `axis` around `inside`, which has a barrier if it `waits`."""
    if axis in thread_loops(here.stage):
        if axis in here.lanes:
            return _in_rounds(axis, here.lanes[axis], here, inside, waits)
        lane, tag = new_lane(axis, here), here.stage.threads[axis].tag
        body = _in_rounds(axis, lane, here.on_thread(lane, tag), inside, waits)
        return For(lane, width_of(lane), body, thread=tag)
    if split := _peeled(axis, here):
        whole, factor = here.domain.extent(split.whole), here.domain.factor(split)
        full = here.with_extent(split.inner, factor)
        tail = here.where(whole % factor > 0, lambda at: inside(at.at(axis, whole // factor)))
        return block(_loop(axis, whole // factor, full, inside, waits), tail)
    return _loop(axis, here.domain.extent(axis), here, inside, waits)


def new_lane(axis: Axis, here: Position) -> Var:
    """The variable for a loop that is bound to a threadIdx. Its range is constant, and takes no
    facts into account, so a reduction resets and updates an element in the same thread."""
    width = largest(here.domain.extent(axis), Simplifier())
    if width is None:
        parts = (s.count for s in here.domain.splits if s.outer is axis and s.by_parts)
        width = next(parts, _ROUND[here.stage.threads[axis].tag])
    return Var(axis.name, start=ZERO, stop=as_index(max(width, 1)))


def width_of(lane: Var) -> Const:
    assert isinstance(lane.stop, Const)
    return lane.stop


def _in_rounds(axis: Axis, lane: Var, here: Position, inside: Inside, waits: bool) -> Stmt:
    extent, width = here.simplify(here.domain.extent(axis)), width_of(lane)
    most = _agreed(axis, extent, here) if waits else extent

    def one_round(first: Expr, at: Position) -> Stmt:
        return inside(at.at(axis, first + lane, first + lane < extent))

    if here.simplify.proves(extent <= width):
        return here.where(most > 0, lambda at: one_round(ZERO, at))
    count = here.simplify((most + (width - 1)) // width)
    step = Var("round", start=ZERO, stop=count)
    return For(step, count, one_round(step * width, here.assuming(count > 0)))


def _loop(axis: Axis, extent: Expr, here: Position, inside: Inside, waits: bool) -> Stmt:
    extent, thread = here.simplify(extent), here.stage.threads.get(axis)
    count = _agreed(axis, extent, here) if waits else extent
    if isinstance(count, Const) and count.value <= 1:
        return inside(here.at(axis, ZERO, extent > 0)) if count is ONE else NOTHING
    var = Var(axis.name, start=ZERO, stop=count)
    here = here.assuming(count > 0).at(axis, var, *([] if count is extent else [var < extent]))
    if thread is None:
        return For(var, count, inside(here), here.stage.kinds.get(axis, "serial"))
    if thread.is_block:
        return For(var, count, inside(here), "parallel", thread.tag)
    return For(var, count, inside(here.on_thread(var, thread.tag)), thread=thread.tag)


def _agreed(axis: Axis, extent: Expr, here: Position) -> Expr:
    """An extent that is the same in all threads, and no less than `extent` in any."""
    if not here.varies(extent):
        return extent
    span, sources = span_of(extent, set(here.threads), here.simplify), here.stage.relations
    # Past its end, a fused loop would divide by an extent that may be zero.
    fused = (r for r in sources if isinstance(r, Fuse) and r.fused in roots(sources, axis))
    if span is None or any(here.varies(here.domain.extent(fuse.inner)) for fuse in fused):
        raise ScheduleError(
            f"threads must meet inside the loop {axis.name} of {here.stage.op.name}, "
            "but each runs it a different number of times",
            hint="compute the shared stages outside that loop",
        )
    return span.last


def _peeled(axis: Axis, here: Position) -> Split | None:
    """The split of a reduction whose full tiles get a loop of their own, which needs no guards."""
    stage = here.stage
    bound = {source for loop in stage.threads for source in roots(stage.relations, loop)}
    for split in here.domain.undecided():
        if split.outer is axis and axis.is_reduction and split.whole not in bound:
            return None if split.by_parts or here.varies(here.domain.extent(split.whole)) else split
    return None
