"""The fixtures of tests/interop, and a client of the real broker that they start."""

import pytest

import tickspool
from interop.conftest import authority, broker, connect, folder, programs, tls_broker

__all__ = ["authority", "broker", "client", "connect", "folder", "programs", "tls_broker"]


@pytest.fixture
def client(broker):
    broker.define_built_in()
    with tickspool.connect(broker.address) as client:
        yield client
