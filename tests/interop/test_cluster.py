"""The official SDK, on a cluster whose nodes die, halt and lose their disks."""

import json
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from blazingmq import AckStatus, session_events

from harness import PATIENCE, Broker, Message, Sdk, free_port, numbered

# Each lies on its own partition, and each node leads one of those at first.
URIS = [f"bmq://fanout/q{number}" for number in range(3)]


@pytest.fixture
def nodes(programs, monkeypatch):
    monkeypatch.delenv("BMQ_BROKER_URI", raising=False)
    scratch = programs["tickspool"].parents[1] / "tmp"
    scratch.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="interop-", dir=scratch) as folder:
        secret = Path(folder, "secret")
        secret.write_text("what only these nodes know")
        peers = [f"--peer={number}=127.0.0.1:{free_port()}" for number in (1, 2, 3)]
        nodes = [Broker(programs["tickspool"], Path(tempfile.mkdtemp(dir=folder))) for _ in peers]
        try:
            for number, node in enumerate(nodes, 1):
                node.flags = [f"--node-id={number}", f"--cluster-secret-file={secret}", "--partitions=3", *peers]
                node.start()
            wait_for_health(nodes)
            yield nodes
        finally:
            for node in nodes:
                node.kill()


def wait_for_health(nodes):
    deadline = time.monotonic() + PATIENCE
    for node in nodes:
        command = [node.program, "cluster", "status", "--json", "--broker", node.address]
        while not json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)["healthy"]:
            assert time.monotonic() < deadline, "the cluster has not become healthy"
            time.sleep(0.05)


def kill(node):
    node.kill()
    return node.start


def freeze(node):
    node.process.send_signal(signal.SIGSTOP)
    return lambda: node.process.send_signal(signal.SIGCONT)


def wipe(node):
    node.kill()
    shutil.rmtree(node.folder / "data")
    return node.start


def post(sdk, numbers):
    for message in numbered(numbers):
        for uri in URIS:
            sdk.post(uri, message)


def read(sdk, app):
    for uri in URIS:
        sdk.reader(f"{uri}?id={app}")


def take_through(sdk, last):
    """Confirms messages until each queue has given `last`, and returns each one's payloads."""
    payloads = {uri: [] for uri in URIS}
    while not all(last in taken[-1:] for taken in payloads.values()):
        message = sdk.messages.get(timeout=PATIENCE)
        sdk.session.confirm(message)
        payloads[message.queue_uri.split("?")[0]].append(message.data)
    return list(payloads.values())


@pytest.mark.parametrize("fault", [kill, freeze, wipe])
def test_a_client_of_another_node_sees_only_a_pause_as_each_node_fails_in_turn(nodes, fault):
    expected = []
    for turn, victim in enumerate(nodes):
        sdk = Sdk(nodes[turn - 1].address)
        try:
            read(sdk, "a")
            for uri in URIS:
                sdk.writer(uri)
            numbers = range(turn * 1000, turn * 1000 + 1000)
            # The fault finds these at every stage: unsent, forwarded, replicated, ACKed and delivered.
            post(sdk, numbers[:700])
            recover = fault(victim)
            post(sdk, numbers[700:])
            assert [sdk.ack().status for _ in range(3000)] == [AckStatus.SUCCESS] * 3000

            payloads = [message.payload for message in numbered(numbers)]
            for taken in take_through(sdk, payloads[-1]):
                assert [payload for payload in dict.fromkeys(taken) if payload not in expected] == payloads
            expected += payloads
            assert session_events.ConnectionLost not in map(type, list(sdk.events.queue))
        finally:
            sdk.session.stop()
        recover()
        wait_for_health(nodes)

    sdk = Sdk(nodes[0].address)
    try:
        for uri in URIS:
            sdk.writer(uri).send(uri, [Message(b"marker")])
        read(sdk, "b")
        assert take_through(sdk, b"marker") == [[*expected, b"marker"]] * 3
    finally:
        sdk.session.stop()
