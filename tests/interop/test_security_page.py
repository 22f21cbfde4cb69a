"""The commands and files of docs/security.md work as shown, but for their ports. It needs `stunnel` and `curl`."""

import collections
import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from harness import PATIENCE, Sdk, free_port, numbered
from tls_harness import wait_until

PAGE = (Path(__file__).parents[2] / "docs/security.md").read_text()


class Reader:
    """Types the page's blocks into a shell, each of which is found by some text that it has."""

    def __init__(self, program, folder):
        self.folder, self.ports, self.shells = folder, collections.defaultdict(free_port), []
        self.environment = {"PATH": f"{program.parent}:{os.environ['PATH']}"}

    def block(self, text):
        def of_each_node(match):
            return f"$(echo {' '.join(str(self.ports[match[1] + n]) for n in '123')} | cut -d' ' -f$n)"

        block = next(it for it in re.findall(r"^```\w+\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL) if text in it)
        block = re.sub(r"(?<=:)30\d{3}\b", lambda match: str(self.ports[match[0]]), block)
        return re.sub(r"(?<=:)(30\d\d)\$n", of_each_node, block)

    def save(self, name, text):
        (self.folder / name).write_text(self.block(text))

    def succeeds(self, text):
        command = ["bash", "-e", "-o", "pipefail", "-c", self.block("issue() {") + self.block(text)]
        with (self.folder / "output").open("ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            shell = subprocess.Popen(command, cwd=self.folder, env=self.environment, process_group=0, **streams)
        self.shells.append(shell)
        # The shell is not reaped yet, so no other process can get the number of its group.
        return os.waitid(os.P_PID, shell.pid, os.WEXITED | os.WNOWAIT).si_status == 0

    def output(self):
        return (self.folder / "output").read_text()

    def wait_for(self, text, count=1):
        wait_until(lambda: self.output().count(text) >= count, text)

    def end_background_jobs(self):
        for shell in self.shells:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.wait(PATIENCE)


@pytest.fixture
def reader(programs, folder):
    """A reader who has made the certificates and the configuration."""
    reader = Reader(programs["tickspool"], folder)
    try:
        assert reader.succeeds("-out ca.pem")
        assert reader.succeeds("issue operator")
        reader.save("tickspool.toml", 'listen = "off"')
        yield reader
    finally:
        reader.end_background_jobs()
        print(reader.output())


def test_the_page_locks_a_broker_that_the_stock_sdk_reaches_through_stunnel(reader, monkeypatch):
    assert shutil.which("stunnel"), "stunnel is not on the PATH; Debian has it in the package stunnel4"
    assert reader.succeeds("tickspool check")
    reader.wait_for("listening on tls://")
    assert reader.succeeds("user add auditor")
    assert "VOD.L 300 @ 101.25\n" in reader.output()
    assert reader.succeeds("curl")
    assert "tickspool_certificate_expiry_timestamp_seconds{" in reader.output()

    reader.save("stunnel.conf", "verifyChain")
    assert reader.succeeds("stunnel stunnel.conf")
    reader.wait_for("Configuration successful")
    wait_until(lambda: is_listening(reader.ports["30114"]), "stunnel to listen")
    monkeypatch.delenv("BMQ_BROKER_URI", raising=False)
    sdk, uri, messages = Sdk(f"127.0.0.1:{reader.ports['30114']}"), "bmq://local.priority/sdk", numbered(range(100))
    try:
        sdk.session.open_queue(uri, read=True, write=True)
        sdk.send(uri, messages)
        assert sdk.receive(len(messages)) == messages
    finally:
        sdk.session.stop()


def test_the_page_locks_a_cluster(reader):
    assert reader.succeeds("--node-id")
    reader.wait_for("listening on tls://", count=3)
    wait_until(lambda: reader.succeeds("cluster status"), "a healthy cluster")


def is_listening(port):
    with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
