"""Who gets which device, from a tracker or a proxy."""

from contextlib import ExitStack

import pytest
from rpc.farm import HOST, free_devices, wait_until
from rpc.samples import add_one_on

from tensorsmith import rpc
from tensorsmith.rpc.addresses import Endpoint
from tensorsmith.rpc.channel import dial
from tensorsmith.rpc.greetings import Greeting, greet
from tensorsmith.rpc.tracking import Request, ask, dial_tracker, encode_message, read_message


@pytest.fixture(scope="module")
def tracker(lasting_farm):
    return lasting_farm.tracker()


@pytest.fixture
def link(tracker):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(dial_tracker(Endpoint(HOST, tracker.port)))


def test_the_highest_priority_goes_first_and_who_left_is_skipped(tracker, link):
    client, waiting = rpc.connect_tracker(HOST, tracker.port), []

    def await_pending(count):
        wait_until(lambda: client.summary()["queue_info"].get("a", {}).get("pending") == count)

    for priority in 1, 5, 9, 1, 5, -2:
        waiting.append(link())
        waiting[-1].write(encode_message([Request.DEVICE, "a", "", priority]))
        await_pending(len(waiting))
    waiting[2].close()
    await_pending(5)
    device = link()
    for number in range(6):
        assert ask(device, Request.OFFER, "a", (1, f"a:{number}"), None) == 0
    given = [read_message(waiting[at], 5, 999)[1][2] for at in (1, 4, 0, 3, 5)]
    assert given == [f"a:{number}" for number in range(5)]
    assert ask(device, Request.OPEN_OFFERS) == ["a:5"]
    device.close()
    wait_until(lambda: "a" not in client.summary()["queue_info"])


def test_a_device_whose_client_never_comes_is_offered_again(farm, tracker, link, libraries):
    farm.server("--key", "b", "--tracker", tracker.address, claim=0.5)
    _, (host, port, stale) = ask(link(), Request.DEVICE, "b", "", 1, timeout=30)
    wait_until(lambda: free_devices(tracker, "b"))
    for key in stale, "b":
        with pytest.raises(ConnectionError, match="has nothing for the key"):
            rpc.connect(host, port, key)
    with rpc.connect(f"tracker://{tracker.address}/b") as session:
        assert add_one_on(session, libraries) == [2, 3, 4]
        with pytest.raises(TimeoutError, match=r"had no free device 'b' for 0\.1 s"):
            rpc.connect_tracker(tracker.address).request("b", timeout=0.1)


def test_a_dead_device_is_passed_over(farm, tracker, link, libraries, deaf_port):
    assert ask(link(), Request.OFFER, "c", (deaf_port, "c:dead"), None) == 0
    farm.server("--key", "c", "--tracker", tracker.address)
    with rpc.connect_tracker(tracker.address).request("c", timeout=30) as session:
        assert add_one_on(session, libraries) == [2, 3, 4]


def test_nobody_stops_a_tracker_or_offers_a_host_that_it_does_not_allow(farm):
    tracker = farm.tracker(allow=[HOST])
    with dial_tracker(Endpoint(HOST, tracker.port)) as link:
        assert ask(link, Request.STOP, "tracker:0.5") == -1
        assert ask(link, Request.OFFER, "d", (1, "d:1"), "127.0.0.2") == -1
        assert ask(link, Request.OFFER, "d", (1, "d:2"), HOST) == 0
        assert ask(link, Request.OPEN_OFFERS) == ["d:2"]


def test_a_proxy_pairs_by_key_again_and_again(farm, libraries):
    proxy = farm.proxy()
    with pytest.raises(TimeoutError):
        rpc.connect(f"{proxy.address}/absent", timeout=0.1)
    server = farm.server("--key", "phone", "--proxy", proxy.address)
    for _ in range(2):
        with rpc.connect(HOST, proxy.port, key="phone", timeout=30) as session:
            assert add_one_on(session, libraries) == [2, 3, 4]
            session.upload(data := bytes(range(256)) * 40_000, "large")
            assert session.download("large") == data
        assert server.is_clean()


def test_a_proxy_refuses_a_key_that_is_waiting_already(farm):
    place, greeting = Endpoint(HOST, farm.proxy().port), Greeting("server", "twin")
    with dial(place, "proxy") as first, dial(place, "proxy") as second:
        with pytest.raises(TimeoutError):
            greet(first, greeting, 0.5)
        with pytest.raises(ConnectionError, match="another server with the key 'twin'"):
            greet(second, greeting, 30)


def test_what_tvms_c_server_says_and_needs(tracker, link):
    """It gives its port as text or no address at all, and reads only a whole `-timeout`."""
    for about in {"key": "server:e\x1b"}, {"key": "server:f", "addr": [None, "9090"]}:
        assert ask(link(), Request.DESCRIBE, about) == 0
    table = rpc.connect_tracker(tracker.address).text_summary()
    assert f"{HOST}:9090" in table and "'e\\x1b'" in table
    assert Greeting("client", "f", 2.5).encode().endswith(b"client:f -timeout=3")
