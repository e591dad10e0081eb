"""The cluster's certificate authority (CA), and helpers for keys, certificates and signatures.

All keys are ECDSA P-256. Functions take and return keys and certificates as PEM, unless they say otherwise. A
certificate's common name is its holder's name, and its organizational unit is the holder's role.
"""

import contextlib
import datetime
import hashlib
from collections.abc import Iterable
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from transports.address import as_ip
from transports.link import Identity

_LIFETIME = datetime.timedelta(days=365)
_CLOCK_SKEW = datetime.timedelta(days=1)
_NEVER = datetime.datetime(9999, 12, 31, 23, 59, 59, tzinfo=datetime.UTC)  # RFC 5280, 4.1.2.5


def new_key() -> bytes:
    """Generate a private key."""
    return _dump_key(ec.generate_private_key(ec.SECP256R1()))


def read_key(content: bytes) -> bytes:
    """Return the private key in a file's content, as normalised PEM. Raises `ValueError` if there is none."""
    return _dump_key(_load_key(content))


def public_key(key: bytes) -> bytes:
    """Return the public key of a private key."""
    public = _load_key(key).public_key()
    return public.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def key_fingerprint(key: bytes) -> str:
    """Return the SHA-256 fingerprint of a private key's public key, in hexadecimal."""
    return _fingerprint(_load_key(key).public_key())


def public_key_fingerprint(public: bytes) -> str:
    return _fingerprint(_load_public_key(public))


def sign(key: bytes, message: bytes) -> bytes:
    return _load_key(key).sign(message, ec.ECDSA(hashes.SHA256()))


def is_signed(public: bytes, message: bytes, signature: bytes) -> bool:
    """Return whether `signature` is a valid signature of `message` under the public key `public`."""
    try:
        _load_public_key(public).verify(signature, message, ec.ECDSA(hashes.SHA256()))
    except (InvalidSignature, ValueError):
        return False
    return True


def certificate_fingerprint(certificate: bytes) -> bytes:
    return x509.load_pem_x509_certificate(certificate).fingerprint(hashes.SHA256())


def identify(der: bytes) -> Identity:
    """Return the identity in a DER certificate, without verifying it. Raises `ValueError` if it cannot be parsed."""
    try:
        return _identity(x509.load_der_x509_certificate(der))
    except (UnsupportedAlgorithm, x509.InvalidVersion) as error:
        raise ValueError(str(error)) from None


def holder_of(content: bytes) -> str:
    """Return the name in the certificate in a file's content, unverified. Raises `ValueError` if there is none."""
    try:
        return _identity(x509.load_pem_x509_certificate(content)).name
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise ValueError("it does not hold a certificate") from None


class Certificate(NamedTuple):
    """A parsed certificate whose signature by the cluster's CA has been verified. It may have expired."""

    pem: bytes
    identity: Identity
    hosts: frozenset[str]
    begins: datetime.datetime
    expires: datetime.datetime

    @classmethod
    def read(cls, content: bytes, authority: bytes) -> Self:
        """Parse the certificate in a file's content. Raises `ValueError` unless a CA in `authority` issued it."""
        try:
            found = x509.load_pem_x509_certificate(content)
        except (ValueError, x509.InvalidVersion):
            raise ValueError("it does not hold a certificate") from None
        if not _is_issued_by(found, authority):
            raise ValueError("it does not chain to the cluster's CA")
        names = [each.value for each in found.extensions if isinstance(each.value, x509.SubjectAlternativeName)]
        hosts = frozenset(str(name.value) for group in names for name in group)
        pem = found.public_bytes(serialization.Encoding.PEM)
        return cls(pem, _identity(found), hosts, found.not_valid_before_utc, found.not_valid_after_utc)


def is_issued_by(der: bytes, authority: bytes) -> bool:
    """Return whether a DER certificate that TLS has accepted was issued by a CA in `authority`."""
    return _is_issued_by(x509.load_der_x509_certificate(der), authority)


def self_signed(key: bytes) -> bytes:
    """Return a self-signed certificate for `key`. TLS needs a certificate even to prove only that a key is held."""
    signer, name = _load_key(key), x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "stranger")])
    builder = _certificate_builder(name, name, signer.public_key(), _NEVER, is_authority=False)
    return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


class Authority(NamedTuple):
    """The cluster's certificate authority: its certificate and private key. `repr` shows neither."""

    certificate: bytes
    key: bytes

    def __repr__(self) -> str:
        return "Authority(...)"

    @classmethod
    def create(cls, cluster: str) -> Self:
        """Generate a new CA, which never expires, for the cluster with this ID."""
        pem = new_key()
        key = _load_key(pem)
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"raftctl cluster {cluster}")])
        certificate = _certificate_builder(name, name, key.public_key(), _NEVER, is_authority=True).sign(
            key, hashes.SHA256()
        )
        return cls(certificate.public_bytes(serialization.Encoding.PEM), pem)

    def issue(
        self, public_key: bytes, name: str, role: str, hosts: Iterable[str] = (), *, lasting: bool = False
    ) -> bytes:
        """Issue a certificate for `public_key`, with this name and role.

        With `hosts`, it is a node's certificate: valid for both servers and clients, and for a year unless `lasting` is
        set. Without hosts, it is a client's certificate. That never expires, because nothing could renew it, and is
        revoked by its key's fingerprint.
        """
        signer, key = _load_key(self.key), _load_public_key(public_key)
        subject = x509.Name(
            [x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role), x509.NameAttribute(NameOID.COMMON_NAME, name)]
        )
        issuer = x509.load_pem_x509_certificate(self.certificate).subject
        names = [x509.IPAddress(ip) if (ip := as_ip(host)) else x509.DNSName(host) for host in hosts]
        expiry = datetime.datetime.now(datetime.UTC) + _LIFETIME if names and not lasting else _NEVER
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH] + [ExtendedKeyUsageOID.SERVER_AUTH] * bool(names)
        builder = (
            _certificate_builder(subject, issuer, key, expiry, is_authority=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        )
        if names:
            builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _certificate_builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePublicKey,
    expiry: datetime.datetime,
    *,
    is_authority: bool,
) -> x509.CertificateBuilder:
    """Start a certificate with the key identifier, key usage and critical constraints that Python 3.13 requires."""
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.datetime.now(datetime.UTC) - _CLOCK_SKEW)
        .not_valid_after(expiry)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _is_issued_by(certificate: x509.Certificate, authorities: bytes) -> bool:
    for authority in x509.load_pem_x509_certificates(authorities):
        with contextlib.suppress(ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
            certificate.verify_directly_issued_by(authority)
            return True
    return False


def _identity(certificate: x509.Certificate) -> Identity:
    subject = {attribute.oid: str(attribute.value) for attribute in certificate.subject}
    return Identity(
        name=subject.get(NameOID.COMMON_NAME, ""),
        role=subject.get(NameOID.ORGANIZATIONAL_UNIT_NAME, ""),
        key=_fingerprint(certificate.public_key()),
    )


def _load_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    with contextlib.suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_private_key(pem, password=None), ec.EllipticCurvePrivateKey):
            return key
    raise ValueError("it does not hold an elliptic-curve key")


def _load_public_key(pem: bytes) -> ec.EllipticCurvePublicKey:
    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_public_key(pem), ec.EllipticCurvePublicKey):
            return key
    raise ValueError("not an elliptic-curve key")


def _dump_key(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _fingerprint(key: CertificatePublicKeyTypes) -> str:
    der = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(der).hexdigest()
