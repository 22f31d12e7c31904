"""Other users of the machine are not served. Only root can stand in for one."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from rpc.farm import HOST, wait_until
from support import tool

import tensorsmith as ts
from tensorsmith import rpc
from tensorsmith.rpc import users
from tensorsmith.rpc.greetings import Greeting
from tensorsmith.rpc.listening import Door
from tensorsmith.rpc.tracking import MAGIC as TRACKER_MAGIC

STRANGER = 54321
HELLO = Greeting("client", "").encode()
# Passing for another user takes privileges that a machine may not give.
pytestmark = [pytest.mark.hardware, pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")]


@contextmanager
def as_user(user):
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def connection_of(user, host, port):
    with as_user(user):
        connection = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    connection.settimeout(20)
    connection.connect((host, port))
    return connection


def is_answered(user, port, hello):
    with connection_of(user, HOST, port) as connection:
        try:
            connection.sendall(hello)
            return bool(connection.recv(4))
        except ConnectionError:
            return False


def is_let_in(door):
    if arrival := door.accept():
        arrival[0].close()
    return bool(arrival)


@pytest.mark.parametrize(
    ("host", "dialled"), [(HOST, HOST), (HOST, f"::ffff:{HOST}"), ("::1", "::1")]
)
@pytest.mark.parametrize("owner", [0, STRANGER])
def test_a_door_lets_in_only_its_own_user(host, dialled, owner):
    with as_user(owner):
        door = Door(host, 0)
    with door.socket:
        for user in 0, STRANGER, STRANGER + 1:
            with connection_of(user, dialled, door.endpoint.port):
                assert is_let_in(door) == (user == owner)


def test_a_closed_socket_does_not_pass_for_root_s():
    door = Door(HOST, 0)
    with door.socket:
        with connection_of(STRANGER, *door.endpoint) as connection:
            connection.sendall(HELLO)
        assert not is_let_in(door)


def test_a_system_that_names_no_owner_needs_everyone_trusted(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(users, "_TABLES", {4: tmp_path / "absent"})
    for names in [], ["all"]:
        door = Door(HOST, 0, users=names)
        with door.socket, connection_of(0, *door.endpoint):
            assert is_let_in(door) == bool(names)
    assert "use ssh://, or trust every user here with --allow-user all" in caplog.text
    with pytest.raises(ts.Error, match="cannot read --allow-user: there is no 'no one'"):
        Door(HOST, 0, users=["root, no one"])


def test_servers_trackers_and_proxies_refuse_a_stranger(farm):
    for service, hello in [
        (farm.one_file_server(), HELLO),
        (farm.server("--allow", HOST), HELLO),
        (farm.proxy(), HELLO),
        (farm.tracker(), TRACKER_MAGIC),
    ]:
        assert not is_answered(STRANGER, service.port, hello)
        assert f"--allow-user {STRANGER} would let in" in service.log.read_text()
        assert is_answered(0, service.port, hello)
        with as_user(STRANGER), pytest.raises(ConnectionError, match="--allow-user"):
            rpc.connect(service.address)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["server", "proxy", "tracker"])
def test_a_user_who_is_named_is_served(farm, command):
    service = farm.start(
        sys.executable, "-m", "tensorsmith", "rpc", command, "--port", 0, "--allow-user", STRANGER
    )
    hello = TRACKER_MAGIC if command == "tracker" else HELLO
    assert [is_answered(STRANGER + at, service.port, hello) for at in (0, 1)] == [True, False]


def test_a_server_takes_no_client_from_a_stranger_s_proxy(farm):
    with socket.create_server((HOST, 0)) as proxy:
        server = farm.server("--key", "pi", "--proxy", f"{HOST}:{proxy.getsockname()[1]}")
        proxy.settimeout(20)
        with as_user(STRANGER):
            connection, _ = proxy.accept()
        with connection:
            connection.sendall(Greeting("client", "pi").encode())
            wait_until(lambda: "belongs to another user" in server.log.read_text())
    assert "serving" not in server.log.read_text()


# Two networks that are joined only to each other. The first has the door.
NETWORKS = """
import ctypes, os, socket, subprocess, sys
from tensorsmith.rpc.listening import Door

def ip(*commands):
    for command in commands:
        subprocess.run([sys.argv[1], *command.split()], check=True)

def dial(user, host):
    os.seteuid(user)
    connection = socket.socket(doors[host].socket.family)
    os.seteuid(0)
    connection.connect(doors[host].endpoint)
    doors[host].socket.settimeout(20)
    print(int(bool(doors[host].accept())), end="")

first = os.open("/proc/self/ns/net", os.O_RDONLY)
ip("link set lo up", "link add one type veth peer name two", "link set one up")
ip("address add 10.0.0.1/24 dev one", "address add fd00::1/64 dev one nodad")
doors = {host: Door(host, 0, ["10.0.0.0/24", "fd00::/64"]) for host in ("10.0.0.1", "fd00::1")}
for host in doors:
    dial(0, host), dial(54321, host)

libc = ctypes.CDLL(None)
libc.unshare(0x40000000)
second = os.open("/proc/self/ns/net", os.O_RDONLY)
libc.setns(first, 0), ip(f"link set two netns /proc/{os.getpid()}/fd/{second}")
libc.setns(second, 0), ip("link set two up", "address add 10.0.0.2/24 dev two")
far = socket.create_connection(doors["10.0.0.1"].endpoint, 20)
libc.setns(first, 0)
print(int(bool(doors["10.0.0.1"].accept())))
"""


@pytest.mark.slow
def test_an_allowed_network_does_not_let_in_this_machine_s_strangers():
    command = [tool("unshare"), "--net", sys.executable, "-c", NETWORKS, tool("ip")]
    assert subprocess.check_output(command, text=True) == "10101\n"
