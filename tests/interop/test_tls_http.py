"""Who may read each page of an HTTP listener that is not on loopback. The requests still come over loopback."""

import base64

import pytest

from harness import free_port
from tls_harness import run, wait_until

PASSWORD = "correct: horse"


def basic(user, password=PASSWORD):
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


@pytest.fixture
def exposed(tls_broker):
    tls_broker.http_address = f"0.0.0.0:{free_port()}"
    return tls_broker


def test_health_is_open_and_metrics_need_https_and_an_admin(exposed, authority):
    password = f'password = "{run(exposed.program, "hash-password", stdin=PASSWORD).stdout.strip()}"'
    users = [
        f'[access.users.operator]\n{password}\nadmin = ["*"]',
        f'[access.users.gateway]\n{password}\nread = ["*"]\nwrite = ["*"]\nadmin = ["priority"]',
        '[access.users.scraper]\nadmin = ["*"]',
    ]
    exposed.start(access="\n".join(users))
    wait_until(lambda: exposed.get("/readyz")[0] == 200, "the broker to be ready")
    anonymous = authority.client()
    scraper, gateway, nobody = (authority.client(authority.issue(name)) for name in ["scraper", "gateway", "nobody"])
    for path in ["/healthz", "/readyz"]:
        assert exposed.get(path) == exposed.get(path, anonymous) == (200, "ok\n")

    requests = {
        "an admin's password": (anonymous, basic("operator"), 200),
        "an admin's certificate": (scraper, None, 200),
        "in the clear": (None, None, 403),
        "an admin's password in the clear": (None, basic("operator"), 403),
        "no user": (anonymous, None, 401),
        "a wrong password": (anonymous, basic("operator", "wrong"), 401),
        "another user's password for a user that has none": (anonymous, basic("scraper"), 401),
        "an empty password for a user that has none": (anonymous, basic("scraper", ""), 401),
        "an unknown user's certificate": (nobody, None, 401),
        "the password of one domain's admin": (anonymous, basic("gateway"), 403),
        "the certificate of one domain's admin": (gateway, None, 403),
    }
    for request, (context, headers, expected) in requests.items():
        status, body = exposed.get("/metrics", context, headers)
        assert (status, "tickspool_cluster_healthy" in body) == (expected, expected == 200), request


def test_open_metrics_lets_anyone_read_them(exposed, authority):
    exposed.start("--open-metrics")
    for context in [None, authority.client()]:
        status, body = exposed.get("/metrics", context)
        assert status == 200
        assert "tickspool_cluster_healthy" in body
