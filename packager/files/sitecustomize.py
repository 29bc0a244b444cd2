"""Has the bundled Python trust this machine's certificate authorities.

The bundled OpenSSL does not know where a distribution keeps them, and the bundle has none of its
own. Python loads this module as it starts.
"""

import os

_SYSTEM_FILES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian and Ubuntu
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # RHEL, Fedora and Amazon Linux
    "/etc/ssl/ca-bundle.pem",  # SUSE
)

for _file in _SYSTEM_FILES:
    if os.access(_file, os.R_OK):
        os.environ.setdefault("SSL_CERT_FILE", _file)
        break
