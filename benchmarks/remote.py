"""RPC on loopback: a call and an upload against apache-tvm's, and a tracker with a large farm.

python benchmarks/remote.py [transport | farm]
"""

import contextlib
import itertools
import os
import queue
import random
import resource
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from timing import Worker, median_seconds, print_table, serve, speed_up

HOST = "127.0.0.1"
ROUNDS = 5
UPLOAD_BYTES = 100_000_000
DEVICES, CLIENTS = 200, 500

_TVM_SERVER = f"""
from tvm.rpc import server
state = server.PopenRPCServerState({HOST!r}, {{0}}, {{0}} + 50, silent=True)
print(f"listening on {HOST}:{{{{state.port}}}}", flush=True)
"""
# Real servers, forked so that they share one interpreter's memory.
_DEVICES = f"""
import os, sys
from tensorsmith.rpc.server.entry_point import run_server
print("starting", flush=True)
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
for _ in range({DEVICES} - 1):
    if not os.fork():
        break
run_server({HOST!r}, 0, (), "board", sys.argv[1], None, 600)
"""


@contextlib.contextmanager
def service(*arguments):
    """A Python process, and what follows the last colon of its first line: its port."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process, process.stdout.readline().strip().rpartition(":")[2]
        finally:
            os.killpg(process.pid, signal.SIGTERM)


def peak_bytes(process):
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def youngest_descendant(process):
    children = [
        child
        for task in Path(f"/proc/{process}/task").iterdir()
        for child in (task / "children").read_text().split()
    ]
    return youngest_descendant(int(children[-1])) if children else process


class Client:
    """One engine's session, in a worker."""

    def open(self, engine, port, folder):
        if engine == "tensorsmith":
            from tensorsmith import rpc, tensor
        else:
            from tvm import rpc
            from tvm.runtime import tensor
        self.session, self.folder = rpc.connect(HOST, port), folder
        self.session.upload(f"{folder}/add_one.so")
        self.function = self.session.load_module("add_one.so")["main"]
        self.tensors = [tensor(np.ones(16, "float32"), self.session.cpu()) for _ in range(2)]

    def call(self):
        seconds = median_seconds(lambda: self.function(*self.tensors), 0.3)
        assert (self.tensors[1].numpy() == 2).all()
        return seconds

    def upload(self):
        start = time.perf_counter()
        self.session.upload(f"{self.folder}/large")
        seconds = time.perf_counter() - start
        self.session.remove("large")
        return seconds

    def answer(self, method, **arguments):
        return os.getpid() if method == "pid" else getattr(self, method)(**arguments)


def transport():
    import tensorsmith as ts
    from tensorsmith import te

    with socket.create_server((HOST, 0)) as holder:
        tvm_server = _TVM_SERVER.format(holder.getsockname()[1])
    commands = {
        "tensorsmith": ["-m", "tensorsmith", "rpc", "server", "--port", "0"],
        "apache-tvm": ["-c", tvm_server],
    }
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        a = te.placeholder((16,))
        b = te.compute((16,), lambda i: a[i] + 1)
        ts.build(te.create_schedule(b.op), [a, b]).export_library(f"{folder}/add_one.so")
        Path(folder, "large").write_bytes(np.random.default_rng(0).bytes(UPLOAD_BYTES))
        workers, processes = [], []
        for engine, command in commands.items():
            server, port = stack.enter_context(service(*command))
            workers.append(worker := stack.enter_context(Worker(__file__)))
            worker.ask(method="open", engine=engine, port=int(port), folder=folder)
            processes.append((worker.ask(method="pid"), youngest_descendant(server.pid)))
        before = [[peak_bytes(one) for one in pair] for pair in processes]

        def timed(title, method, unit):
            rounds = [[worker.ask(method=method) for worker in workers] for _ in range(ROUNDS)]
            times = list(zip(*rounds, strict=True))
            medians = (f"{unit * statistics.median(one):.1f}" for one in times)
            return title, *medians, f"{speed_up(*times):.2f}x"

        rows = [timed("A call, us", "call", 1e6), timed("100 MB up, ms", "upload", 1e3)]
        for process in itertools.chain(*processes):
            os.sched_setaffinity(process, [min(os.sched_getaffinity(0))])
        rows.append(timed("A call with both ends on one core, us", "call", 1e6))
        for side, name in enumerate(["client", "server"]):
            pairs = zip(processes, before, strict=True)
            grown = (f"{(peak_bytes(now[side]) - old[side]) / 1e6:.1f}" for now, old in pairs)
            rows.append((f"Growth of the {name}'s peak memory, MB", *grown, ""))
    print_table(["", *commands, "Speed-up"], rows)


def farm():
    """All devices are taken, and then freed one at a time. Each must go to the right client."""
    from tensorsmith import rpc

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4096), hard))
    with (
        service("-m", "tensorsmith", "rpc", "tracker", "--port", "0") as (_, port),
        service("-c", _DEVICES, f"{HOST}:{port}"),
    ):
        tracker, served = rpc.connect_tracker(HOST, int(port)), queue.SimpleQueue()

        def count(name):
            return tracker.summary()["queue_info"].get("board", {}).get(name)

        def wait_for(name, wanted):
            deadline = time.monotonic() + 60
            while count(name) != wanted and time.monotonic() < deadline:
                time.sleep(0.002)
            return count(name)

        def client(number):
            served.put((number, tracker.request("board", priorities[number])))

        assert wait_for("free", DEVICES) == DEVICES
        sessions = [tracker.request("board") for _ in range(DEVICES)]
        priorities = random.Random(0).choices(range(10), k=CLIENTS)
        for number in range(CLIENTS):
            threading.Thread(target=client, args=[number], daemon=True).start()
            assert wait_for("pending", number + 1) == number + 1
        order, handovers = [], []
        for _ in range(CLIENTS):
            start = time.perf_counter()
            sessions.pop(0).close()
            number, session = served.get(timeout=60)
            handovers.append(time.perf_counter() - start)
            order.append(number)
            sessions.append(session)
        for session in sessions:
            session.close()
        expected = sorted(range(CLIENTS), key=lambda number: -priorities[number])
        in_order = sum(a == b for a, b in zip(order, expected, strict=True))
        free = wait_for("free", DEVICES)
    header = ["Clients served in order", "Devices free at the end", "From one session to the next"]
    median = f"{1e3 * statistics.median(handovers):.1f} ms"
    print_table(header, [(f"{in_order} of {CLIENTS}", f"{free} of {DEVICES}", median)])
    if (in_order, free) != (CLIENTS, DEVICES):
        sys.exit("the tracker has lost a device, or its order")


if __name__ == "__main__":
    if "--worker" in sys.argv:
        serve(Client().answer)
    else:
        for name in sys.argv[1:] or ("transport", "farm"):
            {"transport": transport, "farm": farm}[name]()
