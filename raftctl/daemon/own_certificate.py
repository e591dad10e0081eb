"""The certificate that an operator gives for `--http`, in place of one from the cluster's CA."""

import os
import ssl
from pathlib import Path

from cryptography import x509

from statemachine.kernel.errors import Invalid
from transports.tls import Credential


def read(certificate: str, key: str) -> tuple[Credential, tuple[str, ...]]:
    """Return a certificate chain with its key, and its host names. Raises `Invalid` if it is unusable."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password=b"")
        credential = Path(certificate).read_bytes(), Path(key).read_bytes()
        extensions = x509.load_pem_x509_certificates(credential[0])[0].extensions
    except (OSError, ValueError) as error:
        cause = "they must be in PEM and belong together, and the key must have no passphrase"
        if isinstance(error, OSError) and not isinstance(error, ssl.SSLError):
            cause = str(error.strerror).lower()
        raise Invalid(f"cannot use the certificate {certificate} and the key {key}: {cause}") from None
    alternatives = (each.value for each in extensions if isinstance(each.value, x509.SubjectAlternativeName))
    return credential, tuple(name.lower() for each in alternatives for name in each.get_values_for_type(x509.DNSName))


def version(*paths: str) -> object:
    """Return a value that changes when one of the files is replaced or written to."""
    try:
        return [(status.st_ino, status.st_ctime_ns, status.st_size) for status in map(os.stat, paths)]
    except OSError:
        return None
