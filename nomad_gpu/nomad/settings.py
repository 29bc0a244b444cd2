"""An agent's address and credentials, from the `nomad` block and then the Nomad CLI's variables.

Nothing here puts a password or a token in a message, or in a URL that a message could quote.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from nomad_gpu.config import NomadAccess
from nomad_gpu.config.address import EXAMPLES, as_given, is_address
from nomad_gpu.errors import ConfigError
from nomad_gpu.text import hide_password, is_unicode, printable
from nomad_gpu.user_files import read_regular

DEFAULT_ADDRESS = "http://127.0.0.1:4646"
_LARGEST_TOKEN = 64 * 1024  # a workload identity is about 1 KiB
# What is typed or pasted with one: spaces, straight and curly quotes, and invisible marks.
_AROUND_A_TOKEN = " \t\r\n\"'`\u2018\u2019\u201c\u201d\u00a0\u200b\ufeff"


@dataclass(frozen=True)
class Endpoint:
    """A checked address, taken apart."""

    url: str  # what each request's path is added to
    socket: str  # the path of a unix socket, or nothing
    authorization: str = field(repr=False)  # the header for basic authentication, or nothing


@dataclass(frozen=True)
class Token:
    """A Nomad token. As text, it is what a message calls it, and never the secret."""

    secret: str = field(default="", repr=False)
    file: str = ""  # the one that it was read from, if any

    def __str__(self) -> str:
        if not self.file:
            return "the token"
        return f"the token in {self.file}" if self.secret else f"the empty token file {self.file}"


def variable(environ: Mapping[str, str], name: str) -> str:
    """The value of a variable that must be text, or nothing."""
    value = environ.get(name, "")
    if not is_unicode(value):
        raise ConfigError(f"{name} is not UTF-8 text", fix="set it again, in UTF-8")
    return value


def shown_address(address: str) -> str:
    """An address for messages and comparisons, without its user name and password."""
    if not is_address(address):
        return hide_password(address)
    url = urlsplit(address)
    return f"{url.scheme}://{_host_and_port(url)}{url.path}".rstrip("/")


def endpoint_of(access: NomadAccess, environ: Mapping[str, str]) -> Endpoint:
    address = as_given(access.address) or variable(environ, "NOMAD_ADDR") or DEFAULT_ADDRESS
    if not is_address(address):
        fix = f"it must be {EXAMPLES}"
        if "@" in address:
            fix += ", with any punctuation in its password percent-encoded"
        raise ConfigError(f'NOMAD_ADDR is "{hide_password(address)[:200]}"', fix=fix)
    url = urlsplit(address)
    authorization = login_of(url)
    if not authorization and (login := variable(environ, "NOMAD_HTTP_AUTH")):
        user, _, password = login.partition(":")
        authorization = _basic(user.encode(), password.encode())
    if url.scheme == "unix":
        return Endpoint("http://127.0.0.1", url.path, authorization)
    prefix = url.path.rstrip("/") if access.address else ""  # Nomad's CLI drops NOMAD_ADDR's path
    return Endpoint(f"{url.scheme}://{_host_and_port(url)}{prefix}", "", authorization)


def login_of(url: SplitResult) -> str:
    """The header value for the user name and password in a URL, or nothing."""
    if url.username is None:
        return ""
    return _basic(unquote_to_bytes(url.username), unquote_to_bytes(url.password or ""))


def read_token(access: NomadAccess, environ: Mapping[str, str]) -> Token:
    """The token as it is now. An empty one is no error, since a cluster may have no ACLs."""
    if access.token_file:
        data = read_regular(Path(access.token_file), _LARGEST_TOKEN)
        text = data.decode("utf-8-sig", "replace")
    else:
        text = variable(environ, "NOMAD_TOKEN")
    secret = as_secret(text)
    if secret is None:
        raise ConfigError(
            f"{access.token_file or 'NOMAD_TOKEN'} must hold only the token's Secret ID, in UTF-8",
            fix="`nomad acl token create` prints just that with -t '{{.SecretID}}'",
        )
    return Token(secret, printable(access.token_file))


def as_secret(text: str) -> str | None:
    """The Secret ID in what a person has typed or pasted, or None if it cannot be one."""
    secret = text.strip().strip(_AROUND_A_TOKEN)
    is_one_word = secret.isascii() and secret.isprintable() and " " not in secret
    return secret if is_one_word and len(secret) <= _LARGEST_TOKEN else None


def _host_and_port(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2]


def _basic(user: bytes, password: bytes) -> str:
    return "Basic " + base64.b64encode(user + b":" + password).decode()
