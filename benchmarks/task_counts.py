"""How well models could fill many cores, going by the numbers and sizes of their tasks alone."""

import argparse
import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from compare import CASES, pin_sizes
from models import MODELS
from timing import print_table

import tensorsmith as ts
from tensorsmith.compiler.driver.options import Options
from tensorsmith.compiler.driver.stages import WRITTEN, Build, specialised
from tensorsmith.compiler.ir.expr import Const
from tensorsmith.compiler.ir.stmt import For, If, Invoke, NativeCall, Stmt, Store
from tensorsmith.compiler.ir.traverse import bodies, walk_stmt

NAMED = ("resnet18", "resnet50", "mobilenet_v2", "minilm", "vit", "whisper_encoder", "distilgpt2")


def work(stmt: Stmt) -> int:
    """The vectors that it stores. What runs only for unusual data is left out."""
    match stmt:
        case Store() | NativeCall():
            return 1
        case For(extent=Const(trips), body=body):
            return trips * work(body)
        case If(condition, then, otherwise):
            return (min if condition.reads_memory else max)(work(then), work(otherwise))
    return sum(map(work, bodies(stmt)))


def steps(stmt: Stmt) -> Iterator[tuple[int, int]]:
    """The number of tasks and the work of one, for each step that threads wait for."""
    if isinstance(stmt, For):
        is_shared = stmt.kind == "parallel"
        yield (stmt.extent.value, work(stmt.body)) if is_shared else (1, work(stmt))
    elif isinstance(stmt, If) and "threads()" in str(stmt.condition):
        yield from steps(stmt.then)
    else:
        yield from (step for body in bodies(stmt) for step in steps(body))


def measure(name: str, options: argparse.Namespace, model: Path) -> list[object]:
    case, cores, target = CASES[name], options.cores, ts.Target(cpu=options.cpu)
    pin_sizes(MODELS[case.model].path(), MODELS[case.model].inputs(**case.sizes), model)
    program = specialised(Build(Options(target), model=model).run(WRITTEN).program, target)
    calls = Counter(s.kernel for s in walk_stmt(program.entries[0].body) if isinstance(s, Invoke))
    found = [(k.name, *step) for k in program.kernels for step in steps(k.body)]
    total = sum(calls[kernel] * tasks * each for kernel, tasks, each in found)
    rounds = sum(calls[kernel] * math.ceil(tasks / cores) * each for kernel, tasks, each in found)
    enough = sum(calls[kernel] * tasks * each for kernel, tasks, each in found if tasks >= cores)
    barriers = sum(calls[kernel] for kernel, tasks, _ in found if tasks > 1)
    if options.verbose:
        for kernel, tasks, each in found:
            if (share := calls[kernel] * each * math.ceil(tasks / cores) / rounds) > 0.02:
                print(f"{kernel}: {tasks} tasks of {each}, {share:.0%} of the time")
    size = f"{total / barriers / cores:,.0f}"
    return [name, f"{enough / total:.0%}", f"{total / rounds:.1f}", barriers, size]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=NAMED)
    parser.add_argument("--cores", type=int, default=32)
    parser.add_argument("--cpu", help="the processor, if not this one")
    parser.add_argument("--verbose", action="store_true", help="list the longest steps")
    options = parser.parse_args()
    header = [
        "Model",
        "Work with enough tasks",
        "Busy cores",
        "Steps",
        "Vectors to a core and step",
    ]
    with tempfile.TemporaryDirectory() as folder:
        print_table(header, (measure(name, options, Path(folder, "m")) for name in options.cases))


if __name__ == "__main__":
    main()
