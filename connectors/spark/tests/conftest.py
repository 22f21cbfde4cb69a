"""The fixtures of tests/interop: a real broker for each test, and sessions of the official SDK."""

from interop.conftest import broker, connect, folder, programs

__all__ = ["broker", "connect", "folder", "programs"]
