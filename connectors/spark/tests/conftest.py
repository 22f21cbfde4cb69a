"""The fixtures of tests/interop: a real broker for each test, and sessions of the official SDK."""

from interop.conftest import authority, broker, connect, folder, programs, tls_broker

__all__ = ["authority", "broker", "connect", "folder", "programs", "tls_broker"]
