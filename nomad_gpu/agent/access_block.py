"""The `nomad` block that reaches an agent, worked out from that agent's own config."""

from ipaddress import ip_address

from nomad_gpu.agent.config import AgentConfig
from nomad_gpu.agent.hcl1_tokens import literal
from nomad_gpu.nomad.settings import DEFAULT_ADDRESS

_TOKEN_FILE = "/etc/nomad.d/nomad-gpu.token"


def access_block(agent: AgentConfig) -> list[str]:
    """The block's lines, or none where the defaults will do."""
    secure = agent.is_on("tls", "http")
    host, note = _host(str(agent.get("addresses", "http") or agent.get("bind_addr") or "0.0.0.0"))
    port = agent.get("ports", "http") or 4646
    settings = {"address": (f"{'https' if secure else 'http'}://{host}:{port}", note)}
    if agent.is_on("acl", "enabled"):
        settings["token_file"] = _TOKEN_FILE, "a token with the policy from `nomad-gpu policy`"
    if secure:
        keys = ["ca_file"]
        if agent.is_on("tls", "verify_https_client"):
            keys += ["cert_file", "key_file"]
        for key in keys:
            if path := agent.get("tls", key):
                settings[key] = str(path), "" if str(path).startswith("/") else "make this absolute"
        role = "server" if agent.is_on("server", "enabled") else "client"
        settings["tls_server_name"] = f"{role}.{agent.get('region') or 'global'}.nomad", ""
    if settings == {"address": (DEFAULT_ADDRESS, "")}:
        return []
    width = max(map(len, settings))
    lines = []
    for key, (value, note) in settings.items():
        line = f"  {key:<{width}} = {literal(value)}"
        lines.append(f"{line} # {note}" if note else line)
    return ["nomad {", *lines, "}"]


def _host(listening: str) -> tuple[str, str]:
    """The host at which to reach an agent that listens there, and a note if it is a guess."""
    words = listening.split()
    if "127.0.0.1" in words or "0.0.0.0" in words or "::" in words:
        return "127.0.0.1", ""
    try:
        address = ip_address(words[0])
    except (ValueError, IndexError):
        return "127.0.0.1", "replace this with the address that the agent listens on"
    return f"[{address}]" if address.version == 6 else str(address), ""
