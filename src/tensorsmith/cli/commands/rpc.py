"""`tensorsmith rpc`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from tensorsmith.cli.common_flags import AsJson, output_flag
from tensorsmith.cli.display import printable
from tensorsmith.common.files import replacing
from tensorsmith.rpc import connect_tracker, limits
from tensorsmith.rpc.addresses import LOOPBACK, SERVER_PORT, TRACKER_PORT, parse_endpoint
from tensorsmith.rpc.bundle import server_source
from tensorsmith.rpc.client.tracker_client import as_table, key_of
from tensorsmith.rpc.listening import Door, log_to_stderr
from tensorsmith.rpc.proxy import run_proxy
from tensorsmith.rpc.server.entry_point import HELP, run_server
from tensorsmith.rpc.tracker import run_tracker

app = typer.Typer(help="Serve devices to other machines.", no_args_is_help=True)

Host = Annotated[str, typer.Option(help=HELP["host"])]
Port = Annotated[int, typer.Option(help=HELP["port"])]
Allow = Annotated[list[str] | None, typer.Option(metavar="NETWORK", help=HELP["allow"])]
AllowUser = Annotated[list[str] | None, typer.Option(metavar="USER", help=HELP["allow_user"])]
TrackerAddress = Annotated[str | None, typer.Option(metavar="HOST:PORT", help=HELP["tracker"])]


@app.command()
def server(
    host: Host = LOOPBACK,
    port: Port = SERVER_PORT,
    allow: Allow = None,
    allow_user: AllowUser = None,
    key: Annotated[str, typer.Option(help=HELP["key"])] = "",
    tracker: TrackerAddress = None,
    proxy: Annotated[str | None, typer.Option(metavar="HOST:PORT", help=HELP["proxy"])] = None,
    timeout: Annotated[float, typer.Option(help=HELP["timeout"])] = limits.SESSION_SECONDS,
    output: Annotated[
        Path | None,
        output_flag("Write the server to one file, which needs only Python, and do not start it."),
    ] = None,
) -> None:
    """Run libraries on this machine for clients that connect."""
    if output is None:
        run_server(host, port, allow or (), allow_user or (), key, tracker, proxy, timeout)
    with replacing(output, mode=0o777) as file:
        file.write(server_source())
    print(printable(f"wrote {output}: run it with python3 and the options of this command"))


@app.command()
def tracker(
    host: Host = LOOPBACK,
    port: Port = TRACKER_PORT,
    allow: Allow = None,
    allow_user: AllowUser = None,
) -> None:
    """Share out devices among clients."""
    log_to_stderr()
    run_tracker(Door(host, port, allow or (), allow_user or ()))


@app.command()
def proxy(
    host: Host = LOOPBACK,
    port: Port = SERVER_PORT,
    allow: Allow = None,
    allow_user: AllowUser = None,
    tracker: TrackerAddress = None,
) -> None:
    """Join clients to devices that can only dial out."""
    log_to_stderr()
    place = None if tracker is None else parse_endpoint(tracker, TRACKER_PORT)
    run_proxy(Door(host, port, allow or (), allow_user or ()), place)


@app.command()
def status(
    host: Annotated[str, typer.Option(help="The tracker's host.")] = LOOPBACK,
    port: Annotated[int, typer.Option(help="The tracker's port.")] = TRACKER_PORT,
    tracker: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The tracker's host and port.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="List only the devices with this key.")] = None,
    as_json: AsJson = False,
) -> None:
    """List a tracker's devices, and the clients that wait for them."""
    found = connect_tracker(host, port) if tracker is None else connect_tracker(tracker)
    summary = found.summary()
    queues = {name: x for name, x in summary["queue_info"].items() if key in (None, name)}
    servers = [x for x in summary["server_info"] if key in (None, key_of(x))]
    summary = {"queue_info": queues, "server_info": servers}
    print(json.dumps(summary, indent=1) if as_json else as_table(summary))
