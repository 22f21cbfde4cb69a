"""A real broker, the official Python SDK and the Rust client, each behind a few calls."""

import contextlib
import itertools
import json
import os
import queue
import signal
import socket
import subprocess
from dataclasses import dataclass, field

import blazingmq

PATIENCE = 25.0
"""The seconds after which a wait counts as a hang."""

_PORT_OFFSETS = itertools.count()

ROOMY = {"messages": 2**32, "bytes": 2**40}


@dataclass
class Message:
    """A payload, and properties as {name: (type, value)}."""

    payload: bytes
    properties: dict = field(default_factory=dict)
    guid: bytes | None = field(default=None, compare=False)


class Broker:
    """A `tickspool serve` with the domains `priority`, `fanout` (apps `a` and `b`) and `broadcast`."""

    def __init__(self, program, folder):
        self.program, self.folder, self.process, self.flags = program, folder, None, []
        # This is a file for the broker's log, or None for the test's own standard error.
        self.stderr = None
        # The SDK connects only to an address that resolves back to a name, and on loopback only this is sure to.
        self.address = f"127.0.0.1:{free_port()}"
        self.http_address = f"127.0.0.1:{free_port()}"
        (folder / "domains").mkdir()
        self.define("priority")
        self.define("fanout", mode={"fanout": {"appIDs": ["a", "b"]}})
        self.define("broadcast", storage="inMemory", mode={"broadcast": {}}, consistency={"eventual": {}})

    def define(self, name, storage="fileBacked", queue_limits=ROOMY, **parameters):
        parameters = {
            "mode": {"priority": {}},
            "storage": {"config": {storage: {}}, "domainLimits": ROOMY, "queueLimits": queue_limits},
            "consistency": {"strong": {}},
            "messageTtl": 3600,
            **parameters,
        }
        file = {"definition": {"location": "local", "parameters": parameters}}
        (self.folder / "domains" / f"{name}.json").write_text(json.dumps(file))
        if self.process and self.process.poll() is None:
            reload = [self.program, "domain", "reload", name, "--yes", "--broker", self.address]
            subprocess.run(reload, check=True, stdout=subprocess.DEVNULL)

    def define_built_in(self):
        """A broker that has domain files lacks these two, which the examples use."""
        self.define("local.priority")
        self.define("local.feed", mode={"broadcast": {}}, retention={}, key="sym", lastValue=True)

    def start(self):
        command = [self.program, "serve", "--listen", self.address, "--journal-bytes", "256MiB"]
        command += ["--admin-listen", self.http_address, "--shutdown-timeout", "0s"]
        folders = ["--data-dir", self.folder / "data", "--domains", self.folder / "domains"]
        self.process = subprocess.Popen(command + folders + self.flags, stdout=subprocess.PIPE, stderr=self.stderr)
        line = self.process.stdout.readline().decode()
        assert line.startswith("listening on "), "the broker did not start"
        self.address = line.split()[-1]

    def stop(self):
        assert self._end(signal.SIGTERM) == 0

    def kill(self):
        if self.process:
            self._end(signal.SIGKILL)

    def _end(self, number):
        self.process.send_signal(number)
        status = self.process.wait(PATIENCE)
        self.process.stdout.close()
        return status


class Sdk:
    """A session of the official SDK, whose callbacks feed queues."""

    def __init__(self, address, **options):
        self.events, self.messages, self.acks = queue.Queue(), queue.Queue(), queue.Queue()
        self.session = blazingmq.Session(
            self.events.put,
            on_message=lambda message, _: self.messages.put(message),
            broker=f"tcp://{address}",
            timeout=PATIENCE,
            **options,
        )

    def reader(self, uri, **options):
        self.session.open_queue(uri, read=True, options=blazingmq.QueueOptions(**options))
        return self

    def writer(self, uri):
        self.session.open_queue(uri, write=True)
        return self

    def post(self, uri, message):
        values = {name: value for name, (_, value) in message.properties.items()}
        types = {name: blazingmq.PropertyType[kind] for name, (kind, _) in message.properties.items()}
        self.session.post(uri, message.payload, values, types, on_ack=self.acks.put)

    def ack(self):
        return self.acks.get(timeout=PATIENCE)

    def send(self, uri, messages):
        """Posts messages, all of which must be accepted, and returns their GUIDs."""
        for message in messages:
            self.post(uri, message)
        acks = [self.ack() for _ in messages]
        assert [ack.status for ack in acks] == [blazingmq.AckStatus.SUCCESS] * len(acks)
        return [ack.guid for ack in acks]

    def receive(self, count, confirm=True):
        received = []
        for _ in range(count):
            message = self.messages.get(timeout=PATIENCE)
            if confirm:
                self.session.confirm(message)
            types = message.property_types
            properties = {name: (types[name].name, value) for name, value in message.properties.items()}
            received.append(Message(message.data, properties, message.guid))
        return received

    def wait_for(self, kind):
        """Returns the kinds of session event up to the next of this kind."""
        seen = []
        while kind not in seen:
            seen.append(type(self.events.get(timeout=PATIENCE)))
        return seen


class RustPeer:
    """Runs `peer.rs`. After each call, `wire_bytes` is the size of its messages as they travelled."""

    def __init__(self, program, address):
        self.program, self.address, self.wire_bytes = program, address, 0

    def send(self, uri, messages, compression="none"):
        lines = [json.dumps({"payload": it.payload, "properties": it.properties}, default=list) for it in messages]
        return [message.guid for message in self._run(uri, "post", compression, "\n".join(lines))]

    def receive(self, uri, count):
        return self._run(uri, "consume", str(count), "")

    def _run(self, uri, action, argument, text):
        command = [self.program, self.address, uri, action, argument]
        output = subprocess.run(command, input=text.encode(), stdout=subprocess.PIPE, check=True).stdout
        *messages, self.wire_bytes = map(json.loads, output.splitlines())
        return [Message(bytes(it["payload"]), _properties(it["properties"]), bytes(it["guid"])) for it in messages]


def free_port():
    """A port below those that the kernel hands out, so that nothing else takes it during a restart."""
    for offset in itertools.islice(_PORT_OFFSETS, 100):
        port = 20_000 + (os.getpid() + offset) % 10_000
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def _properties(described):
    return {name: (kind, bytes(it) if isinstance(it, list) else it) for name, (kind, it) in described.items()}


def numbered(numbers):
    return [Message(str(number).encode()) for number in numbers]
