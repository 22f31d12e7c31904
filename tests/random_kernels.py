"""Random tensor expressions, each with its meaning in NumPy, and random legal schedules for them.

The data are integers, whose sums do not depend on their order, so results must match exactly.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tensorsmith import te
from tensorsmith.common.errors import ScheduleError
from tensorsmith.compiler.ir.sizes import normal
from tensorsmith.compiler.ir.traverse import substitute


def pointwise(x):
    return te.compute(
        x.shape, lambda i, j: x[i, j] * 3 + i - j
    ), lambda a: a * 3 + np.subtract(*np.indices(a.shape))


def transpose(x):
    return te.compute(x.shape[::-1], lambda i, j: x[j, i]), np.transpose


def reverse(x):
    n = x.shape[1]
    return te.compute(x.shape, lambda i, j: x[i, n - 1 - j] - x[i, j]), lambda a: a[:, ::-1] - a


def pad(x):
    m, n = x.shape

    def element(i, j):
        return te.if_then_else(te.all(i >= 1, j >= 2, j < n + 2), x[i - 1, j - 2], 0)

    return te.compute((m + 1, n + 3), element), lambda a: np.pad(a, [(1, 0), (2, 1)])


def stencil(x):
    m, n = x.shape
    y = te.compute((te.max(m - 2, 0), n), lambda i, j: x[i, j] - 2 * x[i + 2, j])
    return y, lambda a: a[:-2] - 2 * a[2:]


def clamp(x):
    last = x.shape[1] - 1
    y = te.compute(x.shape, lambda i, j: x[i, te.max(j - 1, 0)] + x[i, te.min(j + 2, last)])

    def reference(a):
        j = np.arange(a.shape[1])
        return a[:, np.maximum(j - 1, 0)] + a[:, np.minimum(j + 2, a.shape[1] - 1)]

    return y, reference


def subsample(x):
    m, n = x.shape
    return te.compute((m, (n + 1) // 2), lambda i, j: x[i, 2 * j]), lambda a: a[:, ::2]


def upsample(x):
    m, n = x.shape
    return te.compute((m, 2 * n), lambda i, j: x[i, j // 2]), lambda a: a.repeat(2, 1)


def reshape(x):
    m, n = x.shape
    y = te.compute((n, m), lambda i, j: x[(i * m + j) // n, (i * m + j) % n])
    return y, lambda a: a.reshape(a.shape[::-1])


def concatenate(x):
    m, n = x.shape
    y = te.compute((m, 2 * n), lambda i, j: te.if_then_else(j < n, x[i, j], -x[i, j - n]))
    return y, lambda a: np.hstack([a, -a])


def gather(x):
    n = x.shape[1]
    y = te.compute(x.shape, lambda i, j: x[i, x[i, j] % n])
    return y, lambda a: np.take_along_axis(a, a % max(a.shape[1], 1), 1)


def two_outputs(x):
    low, high = te.compute(x.shape, lambda i, j: ((x[i, j] & 7).astype("int8"), x[i, j] >> 3))
    return te.compute(x.shape, lambda i, j: low[i, j] - high[i, j]), lambda a: (a & 7) - (a >> 3)


def centre(x):
    k = te.reduce_axis(x.shape[1])
    top = te.compute(x.shape[:1], lambda i: te.max(x[i, k], axis=k))
    y = te.compute(x.shape, lambda i, j: x[i, j] - top[i])
    return y, lambda a: a - a.max(1, keepdims=True, initial=-(2**31))


def gram(x):
    m, k = x.shape[0], te.reduce_axis(x.shape[1])
    return te.compute((m, m), lambda i, j: te.sum(x[i, k] * x[j, k], axis=k)), lambda a: a @ a.T


def window(x):
    (m, n), r, c = x.shape, te.reduce_axis(2, "r"), te.reduce_axis((-1, 2), "c")
    shape = te.max(m - 1, 0), te.max(n - 2, 0)
    y = te.compute(shape, lambda i, j: te.sum(x[i + r, j + 1 + c], axis=[r, c]))
    return y, lambda a: sum(b[:, :-2] + b[:, 1:-1] + b[:, 2:] for b in (a[:-1], a[1:]))


def prefix(x):
    def element(i, j):
        k = te.reduce_axis((0, j + 1))
        return te.sum(x[i, k], axis=k)

    return te.compute(x.shape, element), lambda a: a.cumsum(1)


def total(x):
    r, c = map(te.reduce_axis, x.shape, "rc")
    whole = te.compute((), lambda: te.sum(x[r, c], axis=[r, c]))
    return te.compute(x.shape, lambda i, j: x[i, j] + whole[()]), lambda a: a + a.sum()


def _first_largest(x, y):
    keep = te.any(x[1] > y[1], te.all(x[1] == y[1], x[0] < y[0]))
    return [te.if_then_else(keep, a, b) for a, b in zip(x, y, strict=True)]


def argmax(x):
    reducer = te.comm_reducer(_first_largest, lambda *_: (2**62, -(2**31)))
    k = te.reduce_axis(x.shape[0])
    where, best = te.compute(x.shape[1:], lambda j: reducer((k, x[k, j]), axis=k))
    y = te.compute(x.shape, lambda i, j: where[j].astype("int32") + best[j] - x[i, j])
    return y, lambda a: a.argmax(0) + a.max(0) - a if a.size else a


STEPS = [
    *(pointwise, transpose, reverse, pad, stencil, clamp, subsample, upsample, reshape),
    *(concatenate, gather, two_outputs, centre, gram, window, prefix, total, argmax),
]
EXTENTS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 12, 17]


@dataclass
class Case:
    """`output` is `references` applied to `input`, one after the other."""

    input: te.Tensor
    output: te.Tensor
    references: list
    schedule: te.Schedule

    def examples(self, random, count=3):
        """Inputs, each with the values of its open sizes and the expected output."""
        sizes = [size for size in self.input.shape if not isinstance(size, int)]
        for _ in range(count if sizes else 1):
            values = {size: random.choice(EXTENTS) for size in sizes}
            shape = [values.get(size, size) for size in self.input.shape]
            expected = data = np.random.default_rng(shape).integers(-9, 10, shape, "int32")
            for reference in self.references:
                expected = reference(expected).astype("int32")
            known = {size: te.const(value) for size, value in values.items()}
            sizes_out = (
                n if isinstance(n, int) else substitute(n, known) for n in self.output.shape
            )
            assert tuple(map(normal, sizes_out)) == expected.shape
            yield data, values, expected


def random_case(random, *, gpu=False):
    shape = [te.var(name) if random.random() < 0.4 else random.choice(EXTENTS) for name in "mn"]
    tensor = source = te.placeholder(shape, "int32", "x")
    references = []
    for _ in range(random.randint(1, 3)):
        result, reference = random.choice(STEPS)(tensor)
        tensor = _as_int32(result)
        references.append(reference)
    return Case(source, tensor, references, random_schedule(tensor, random, gpu=gpu))


def _as_int32(x):
    return x if x.dtype == "int32" else te.compute(x.shape, lambda *i: x[i].astype("int32"))


def random_schedule(output, random, *, gpu=False):
    """Tries primitives at random, and does without those that are refused."""
    s = te.create_schedule(output)
    for primitives, most in ((_add_stage, 1), (_reshape_loops, 3), (_place, 1), (_mark, 2)):
        for stage in [stage for stage in reversed(s.stages) if stage.leaves]:
            for _ in range(random.choice([0, 1, most]) if stage.leaves else 0):
                with suppress(ScheduleError):
                    primitives(s, stage, random)
        if gpu and primitives is _place:
            for stage in [stage for stage in reversed(s.stages) if not stage.inlined]:
                _bind_loops(stage, random)
    return s


def _add_stage(s, stage, random):
    scope, reductions = random.choice(["local", "global"]), stage.op.reduce_axis
    if reductions and random.random() < 0.5:
        for _ in range(random.randint(0, 2)):
            _reshape_loops(s, stage, random)
        loop = random.choice([leaf for leaf in stage.leaves if leaf.is_reduction])
        s.rfactor(stage.op.output(0), loop, random.choice([0, -1]))
    elif random.random() < 0.15 and stage.op.axis:
        s.pad(stage.op.output(0), random.choice(stage.op.axis), 4)
    elif random.random() < 0.2:
        s.cache_write(stage.op.outputs, scope)
    elif random.random() < 0.3 and stage.op.input_tensors:
        s.cache_read(random.choice(stage.op.input_tensors), scope, [stage.op])


def _reshape_loops(s, stage, random):
    at = random.randrange(len(stage.leaves))
    match random.choice(["factor", "factor", "nparts", "fuse", "reorder"]):
        case "fuse":
            stage.fuse(*stage.leaves[at : at + 2])
        case "reorder":
            stage.reorder(*random.sample(stage.leaves, len(stage.leaves)))
        case how:
            stage.split(
                stage.leaves[at],
                **{how: random.choice([1, 2, 3, 4, 8])},
                peel=random.random() < 0.8,
            )


def _place(s, stage, random):
    later = [other for other in s.stages if stage in s.upstream(other) and other.leaves]
    if random.random() < 0.2:
        stage.compute_inline()
    elif later:
        host = later[-1] if len(s.readers(stage)) > 1 else later[0]
        inside = host, random.choice(host.leaves)
        stage.compute_at(*random.choice([inside, later[0].site or inside]))


def _mark(s, stage, random):
    loop, own = random.choice(stage.leaves), stage.op.axis
    match random.choice(
        ["vectorize", "innermost", "unroll", "parallel", "bind", "storage", "prefetch"]
    ):
        case "bind":
            stage.bind(loop, te.thread_axis(random.choice(["blockIdx.x", "threadIdx.x"])))
        case "innermost":
            stage.vectorize(stage.leaves[-1])
        case "storage" if own:
            stage.reorder_storage(*random.sample(own, len(own)))
            stage.storage_align(random.choice(own), 4, random.randrange(4))
            if random.random() < 0.5:
                stage.split_storage(random.choice(own), random.choice([1, 2, 3, 8]))
        case "prefetch" if stage.op.input_tensors:
            stage.prefetch(random.choice(stage.op.input_tensors), loop, 2)
        case "vectorize" | "unroll" | "parallel" as primitive:
            getattr(stage, primitive)(loop)


def _bind_loops(stage, random):
    """A stage of its own gets a launch. One inside another may be shared, and share its work."""
    tags = ["threadIdx.x", "threadIdx.x", "threadIdx.y", "threadIdx.z", "vthread"]
    if stage.site is None:
        tags += ["blockIdx.x", "blockIdx.x", "blockIdx.y", "blockIdx.z"]
    elif random.random() < 0.5:
        stage.set_scope("shared")
    if stage.leaves and random.random() < 0.4:
        with suppress(ScheduleError):
            stage.vectorize(stage.split(stage.leaves[-1], factor=random.choice([2, 4]))[1])
    wanted = random.randint(1, 4) if stage.site is None else random.choice([0, 0, 1, 2])
    for _ in range(20 if stage.leaves else 0):
        if sum(not thread.is_virtual for thread in stage.threads.values()) < wanted:
            loop, tag = random.choice(stage.leaves), random.choice(tags)
            with suppress(ScheduleError):
                if tag.startswith("thread") and random.random() < 0.6:
                    loop = stage.split(loop, factor=random.choice([2, 3, 4]))[1]
                stage.bind(loop, te.thread_axis(tag))
