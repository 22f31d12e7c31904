"""`python -m tensorsmith.compat script.py [arguments]`."""

from __future__ import annotations

import os
import runpy
import sys

from tensorsmith.common.errors import Error
from tensorsmith.common.files import open_file
from tensorsmith.compat import install

_USAGE = """usage: python -m tensorsmith.compat SCRIPT [ARGUMENT ...]

Runs a Python script in which `import tvm` gives tensorsmith."""


def main() -> None:
    if sys.argv[1:2] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    if len(sys.argv) < 2:
        sys.exit(_USAGE)
    del sys.argv[0]
    try:
        open_file(script := sys.argv[0]).close()
        install()
    except Error as error:
        sys.exit(f"error: {error}")
    # As `python script.py` does, put the script's folder where `-m` put the current one.
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
