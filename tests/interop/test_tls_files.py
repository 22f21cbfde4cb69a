"""Certificate files as tools and editors write them, and as they change under a running broker."""

import codecs
import re
import shutil
import ssl

import pytest

from certificates import Authority, openssl
from harness import Sdk, numbered
from tls_harness import URI, Tunnel, run, wait_until

SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-8-mark": lambda text: text.encode("utf-8-sig"),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}


def assert_serves(broker, identity):
    broker.start()
    assert broker.presented() == identity.der


def expiries(broker):
    """The metric's value for each certificate of the broker's own file."""
    pattern = r'^tickspool_certificate_expiry_timestamp_seconds\{file="[^"]*tls\.crt".*\} (\S+)$'
    return [float(value) for value in re.findall(pattern, broker.get("/metrics")[1], re.MULTILINE)]


@pytest.mark.parametrize(
    ("command", "first_label"),
    [
        ("genrsa -traditional 2048", "RSA PRIVATE KEY"),
        ("genpkey -algorithm RSA", "PRIVATE KEY"),
        ("ecparam -name prime256v1 -genkey", "EC PARAMETERS"),
        ("ecparam -name secp384r1 -genkey -noout", "EC PRIVATE KEY"),
        ("genpkey -algorithm ed25519", "PRIVATE KEY"),
    ],
)
def test_each_kind_of_key_serves(tls_broker, authority, command, first_label):
    identity = authority.issue("broker", key=command.split())
    assert identity.key.read_text().startswith(f"-----BEGIN {first_label}-----")
    tls_broker.install(identity)
    assert_serves(tls_broker, identity)


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_from_windows_serve(tls_broker, authority, form):
    for path in [tls_broker.certificate, tls_broker.key, tls_broker.client_ca]:
        path.write_bytes(SAVED_AS[form](path.read_text()))
    assert_serves(tls_broker, authority.broker)


def test_one_file_out_of_a_pkcs12_bundle_serves_as_both_certificate_and_key(tls_broker, authority):
    bundle = openssl("pkcs12", "-export", "-in", tls_broker.certificate, "-inkey", tls_broker.key, "-passout", "pass:")
    both = openssl("pkcs12", "-noenc", "-passin", "pass:", stdin=bundle)
    assert both.startswith(b"Bag Attributes")
    tls_broker.certificate.write_bytes(both)
    tls_broker.key = tls_broker.certificate
    assert_serves(tls_broker, authority.broker)


def test_both_ends_can_have_a_chain_with_an_intermediate_authority(tls_broker, authority, tmp_path):
    intermediate = Authority(tmp_path, parent=authority)
    own, gateway = intermediate.broker, intermediate.issue("gateway")
    for path in [own.certificate, gateway.certificate]:
        path.write_text(path.read_text() + intermediate.certificate.read_text())
    tls_broker.install(own)
    tls_broker.start(access='[access.users.gateway]\nwrite = ["*"]\n')
    with Tunnel(tls_broker.tls_port, client=authority.client(gateway)) as tunnel:
        posted = run(tls_broker.program, "post", URI, "--broker", tunnel.address, stdin="hello\n")
    assert posted.returncode == 0, posted.stderr
    assert len(expiries(tls_broker)) == 2


@pytest.mark.parametrize(
    ("role", "command", "cause"),
    [
        ("key", "pkey -aes128 -passout pass:secret", "the key is encrypted"),
        ("key", "ec -aes128 -passout pass:secret", "the key is encrypted"),
        ("key", "pkey -outform DER", "DER or PKCS#12"),
        ("key", "ecparam -name prime256v1 -genkey", "the key does not match"),
        ("key", "pkey -pubout", "no line -----BEGIN PRIVATE KEY-----"),
        ("certificate", "x509 -outform DER", "DER or PKCS#12"),
        ("client_ca", "x509 -outform DER", "DER or PKCS#12"),
    ],
)
def test_a_file_that_cannot_serve_is_refused_with_its_name_and_the_cause(tls_broker, role, command, cause):
    path = getattr(tls_broker, role)
    path.write_bytes(openssl(*command.split(), stdin=path.read_bytes()))
    flags = ["--listen", "off", "--admin-listen", "127.0.0.1:0", "--data-dir", tls_broker.folder / "data"]
    served = run(tls_broker.program, "serve", *flags, *tls_broker.tls_flags())
    assert served.returncode == 1
    assert f'cannot use "{path}"' in served.stderr
    assert cause in served.stderr


def test_a_renewed_certificate_serves_new_connections_and_an_open_one_carries_on(tls_broker, authority, monkeypatch):
    monkeypatch.delenv("BMQ_BROKER_URI", raising=False)
    tls_broker.start()
    assert expiries(tls_broker) == [authority.broker.expiry]
    with Tunnel(tls_broker.tls_port, client=authority.client()) as tunnel:
        sdk = Sdk(tunnel.address)
        try:
            sdk.writer(URI)
            renewed = authority.issue("broker", days=(-1, 200))
            tls_broker.install(renewed)
            tls_broker.wait_for_line("CERTIFICATE_RELOADED")
            assert tls_broker.presented() == renewed.der
            assert expiries(tls_broker) == [renewed.expiry]
            sdk.send(URI, numbered(range(3)))
        finally:
            sdk.session.stop()
    assert tunnel.connection_count == 1


def test_bad_files_behind_a_swapped_link_leave_the_old_in_force_until_good_ones_come(tls_broker, authority, stranger):
    def swap(version, certificate, key, client_ca):
        """Replaces all the files at once, as Kubernetes does in a mounted secret."""
        folder = tls_broker.folder / version
        folder.mkdir()
        for name, source in {"tls.crt": certificate, "tls.key": key, "ca.crt": client_ca}.items():
            shutil.copy(source, folder / name)
        (tls_broker.folder / "next").symlink_to(version)
        (tls_broker.folder / "next").replace(tls_broker.folder / "current")

    old, new, gateway = authority.broker, authority.issue("broker", days=(-1, 200)), authority.issue("gateway")
    swap("first", old.certificate, old.key, authority.certificate)
    for path in [tls_broker.certificate, tls_broker.key, tls_broker.client_ca]:
        path.unlink()
        path.symlink_to(f"current/{path.name}")
    tls_broker.start()

    swap("mismatched", new.certificate, old.key, authority.certificate)
    tls_broker.wait_for_line("CERTIFICATE_REFUSED", "the key does not match")
    assert (tls_broker.presented(), expiries(tls_broker)) == (old.der, [old.expiry])

    swap("good", new.certificate, new.key, stranger.certificate)
    wait_until(lambda: expiries(tls_broker) == [new.expiry], "the new expiry")
    assert tls_broker.presented() == new.der
    with tls_broker.shake_hands(authority.client(gateway)) as link, pytest.raises(ssl.SSLError, match="UNKNOWN_CA"):
        link.recv(1)
