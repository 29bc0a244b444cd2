"""The TLS settings, and an SSL context that trusts what Nomad's CLI trusts with the same ones."""

import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from urllib3.util import create_urllib3_context

from nomad_gpu.config import NomadAccess
from nomad_gpu.errors import ConfigError
from nomad_gpu.nomad.settings import variable
from nomad_gpu.user_files import read_regular

_TRUE = ("1", "t", "T", "true", "True", "TRUE")  # Nomad's CLI takes anything else as false
_LARGEST_FILE = 2 * 1024 * 1024  # a system's whole bundle is about 200 KiB
_MOST_FILES = 2000


@dataclass(frozen=True)
class Tls:
    """The settings, and their files' contents, so that two are equal until a file is renewed."""

    authorities: tuple[Path, ...]  # with none, the system's are trusted
    cert_file: Path | None
    key_file: Path | None
    server_name: str
    skip_verify: bool
    contents: Mapping[Path, bytes] = field(repr=False)  # it holds a private key


def read_tls(access: NomadAccess, environ: Mapping[str, str]) -> Tls:
    contents = {}
    if ca_file := access.ca_file or environ.get("NOMAD_CACERT"):
        contents = {Path(ca_file): read_regular(Path(ca_file), _LARGEST_FILE)}
    elif ca_path := environ.get("NOMAD_CAPATH"):
        contents = _certificates_under(Path(ca_path))
    authorities = tuple(contents)
    cert_name = access.cert_file or environ.get("NOMAD_CLIENT_CERT")
    key_name = access.key_file or environ.get("NOMAD_CLIENT_KEY")
    cert_file = Path(cert_name) if cert_name else None
    key_file = Path(key_name) if key_name else cert_file  # one file may hold both
    contents |= {file: read_regular(file, _LARGEST_FILE) for file in (cert_file, key_file) if file}
    server_name = access.tls_server_name or variable(environ, "NOMAD_TLS_SERVER_NAME")
    skip_verify = environ.get("NOMAD_SKIP_VERIFY") in _TRUE
    return Tls(authorities, cert_file, key_file, server_name, skip_verify, contents)


def _certificates_under(path: Path) -> dict[Path, bytes]:
    """Every file with a certificate, at any depth. OpenSSL itself would want hashed names."""
    found = list(islice(path.rglob("*"), _MOST_FILES + 1)) if path.is_dir() else [path]
    fix = "set it to a folder of PEM certificates"
    if len(found) > _MOST_FILES:
        raise ConfigError(f"NOMAD_CAPATH is {path}, which has over {_MOST_FILES} files", fix=fix)
    contents = {file: read_regular(file, _LARGEST_FILE) for file in found if not file.is_dir()}
    certificates = {file: data for file, data in contents.items() if b"BEGIN CERTIFICATE-" in data}
    if not certificates:
        raise ConfigError(f"NOMAD_CAPATH is {path}, which holds no certificate", fix=fix)
    return certificates


def context_for(tls: Tls) -> ssl.SSLContext:
    context = create_urllib3_context(
        cert_reqs=ssl.CERT_NONE if tls.skip_verify else ssl.CERT_REQUIRED
    )
    # Go trusts any certificate that it is given, an intermediate too, and needs no key usage in
    # a CA. Python's defaults refuse the first before 3.13, and the second from then on.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not tls.authorities:
        context.load_default_certs()
    for file in tls.authorities:
        try:
            context.load_verify_locations(file)
        except ssl.SSLError:
            cause = f"{file} is not a PEM certificate"
            raise ConfigError(cause, fix="give the file in the agent's tls.ca_file") from None
    if tls.cert_file and tls.key_file:
        _load_identity(context, tls.cert_file, tls.key_file, tls.contents)
    return context


def _load_identity(
    context: ssl.SSLContext, cert_file: Path, key_file: Path, contents: Mapping[Path, bytes]
) -> None:
    try:
        # Given no password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(cert_file, key_file, password="")
    except ssl.SSLError as error:
        fix = "give a PEM certificate and its own key, with no passphrase"
        if b"BEGIN CERTIFICATE-" not in contents[cert_file]:
            cause = f"{cert_file} is not a PEM certificate"
        elif b"PRIVATE KEY-" not in contents[key_file]:
            cause = f"{key_file} holds no PEM private key"
            fix = "name the key's file in nomad.key_file or NOMAD_CLIENT_KEY"
        elif b"ENCRYPTED" in contents[key_file]:
            cause = f"the key in {key_file} has a passphrase"
        else:
            reason = (error.reason or "one is damaged").lower().replace("_", " ")
            cause = f"cannot use {cert_file} with the key in {key_file}: {reason}"
        raise ConfigError(cause, fix=fix) from None
