import pytest
from text.tiny import Spy, make_library

from tensorsmith import text


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return make_library(tmp_path_factory.mktemp("text") / "tiny.so")


@pytest.fixture
def model(library):
    return text.load(library, threads=1)


@pytest.fixture
def spy(model):
    return Spy(model)
