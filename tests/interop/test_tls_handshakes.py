"""OpenSSL as a client of the broker, and as a server for our client."""

import contextlib
import select
import ssl
import subprocess
import time

import pytest

from harness import PATIENCE
from tls_harness import URI, Tunnel, run

GATEWAY = '[access.users.gateway]\nread = ["*"]\nwrite = ["*"]\n'
# Some of these lines fill several TLS records, and the last fills more than either end buffers.
LINES = "".join(f"{size}:{'x' * size}\n" for size in [1, 16_383, 16_384, 40_000, 1 << 20])
EXPIRED = (-30, -1)


def assert_round_trip(program, *flags):
    posted = run(program, "post", URI, *flags, stdin=LINES)
    assert posted.returncode == 0, posted.stderr
    consumed = run(program, "consume", URI, "--count", str(LINES.count("\n")), *flags)
    assert consumed.returncode == 0, consumed.stderr
    assert consumed.stdout == LINES


def refusal(program, *flags):
    posted = run(program, "post", URI, *flags, stdin="refused\n")
    assert posted.returncode == 1
    return posted.stderr


def test_the_broker_speaks_tls_1_3_and_says_why_it_refuses_1_2(tls_broker, authority):
    tls_broker.start()
    with tls_broker.shake_hands() as connection:
        assert connection.version() == "TLSv1.3"
    with Tunnel(tls_broker.tls_port, client=authority.client()) as tunnel:
        assert_round_trip(tls_broker.program, "--broker", tunnel.address)

    old = authority.client()
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(ssl.SSLError, match="ALERT_PROTOCOL_VERSION"):
        tls_broker.shake_hands(old)
    tls_broker.wait_for_line("TLS_HANDSHAKE_FAILED", "127.0.0.1", "it lacks TLS 1.3")


def test_the_first_key_that_a_client_offers_is_taken(tls_broker):
    tls_broker.start()
    command = ["openssl", "s_client", "-connect", f"127.0.0.1:{tls_broker.tls_port}", "-msg"]
    for groups in ["X25519:P-256:P-384", "P-256:X25519:P-384"]:
        shown = subprocess.run(
            [*command, "-groups", groups], input=b"", capture_output=True, timeout=PATIENCE, check=False
        )
        assert b"Finished" in shown.stdout, shown.stderr
        assert shown.stdout.count(b", ClientHello") == 1


def test_a_client_certificate_is_the_user_that_it_names(tls_broker, authority):
    tls_broker.start(access=GATEWAY)
    for identity in [authority.issue("gateway"), authority.issue(None, "subjectAltName=DNS:gateway,DNS:other")]:
        with Tunnel(tls_broker.tls_port, client=authority.client(identity)) as tunnel:
            assert_round_trip(tls_broker.program, "--broker", tunnel.address)

    with Tunnel(tls_broker.tls_port, client=authority.client()) as tunnel:
        assert "no write right" in refusal(tls_broker.program, "--broker", tunnel.address)
    # The common name counts before a DNS name.
    nobody = authority.issue("nobody", "subjectAltName=DNS:gateway")
    with Tunnel(tls_broker.tls_port, client=authority.client(nobody)) as tunnel:
        assert 'the user "nobody", which does not exist' in refusal(tls_broker.program, "--broker", tunnel.address)


def test_both_ends_learn_why_a_client_certificate_is_refused(tls_broker, authority, stranger):
    tls_broker.start(access=GATEWAY)
    for identity, alert, cause in [
        (authority.issue("gateway", days=EXPIRED), "CERTIFICATE_EXPIRED", "has expired"),
        (authority.issue("gateway", days=(1, 30)), "CERTIFICATE_EXPIRED", "is not valid yet"),
        (stranger.issue("gateway"), "UNKNOWN_CA", "is signed by an unknown authority"),
        (authority.issue("gateway", "extendedKeyUsage=serverAuth"), "UNSUPPORTED_CERTIFICATE", "extendedKeyUsage"),
    ]:
        # In TLS 1.3 the client's handshake ends before the server has judged its certificate.
        with tls_broker.shake_hands(authority.client(identity)) as link, pytest.raises(ssl.SSLError, match=alert):
            link.recv(1)
        tls_broker.wait_for_line("TLS_HANDSHAKE_FAILED", "its certificate", cause)


def test_the_broker_logs_why_a_client_refuses_its_certificate(tls_broker, authority, stranger):
    tls_broker.install(authority.issue("broker", days=EXPIRED))
    tls_broker.start()
    tls_broker.wait_for_line("CERTIFICATE_EXPIRING", "expired at")
    for context, name, cause in [
        (authority.client(), "localhost", "our certificate has expired"),
        (authority.client(), "other.test", "a wrong name"),
        (stranger.client(), "localhost", "our certificate is signed by an unknown authority"),
    ]:
        with pytest.raises(ssl.SSLCertVerificationError):
            tls_broker.shake_hands(context, name)
        tls_broker.wait_for_line("TLS_HANDSHAKE_FAILED", cause)


def test_stalled_and_trickled_handshakes_are_cut_off_and_keep_nobody_out(tls_broker, authority):
    tls_broker.start()
    outgoing = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        authority.client().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="localhost").do_handshake()
    hello = outgoing.read()

    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(tls_broker.dial()) for _ in range(300)]
        tls_broker.wait_for_line("TLS handshakes at once, so the oldest are ended")
        stalled, trickled = stack.enter_context(tls_broker.dial()), stack.enter_context(tls_broker.dial())
        stalled.sendall(hello)
        address = f"tls://127.0.0.1:{tls_broker.tls_port}"
        assert_round_trip(tls_broker.program, "--broker", address, "--tls-ca", authority.certificate)

        # Bytes keep coming, so only a limit on the whole handshake can end this one.
        poll, deadline, rest = select.poll(), time.monotonic() + PATIENCE, iter(hello)
        poll.register(trickled, select.POLLIN)
        while not poll.poll(200):
            assert time.monotonic() < deadline, "the trickled handshake goes on"
            trickled.sendall(bytes([next(rest)]))
        for connection in [trickled, stalled, *silent]:
            with contextlib.suppress(ConnectionResetError):
                while connection.recv(4096):
                    pass
    tls_broker.wait_for_line("TLS_HANDSHAKE_FAILED", "the limit is 5s for a handshake")


def test_our_client_works_with_an_openssl_server_that_requires_its_certificate(broker, authority):
    server, gateway = authority.server(authority.broker), authority.issue("gateway")
    server.verify_mode = ssl.CERT_REQUIRED
    with Tunnel(broker.address.split(":")[1], server=server) as tunnel:
        flags = ["--broker", f"tls://{tunnel.address}", "--tls-ca", authority.certificate]
        assert_round_trip(broker.program, *flags, "--tls-cert", gateway.certificate, "--tls-key", gateway.key)


def test_our_client_says_why_it_refuses_an_openssl_server(broker, authority, stranger):
    for identity, cause in [
        (authority.issue("broker", days=EXPIRED), "has expired"),
        (authority.issue("127.0.0.1", "subjectAltName=DNS:other.test"), "wrong name"),
        (stranger.broker, "signed by an unknown authority"),
    ]:
        with Tunnel(broker.address.split(":")[1], server=authority.server(identity)) as tunnel:
            flags = ["--broker", f"tls://{tunnel.address}", "--tls-ca", authority.certificate]
            assert cause in refusal(broker.program, *flags)
        assert tunnel.connection_count == 0
