"""The name that a running Nomad agent gives its node, found without its API."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path

from nomad_gpu.agent.config import read_agent_config
from nomad_gpu.errors import ConfigError


def node_name_of(agent_pid: int) -> str:
    """The agent's -node flag, the `name` in its config or the host's name. Empty if unreadable."""
    process = Path(f"/proc/{agent_pid}")
    try:
        words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
        paths = [process / "cwd" / each for each in _values_of("config", words)]
        flagged = _values_of("node", words)[-1:]
        name = "".join(flagged) or read_agent_config(paths).get("name") or socket.gethostname()
    except (OSError, ConfigError):
        return ""
    return name.encode(errors="replace").decode()


def _values_of(flag: str, words: Sequence[str]) -> list[str]:
    """Each value of a flag, which has one dash or two, and then `=` or a space."""
    values = []
    for word, following in zip(words, [*words[1:], ""], strict=True):
        name, equals, value = word.partition("=")
        if name in (f"-{flag}", f"--{flag}"):
            values.append(value if equals else following)
    return values
