import ssl

from cryptography import x509

from transports.certificates import Authority, certificate_fingerprint, identify, key_fingerprint, new_key, public_key
from transports.link import Identity


def test_a_certificate_names_its_holder_role_and_key():
    key = new_key()
    certificate = Authority.create("ours").issue(public_key(key), "node-1", "manager", ["127.0.0.1"])

    assert identify(ssl.PEM_cert_to_DER_cert(certificate.decode())) == Identity(
        "node-1", "manager", key_fingerprint(key)
    )


def test_a_certificate_lists_its_hosts_and_cannot_certify_others():
    pem = Authority.create("ours").issue(public_key(new_key()), "node-1", "manager", ["::1", "node.example"])
    extension = x509.load_pem_x509_certificate(pem).extensions.get_extension_for_class

    assert [str(name.value) for name in extension(x509.SubjectAlternativeName).value] == ["::1", "node.example"]
    assert not extension(x509.BasicConstraints).value.ca
    assert not extension(x509.KeyUsage).value.key_cert_sign


def test_the_authority_never_expires():
    assert x509.load_pem_x509_certificate(Authority.create("ours").certificate).not_valid_after_utc.year == 9999


def test_authorities_of_one_name_have_different_fingerprints():
    first, second = Authority.create("ours"), Authority.create("ours")

    assert certificate_fingerprint(first.certificate) != certificate_fingerprint(second.certificate)


def test_printing_an_authority_does_not_show_its_key():
    assert "PRIVATE KEY" not in f"{Authority.create('ours')}"
