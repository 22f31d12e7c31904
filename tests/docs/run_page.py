"""`run_page.py PAGE PORT` runs a page's samples in order, in the current folder.

Its Python shares one scope. Every remote device is the server at PORT on this machine.
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import typer.main
from docs.pages import PAGES, ROOT, samples
from docs.stand_ins import FILES, PROGRAMS, VARIABLES

import tensorsmith as ts
from tensorsmith.cli.main import app


def localised(code, port):
    code = re.sub(r"\b(ssh|tcp|tracker)://[^\s\"')]+", f"127.0.0.1:{port}", code)
    code = re.sub(r"(--remote|--cluster)[ =]\S+", rf"\1 127.0.0.1:{port}", code)
    code = re.sub(r"(connect\w*)\([^)]*", rf'\1("127.0.0.1", {port}', code)
    return re.sub(r"(budget[ =]\"?)\d+[smh]", r"\g<1>1s", code)


def run_command(line):
    program, *words = shlex.split(line, comments=True)
    if program == "tensorsmith" and words[0] == "rpc":
        # These serve until they are killed, as in tests/rpc. Here their options are only parsed.
        typer.main.get_command(app).commands["rpc"].commands[words[1]].make_context(
            "rpc", words[2:]
        )
    elif program == "tensorsmith" and words[0] in ("chat", "serve"):  # as in tests/text
        typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:])
    elif program == "tensorsmith":
        assert not app(words, standalone_mode=False)
    elif program == "python" and words[0].startswith(("benchmarks/", "tests/")):
        assert (ROOT / words[0]).is_file()  # They take minutes.
    else:
        shell(line)


def shell(line):
    python = shlex.quote(sys.executable)
    functions = f'python() {{ {python} "$@"; }}; tensorsmith() {{ python -m tensorsmith "$@"; }}'
    subprocess.run(f"{functions}; {line}", shell=True, check=True)


def main(page, port):
    # Short samples leave out the usual imports.
    scope = {"Path": Path, "json": json, "np": np, "ts": ts}
    for language, code, line in samples(page):
        print(f"{PAGES[page]}:{line}: {code.splitlines()[0]}", file=sys.stderr)
        for name in set(re.findall(r"[\w.-]+", code)) & FILES.keys():
            if not Path(name).exists():
                FILES[name](name)
        code = localised(code, port)
        if language == "python":
            for text, variables in VARIABLES.get(page, {}).items():
                scope |= variables() if text in code else {}
            exec(compile("\n" * (line - 1) + code, PAGES[page], "exec"), scope)
        elif language == "sh":
            run_command(code)
        else:
            name, program, command = PROGRAMS[page, language]
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(program.replace("SAMPLE", code))
            shell(command)


if __name__ == "__main__":
    main(*sys.argv[1:])
