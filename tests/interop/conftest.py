"""Fixtures: the programs under test, a broker for each test, and both kinds of client."""

import json
import subprocess
import tempfile
from pathlib import Path

import pytest

from certificates import Authority
from harness import Broker, RustPeer, Sdk
from tls_harness import TlsBroker

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def programs():
    """Builds the current sources. After `cargo test` this selection leaves nothing to compile."""
    command = ["cargo", "build", "--workspace", "--bin=tickspool", "--examples"]
    command.append("--message-format=json-render-diagnostics")
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    messages = map(json.loads, output.splitlines())
    return {message["target"]["name"]: Path(message["executable"]) for message in messages if message.get("executable")}


@pytest.fixture
def folder(programs):
    # The system's temporary folder may be in memory, which the broker refuses.
    scratch = programs["tickspool"].parents[1] / "tmp"
    scratch.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="interop-", dir=scratch) as folder:
        yield Path(folder)


@pytest.fixture
def broker(programs, folder):
    broker = Broker(programs["tickspool"], folder)
    try:
        broker.start()
        yield broker
        broker.stop()
    finally:
        broker.kill()


@pytest.fixture
def connect(broker, monkeypatch):
    """Makes sessions of the official SDK, and stops them before the broker."""
    # The SDK prefers this variable even to an explicit address.
    monkeypatch.delenv("BMQ_BROKER_URI", raising=False)
    sessions = []

    def connect(**options):
        sessions.append(Sdk(broker.address, **options))
        return sessions[-1]

    yield connect
    for sdk in sessions:
        sdk.session.stop()


@pytest.fixture
def rust(programs, broker):
    return RustPeer(programs["interop-peer"], broker.address)


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    """The authority that both ends of a TLS test trust."""
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="session")
def stranger(tmp_path_factory):
    """An authority that nobody trusts."""
    return Authority(tmp_path_factory.mktemp("stranger"))


@pytest.fixture
def tls_broker(programs, folder, authority):
    """A broker that is not yet started, so that a test can change its files first."""
    broker = TlsBroker(programs["tickspool"], folder, authority)
    try:
        yield broker
        if broker.process:
            broker.stop()
    finally:
        broker.kill()
        broker.stderr.close()
        print(broker.log())
