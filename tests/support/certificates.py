"""Certificate authorities of the kinds that people make with openssl and Vault."""

import datetime
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

NAMES = ("server.global.nomad", "client.global.nomad")
_PEM = serialization.Encoding.PEM


class Certificate:
    """A key and its certificate, which has no key usage, as with openssl's defaults.

    With no `names` it is a CA.
    """

    def __init__(self, subject, issuer=None, names=(), days=2):
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.subject = x509.Name.from_rfc4514_string(f"CN={subject}")
        issuer = issuer or self
        now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            issuer.subject,
            self.subject,
            self.key.public_key(),
            x509.random_serial_number(),
            now - 2 * day,
            now + days * day,
        )
        if names:
            entries = [
                x509.IPAddress(ip_address(name)) if name[0].isdigit() else x509.DNSName(name)
                for name in names
            ]
            builder = builder.add_extension(x509.SubjectAlternativeName(entries), critical=False)
        else:
            builder = builder.add_extension(x509.BasicConstraints(True, None), critical=True)
        self.pem = builder.sign(issuer.key, hashes.SHA256()).public_bytes(_PEM)

    def write(self, path, passphrase=b""):
        """Writes the certificate, and its key beside it. Returns both paths."""
        lock = serialization.NoEncryption()
        if passphrase:
            lock = serialization.BestAvailableEncryption(passphrase)
        key_path = path.with_suffix(".key")
        path.write_bytes(self.pem)
        key_path.write_bytes(self.key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, lock))
        return str(path), str(key_path)
