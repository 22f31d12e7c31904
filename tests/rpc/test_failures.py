"""Whatever goes wrong costs one session: the client is told, and nothing is left behind."""

import signal
import subprocess
import sys
import threading

import pytest
from rpc.farm import free_devices, free_port, processes_in, wait_until
from rpc.samples import X, add_one_on

import tensorsmith as ts
from tensorsmith import rpc
from tensorsmith.rpc.packets import U64, Code, frame, sequence


@pytest.fixture(scope="module", params=["tracker", "proxy and tracker"])
def pool(request, lasting_farm):
    """A tracker, and its one device."""
    tracker = lasting_farm.tracker()
    if request.param == "tracker":
        return tracker, lasting_farm.server("--key", "pi", "--tracker", tracker.address)
    return tracker, lasting_farm.server(
        "--key", "pi", "--proxy", lasting_farm.proxy(tracker).address
    )


@pytest.fixture
def borrow(pool, libraries):
    """Lends the device with the kernels loaded, and checks afterwards that it is as good as new."""
    tracker, server = pool

    def borrow(**options):
        session = rpc.connect_tracker(tracker.address).request("pi", timeout=30, **options)
        session.upload(libraries / "kernels.so")
        return session, session.load_module("kernels.so")

    yield borrow
    wait_until(lambda: server.is_clean() and free_devices(tracker, "pi") == 1)
    with borrow()[0] as session:
        assert add_one_on(session, libraries) == [2, 3, 4]
    assert "Traceback" not in server.log.read_text()


def start_hanging(session, module):
    """Send the call, and do not wait for its reply."""
    tensor, function = ts.tensor(X, session.cpu()), module["hang"]._remote
    body = U64.pack(function.handle.number) + sequence([tensor.descriptor] * 2)
    session._connection._channel.write(frame(Code.CALL, body))


def test_a_kernel_that_crashes(borrow):
    session, module = borrow()
    with pytest.raises(ts.Error, match=r"the session crashed: (Illegal|Trace)"):
        module["crash"](X)
    with pytest.raises(ConnectionError, match=r"is over: .*crashed"):
        session.download("kernels.so")


def test_a_kernel_that_hangs_longer_than_the_client_waits(borrow):
    session, module = borrow()
    arguments = module["hang"].complete([X, X.copy()])
    session.timeout = 0.2
    with pytest.raises(TimeoutError, match=r"did not answer in 0\.2 s"):
        module["hang"](*arguments)


def test_a_session_that_outlasts_its_time(borrow, pool):
    _, module = borrow(session_timeout=2)
    wait_until(pool[1].is_clean)
    with pytest.raises(TimeoutError, match="has used up its 2 s"):
        module(X)


def test_a_client_that_vanishes_while_its_kernel_hangs(borrow):
    session, module = borrow()
    start_hanging(session, module)
    session._connection._channel.hang_up()


def test_closing_ends_the_wait_of_another_thread(borrow):
    session, module = borrow()
    threading.Timer(0.2, session.close).start()
    with pytest.raises(ConnectionError):
        module["hang"](X)


def test_the_server_limits_a_request_and_a_silence(farm, libraries):
    server = farm.server("--timeout", 1.5)
    with rpc.connect(server.address) as silent, rpc.connect(server.address) as busy:
        busy.upload(libraries / "kernels.so")
        with pytest.raises(TimeoutError, match=r"more than the server's 1\.5 s"):
            busy.load_module("kernels.so")["hang"](X)
        wait_until(server.is_clean)
        with pytest.raises(TimeoutError, match=r"sent nothing for 1\.5 s"):
            silent.download("anything")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_server_that_is_ended_takes_its_sessions_along(farm, libraries, number):
    server = farm.server()
    with rpc.connect(server.address) as session:
        session.upload(libraries / "kernels.so")
        hang = session.load_module("kernels.so")["hang"]
        arguments = hang.complete([X, X.copy()])
        assert len(processes_in(server.scratch)) == 1
        threading.Timer(0.1, server.process.send_signal, [number]).start()
        with pytest.raises(ConnectionError, match="the server is stopping"):
            hang(*arguments)
    assert server.is_clean()


@pytest.mark.slow
def test_a_client_that_is_killed_during_an_upload(farm):
    server = farm.server()
    program = f"""
from tensorsmith import rpc
from tensorsmith.rpc.packets import Stream
def chunks():
    yield bytes(1 << 20)
    print(flush=True)
    input()
rpc.connect({server.address!r})._upload("half", Stream(2 << 20, chunks()))
"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe) as client:
        assert client.stdout.readline()
        wait_until(lambda: any(server.scratch.glob("*/.half*")))
        client.kill()
    wait_until(server.is_clean)


def test_a_tracker_that_restarts_loses_no_device_and_no_client(farm, libraries):
    tracker = farm.tracker(port := free_port())
    farm.server("--key", "pi", "--tracker", tracker.address)
    client, results = rpc.connect_tracker(tracker.address), []

    def wait_for_it():
        with client.request("pi", timeout=60) as session:
            results.append(add_one_on(session, libraries))

    with client.request("pi", timeout=30) as holder:
        (waiter := threading.Thread(target=wait_for_it)).start()
        wait_until(lambda: client.summary()["queue_info"]["pi"]["pending"])
        tracker.kill()
        assert add_one_on(holder, libraries) == [2, 3, 4]
        tracker = farm.tracker(port)
        wait_until(lambda: client.summary()["server_info"])
        assert not free_devices(tracker, "pi")
    waiter.join(60)
    assert results == [[2, 3, 4]]
    wait_until(lambda: free_devices(tracker, "pi") == 1)
