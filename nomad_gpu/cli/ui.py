"""The `ui` command, which serves a web page of the fleet's GPUs and the queue."""

import os
import re
import signal

import click

from nomad_gpu.cli.context import Context, pass_context
from nomad_gpu.cli.views.output import say, warn
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.acl import acls_are_on

_ADDRESS = re.compile(r"(?:\[(?P<ip6>[^\]\s]+)\]|(?P<name>[^:/\s]+)):(?P<port>[0-9]{1,5})")


def _address(ctx: click.Context, parameter: click.Parameter, text: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text.strip().removeprefix("http://").removesuffix("/"))
    if not match or int(match["port"]) > 65535:
        raise click.BadParameter("give a host and a port, as in 127.0.0.1:8080 or 0.0.0.0:4649")
    return match["ip6"] or match["name"], int(match["port"])


@click.command()
@click.option(
    "--listen",
    default="127.0.0.1:4649",
    show_default=True,
    callback=_address,
    metavar="HOST:PORT",
    help="Off loopback, each viewer needs a Nomad token of their own.",
)
@pass_context
def ui(context: Context, listen: tuple[str, int]) -> None:
    """Serve a web page of every GPU, the queue and the teams, until Ctrl-C. It changes nothing.

    It works wherever NOMAD_ADDR and NOMAD_TOKEN reach the cluster.

    \b
    Examples:
      nomad-gpu ui
      nomad-gpu ui --listen 0.0.0.0:4649
    """
    from nomad_gpu.ui.server import serve  # late, since --help loads every command

    http = context.viewer.without_waiting()
    try:
        acls_are_on(http)
    except NomadError as error:
        if not error.is_transient:
            raise
        warn(f"{error}; the page will keep trying")

    def announce(url: str, is_loopback: bool) -> None:
        say(f"Open {url} in a browser. Ctrl-C stops it.")
        if not is_loopback:
            say("Under ACLs, viewers send their tokens to it, so put a proxy with TLS in front.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    serve(http, *listen, announce)
    os._exit(0)  # or Python would wait for each node that is slow to give its hours
