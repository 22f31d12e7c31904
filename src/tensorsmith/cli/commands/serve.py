"""`tensorsmith serve`."""

from __future__ import annotations

from typing import Annotated

import typer

from tensorsmith.cli import text_flags
from tensorsmith.cli.common_flags import Threads
from tensorsmith.cli.display import printable


def command(
    library: text_flags.Library,
    host: Annotated[
        str, typer.Option(help="Any but a loopback address needs a key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    api_key: Annotated[
        str | None, typer.Option(envvar="TENSORSMITH_API_KEY", help="What clients must present.")
    ] = None,
    parallel: Annotated[int, typer.Option(min=1, help="Requests that generate at once.")] = 8,
    queue: Annotated[int, typer.Option(min=0, help="Requests that may wait.")] = 64,
    context: Annotated[
        int | None, typer.Option(help="The most tokens of a request.  [default: the model's]")
    ] = None,
    threads: Threads = None,
) -> None:
    """Serve a language model over OpenAI's protocol. A request's body may have 1 MiB."""
    from tensorsmith.text.server.access import listen
    from tensorsmith.text.server.app import Server

    with listen(host, port, api_key) as listener:
        model = text_flags.open_language_model(library, threads, context)
        server = Server(model, api_key, parallel, queue)
        address, port, *_ = listener.getsockname()
        address = f"[{address}]" if ":" in address else address
        print(f"serving {printable(model.name)} at http://{address}:{port}/v1", flush=True)
        server.run([listener])
