"""The cache is private, and touches only what it made."""

import errno
import os
import subprocess
import sys

import pytest

import tensorsmith as ts
from tensorsmith.common.errors import ToolchainError
from tensorsmith.compiler.codegen import cache
from tensorsmith.compiler.codegen.cache import Cache, content_key, scratch_folder


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSMITH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def store(text):
    with scratch_folder() as folder:
        (folder / "file").write_text(text)
        Cache().store(key := content_key(text), folder / "file")
    return key


def open_to_others(root):
    return {path for path in [root, *root.rglob("*")] if path.stat().st_mode & 0o077}


def open_up(root):
    for path in [root, *root.rglob("*")]:
        path.chmod(0o755 if path.is_dir() else 0o644)


def test_only_the_owner_may_read_a_new_cache_or_an_old_one(root):
    store("weights")
    assert not open_to_others(root)
    open_up(root)
    store("other weights")
    assert not open_to_others(root)


def test_the_users_files_are_left_as_they_are(root, monkeypatch):
    old = root / "build" / store("weights")
    names = (
        "scratch/old/notes",
        "scratch/tmpab12cd34/a",
        "build/app",
        f"build/{'0' * 64}",
        "zig/a.c",
    )
    for path in map(root.joinpath, names):
        path.parent.mkdir(exist_ok=True)
        path.write_text("the user's")
    open_up(root)
    theirs = open_to_others(root) - {old}
    for path in theirs:
        os.utime(path, (0, 0))
    store("other weights")
    assert open_to_others(root) == theirs
    monkeypatch.setattr(cache, "_CAPACITY", 0)
    Cache().trim()
    assert {root, *root.rglob("*")} == theirs


def test_another_users_entry_is_not_used(root, tmp_path, monkeypatch):
    key = store("code")
    assert Cache().fetch(key, tmp_path / "copy")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not Cache().fetch(key, tmp_path / "copy")


def test_what_a_killed_build_left_is_swept(root):
    script = (
        "from tensorsmith.compiler.codegen.cache import scratch_folder\n"
        "with scratch_folder() as folder: (folder / 'data.o').touch(), print(), input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script], **pipes) as build:
        build.stdout.readline()
        key = store("weights")
        assert len(list(root.glob("scratch/*/data.o"))) == 1
        build.kill()
    (root / "build" / f".{key[:48]}.0123456789ab.partial").write_text("half")
    store("weights")
    Cache().trim()
    assert [path.name for path in root.glob("*/*")] == [key]


@pytest.mark.parametrize(
    "failure",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        ToolchainError("`zig ld.lld` failed with status 1: No space left on device"),
    ],
)
def test_a_full_disk_names_its_folder(root, failure):
    with pytest.raises(ts.Error, match=f"{root}/scratch: no space left"), scratch_folder():
        raise failure
