import socket

import pytest
from rpc.farm import HOST, Farm
from rpc.samples import kernels, selection

import tensorsmith as ts


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    kernels().export_library(folder / "kernels.so")
    model = ts.compile(selection())
    model.export_library(folder / "model.so")
    model.export_library(folder / "apart.so", params=folder / "apart.params")
    return folder


@pytest.fixture
def deaf_port():
    """A port that is ours, and refuses connections."""
    with socket.socket() as holder:
        holder.bind((HOST, 0))
        yield holder.getsockname()[1]


@pytest.fixture
def farm(tmp_path):
    with Farm(tmp_path) as farm:
        yield farm


@pytest.fixture(scope="module")
def lasting_farm(tmp_path_factory):
    with Farm(tmp_path_factory.mktemp("farm")) as farm:
        yield farm
