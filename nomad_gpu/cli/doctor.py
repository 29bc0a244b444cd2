"""nomad-gpu doctor"""

from dataclasses import asdict

import click
from rich.text import Text

from nomad_gpu.cli.context import Node, json_option, pass_node
from nomad_gpu.cli.output import print_json, say, say_wrapped, wrapped
from nomad_gpu.ops.doctor import examine
from nomad_gpu.ops.doctor.check import Check, Result

_LABELS = {
    Result.OK: ("ok", "green"),
    Result.SKIP: ("skip", "dim"),
    Result.WARN: ("warn", "yellow"),
    Result.FAIL: ("FAIL", "bold red"),
}
_INDENT = 15


@click.command()
@json_option
@pass_node
def doctor(node: Node, as_json: bool) -> None:
    """Find out why Nomad does not show a GPU. Exits 1 if a check fails.

    It changes nothing, and works with or without a running agent.

    \b
    Example:
      nomad-gpu doctor
    """
    checks = []
    for check in examine(lambda: node.agent):
        checks.append(check)
        if not as_json:
            _show(check)
    passed = all(check.result is not Result.FAIL for check in checks)
    if as_json:
        described = [asdict(check) | {"result": check.result.value} for check in checks]
        print_json({"passed": passed, "checks": described})
    if not passed:
        raise SystemExit(1)


def _show(check: Check) -> None:
    label, style = _LABELS[check.result]
    first, *rest = wrapped(check.finding, _INDENT)
    say(Text.assemble((f"{label:<5}", style), f"{check.name:<10}", first.lstrip()))
    for line in rest:
        say(line)
    if check.fix:
        say_wrapped(f"Fix: {check.fix}", _INDENT, 5)
