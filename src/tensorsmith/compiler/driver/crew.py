"""Compiles a program's kernels on all cores, and only those that the cache does not have."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from tensorsmith.common.target import Target
from tensorsmith.compiler.codegen.cache import Cache, content_key
from tensorsmith.compiler.codegen.link import SHARED
from tensorsmith.compiler.codegen.toolchain import Toolchain
from tensorsmith.compiler.driver.kernels import ModelKernel
from tensorsmith.compiler.driver.recipe import Printed, Recipe, greet, print_packed, printed
from tensorsmith.compiler.driver.worker_process import Worker
from tensorsmith.compiler.ir.program import Kernel, Program
from tensorsmith.compiler.lang.operations import LoopOp, operations
from tensorsmith.compiler.lang.pickling import pack, unpack
from tensorsmith.runtime.cores import build_jobs, build_pool

# A process takes as long to start as about this many kernels do.
_KERNELS_TO_A_WORKER = 4
_MOST_WORKERS = 7


@cache
def compiler_key() -> str:
    """A version number would not tell two checkouts apart, so this reads the sources."""
    root = Path(__file__).parents[2]
    files = sorted(path for pattern in ("*.py", "*.c") for path in root.rglob(pattern))
    return content_key(*(path.read_bytes() for path in files))


def compile_kernels(
    program: Program, target: Target, toolchain: Toolchain, advance: Callable[[int, int], None]
) -> Program:
    """`program` with its kernels as C and outlines. Their objects are left with `toolchain`."""
    results: dict[Kernel, Printed] = {}
    compiling: list[Future[Any]] = []

    def finish(kernel: Kernel, result: Printed) -> None:
        results[kernel] = result
        source = SHARED + result.source
        compiling.append(compilers.submit(toolchain.kernel_object, source, target.processor))

    def report() -> None:
        advance(sum(job.done() for job in compiling), len(program.kernels))

    with ExitStack() as stack:
        compilers = build_pool()
        stack.callback(compilers.shutdown, cancel_futures=True)
        report()
        missing = []
        for kernel in program.kernels:
            if not _travels(kernel):
                finish(kernel, printed(with_body(kernel), target))
            elif isinstance(kernel, ModelKernel) and (found := Cache().read(_key(kernel))):
                finish(kernel, unpack(found))
            elif isinstance(kernel, ModelKernel):
                missing.append(kernel)
        helping = _print_all(missing, finish, report, stack)
        while waiting := [job for job in (*helping, *compiling) if not job.done()]:
            wait(waiting, return_when=FIRST_COMPLETED)
            report()
        for job in (*helping, *compiling):
            job.result()
    report()
    for kernel, result in results.items():
        if isinstance(kernel, ModelKernel):
            kernel.recipe.choices.offered.update(result.offered)
    outlines = tuple(replace(kernel, body=results[kernel].outline) for kernel in program.kernels)
    return replace(
        program, kernels=outlines, sources=tuple(results[k].source for k in program.kernels)
    )


def with_body(kernel: Kernel) -> Kernel:
    return kernel.recipe.lower() if isinstance(kernel, ModelKernel) else kernel


def print_with(worker: Worker, recipe: Recipe) -> bytes:
    return worker.call(partial(print_packed, pack(recipe, recipe.outputs)))


def _travels(kernel: Kernel) -> bool:
    """A plugin's code stays in this process, and so does a schedule that a user wrote."""
    return isinstance(kernel, ModelKernel) and not any(
        isinstance(op, LoopOp) and op.calls_host for op in operations(kernel.recipe.outputs)
    )


def _key(kernel: ModelKernel) -> str:
    return content_key(compiler_key(), kernel.content)


def _print_all(
    kernels: Sequence[ModelKernel],
    finish: Callable[[Kernel, Printed], None],
    report: Callable[[], None],
    stack: ExitStack,
) -> list[Future[Any]]:
    """This thread and some processes take kernels in turn. Gives the work that is still going."""
    queue = deque(sorted(kernels, key=lambda kernel: len(kernel.definition), reverse=True))

    def taken() -> Iterator[ModelKernel]:
        with suppress(IndexError):
            while True:
                yield queue.popleft()

    def keep(kernel: ModelKernel, packed: bytes) -> None:
        Cache().write(_key(kernel), packed)
        finish(kernel, unpack(packed))

    def help_out(worker: Worker) -> None:
        worker.call(greet)  # It takes no kernel before it has started.
        for kernel in taken():
            keep(kernel, print_with(worker, kernel.recipe))

    count = min(build_jobs() - 1, len(queue) // _KERNELS_TO_A_WORKER, _MOST_WORKERS)
    workers = [Worker() for _ in range(count)]
    for worker in workers:
        stack.callback(worker.close)
    threads = stack.enter_context(ThreadPoolExecutor(max(count, 1)))
    for worker in workers:
        stack.callback(worker.kill)
    stack.callback(queue.clear)
    helping = [threads.submit(help_out, worker) for worker in workers]
    for kernel in taken():
        keep(kernel, pack(kernel.recipe.print()))
        report()
    return helping
