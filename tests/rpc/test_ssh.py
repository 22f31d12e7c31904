"""Sessions through OpenSSH, whose keys and settings are all in a temporary folder."""

import getpass
import json
import os
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from rpc.farm import HOST, free_port, processes_in, wait_until
from rpc.samples import X, add_one_on, tensorsmith, write_model
from support import tool

import tensorsmith as ts
from tensorsmith import rpc

# The login prints something first, as many do.
SERVER = """
ListenAddress {host}:{port}
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/key.pub
AuthenticationMethods publickey
PermitUserRC no
PidFile none
StrictModes no
SetEnv TMPDIR={folder}/scratch HOME={folder} PATH={path}
ForceCommand echo Welcome; eval "$SSH_ORIGINAL_COMMAND"
"""
CLIENT = """
Host board
HostName {host}
Port {port}
Host MyBoard
HostName {host}
Port {port}
IgnoreUnknown UseKeychain
UseKeychain yes
RemoteCommand tmux attach
RequestTTY force
SessionType none
StdinNull yes
ForkAfterAuthentication yes
PermitLocalCommand yes
LocalCommand head -c 100
ControlMaster auto
ControlPath {folder}/scratch/master
Host *
BatchMode yes
IdentityFile {folder}/key
IdentitiesOnly yes
IdentityAgent none
GlobalKnownHostsFile none
UserKnownHostsFile {folder}/known_hosts
"""


def is_listening(port):
    with suppress(OSError), socket.create_connection((HOST, port), 5):
        return True
    return False


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    """The port of a board, and the folder that its sessions are in."""
    folder, port = tmp_path_factory.mktemp("ssh"), free_port()
    for name in "key", "host_key":
        options = ["-q", "-t", "ed25519", "-N", "", "-f", folder / name]
        subprocess.run([tool("ssh-keygen"), *options], check=True)
    (folder / "scratch").mkdir()
    (folder / "known_hosts").write_text(f"[{HOST}]:{port} {(folder / 'host_key.pub').read_text()}")
    # The interpreter that a virtual environment was made from has none of its packages.
    path = f"{Path(sys.base_prefix, 'bin')}:{os.defpath}"
    for name, text in {"sshd_config": SERVER, "config": CLIENT}.items():
        (folder / name).write_text(text.format(host=HOST, port=port, folder=folder, path=path))
    command = [tool("/usr/sbin/sshd"), "-D", "-e", "-f", str(folder / "sshd_config")]
    if os.getuid() == 0 and not os.path.isdir("/run/sshd"):
        # As root it wants that folder, so it gets a /run of its own.
        script = f"mount -t tmpfs none /run && mkdir /run/sshd && exec {shlex.join(command)}"
        command = [tool("unshare"), "--mount", "sh", "-c", script]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stderr=log) as sshd,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            wait_until(lambda: sshd.poll() is not None or is_listening(port))
            assert sshd.poll() is None, (folder / "log").read_text()
            patch.setenv("TENSORSMITH_SSH", shlex.join([tool("ssh"), "-F", str(folder / "config")]))
            yield port, folder / "scratch"
        finally:
            sshd.terminate()


def is_clean(scratch):
    return not any(scratch.iterdir()) and not processes_in(scratch)


def test_a_session_needs_nothing_installed_and_leaves_nothing(board, libraries):
    port, scratch = board
    with rpc.connect(f"ssh://{getpass.getuser()}@{HOST}:{port}") as session:
        assert session.target == ts.Target()
        assert add_one_on(session, libraries) == [2, 3, 4]
        session.upload(data := bytes(range(256)) * 20_000, "large")
        assert session.download("large") == data
        assert not is_clean(scratch)
    assert is_clean(scratch)


def test_a_host_entry_for_logging_in_and_a_python_at_home(board, monkeypatch):
    home = board[1].parent
    (home / "my c++ #1").mkdir()
    (home / "my c++ #1/python").symlink_to(os.path.realpath(sys.executable))
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TENSORSMITH_SSH", "ssh -F ~/config")
    with rpc.connect("ssh://MyBoard?python=~/my c++ #1/python", timeout=30) as session:
        assert session.target == ts.Target()
        (folder,) = board[1].iterdir()
        assert folder.stat().st_mode & 0o777 == 0o700
    assert is_clean(board[1])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "message"), [("crash", "crashed"), ("hang", "did not answer")])
def test_a_bad_kernel_leaves_nothing(board, libraries, name, message):
    with rpc.connect("ssh://board") as session:
        session.upload(libraries / "kernels.so")
        function = session.load_module("kernels.so")[name]
        arguments = function.complete([X, X.copy()])
        session.timeout = 1 if name == "hang" else 30
        with pytest.raises(ts.Error, match=message):
            function(*arguments)
    wait_until(lambda: is_clean(board[1]))


@pytest.mark.slow
def test_what_ssh_says_of_a_failure_is_passed_on(board, monkeypatch, deaf_port):
    for address, message in [
        ("ssh://no-such-user@board", "Permission denied"),
        (f"ssh://board:{deaf_port}", "Connection refused"),
        ("ssh://board?python=~/$(echo x)", r"/\$\(echo x\)"),
        ("ssh://board?python=/no/python", r"/no/python.*name its Python with \?python="),
    ]:
        with pytest.raises(ConnectionError, match=f"a server on board through ssh: .*{message}"):
            rpc.connect(address)
    monkeypatch.setenv("TENSORSMITH_SSH", "/no/ssh")
    with pytest.raises(ConnectionError, match="cannot run /no/ssh"):
        rpc.connect("ssh://board")


@pytest.mark.slow
def test_bench_compiles_for_the_board_and_times_there(board, tmp_path):
    model = write_model(tmp_path)
    options = ["--remote", "ssh://board", "--threads", 1, "--seconds", 0.05, "--json"]
    figures = json.loads(tensorsmith("bench", model, *options))
    assert figures["threads"] == 1 and figures["runs"] > 5
    assert 0 < figures["min_ms"] <= figures["median_ms"] < 50
    assert is_clean(board[1])
