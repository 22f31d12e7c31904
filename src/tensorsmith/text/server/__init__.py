"""Serves a language model over OpenAI's protocol."""

from importlib.util import find_spec

from tensorsmith.common.errors import MissingPackageError

for _package in ("fastapi", "uvicorn"):
    if find_spec(_package) is None:
        raise MissingPackageError("serving", _package, extra="serve")
