"""The address of a Nomad agent, as the `nomad` block and NOMAD_ADDR give it."""

from urllib.parse import urlsplit

from nomad_gpu.config.schema import TEXT, ValueKind
from nomad_gpu.text import hide_password

EXAMPLES = 'a URL such as "http://127.0.0.1:4646" or "unix:///run/nomad.sock"'


class AddressWithPassword(str):
    """An address that reads `http://user:***@host` wherever it is printed, logged or stored."""

    as_given: str


def as_given(address: str) -> str:
    """The address with its password, which is only for connecting."""
    return address.as_given if isinstance(address, AddressWithPassword) else address


def is_address(text: str) -> bool:
    try:
        url = urlsplit(text)
        if url.scheme == "unix":
            return url.path.startswith("/") and hide_password(url.path) == url.path
        # A password with a raw /, ? or # in it would be taken for a port and a path.
        is_cut = "@" in url.path + url.query + url.fragment
        is_http = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
        return is_http and not is_cut
    except ValueError:
        return False


def _address(raw: object) -> str:
    text = str(TEXT.convert(raw))
    if text and not is_address(text):
        raise ValueError
    if hide_password(text) == text:
        return text
    address = AddressWithPassword(hide_password(text))
    address.as_given = text
    return address


ADDRESS = ValueKind("string", EXAMPLES, _address)
