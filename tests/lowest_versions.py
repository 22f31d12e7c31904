"""Prints a pin for each dependency that is not installed at the lowest version that we declare."""

import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

_PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
_FOR_DEVELOPERS = ("test", "bench")
# These take gigabytes or pin other packages, so the tests have the lowest release that is declared.
FRAMEWORKS = {"torch": "torch", "tensorflow": "tensorflow-cpu", "transformers": "transformers"}


def lowest():
    """By name. A dependency without a lower bound is an error."""
    extras = _PROJECT["optional-dependencies"]
    optional = (line for name in extras if name not in _FOR_DEVELOPERS for line in extras[name])
    found = {}
    for requirement in map(Requirement, (*_PROJECT["dependencies"], *optional)):
        if requirement.name == _PROJECT["name"]:
            continue  # another extra
        (bound,) = (one.version for one in requirement.specifier if one.operator == ">=")
        found[requirement.name] = Version(bound)
    return found


if __name__ == "__main__":
    for name, bound in lowest().items():
        if name not in FRAMEWORKS and Version(version(name)) != bound:
            print(f"{name}=={bound}")
