"""A real Spark and a real broker. One test does it all, since each start of the JVM is slow."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyspark
import pytest

import tickspool

URI = "bmq://ticks/q"
FEED = "bmq://local.feed/q"
TOTAL = 100_000


class Driver:
    """Runs `driver.py`, with its JVM and its reader, as one process group."""

    def __init__(self, broker):
        # In a home without pyspark.zip, workers load the installed package and need not compile it at each start.
        home = broker.folder / "spark"
        if not home.exists():
            home.mkdir()
            for name in ("bin", "jars"):
                (home / name).symlink_to(Path(pyspark.__file__).with_name(name))
        settings = {"SPARK_HOME": home, "SPARK_LOCAL_DIRS": home, "SPARK_LOCAL_IP": "127.0.0.1"}
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("driver.py"), broker.address],
            cwd=broker.folder,
            env=os.environ | settings | {"PYSPARK_PYTHON": sys.executable},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,
        )

    def call(self, *command):
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process, contextlib.suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)


class Checkpoint:
    def __init__(self, folder):
        self.folder = folder

    def last(self, log):
        return max((int(file.name) for file in (self.folder / log).glob("[0-9]*")), default=-1)

    def committed(self, batches_ago=0):
        """The number of messages that are done."""
        batch = self.last("commits") - batches_ago
        if batch < 0:
            return 0
        return json.loads((self.folder / "offsets" / str(batch)).read_text().splitlines()[-1])["messages"]

    def is_in_a_batch(self):
        return self.last("offsets") > self.last("commits")


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, "the query is stuck"
        time.sleep(0.02)


def freeze_in_a_batch(driver, checkpoint):
    driver.signal(signal.SIGSTOP)
    time.sleep(0.1)
    if checkpoint.is_in_a_batch():
        return True
    driver.signal(signal.SIGCONT)
    return False


@pytest.mark.timeout(600)
def test_the_sink_has_each_message_once_though_driver_and_broker_are_killed(broker, connect):
    broker.define("ticks", exposeSequence=True)
    broker.define_built_in()
    checkpoint = Checkpoint(broker.folder / "ticks" / "checkpoint")
    guids = []

    def post(count, uri=URI):
        with tickspool.connect(broker.address) as client:
            numbers = range(len(guids), len(guids) + count)
            acks = [client.post(uri, b"tick %d" % number, properties={"n": number}) for number in numbers]
            guids.extend(ack.wait().guid for ack in acks)

    def expected():
        return [[number + 1, f"tick {number}", number, guid.hex()] for number, guid in enumerate(guids)]

    with Driver(broker) as driver:
        post(TOTAL)
        driver.call("start", URI, "ticks")
        wait_for(lambda: checkpoint.committed() >= TOTAL // 5)
        wait_for(lambda: freeze_in_a_batch(driver, checkpoint))
    assert checkpoint.is_in_a_batch()
    before = checkpoint.committed()

    with Driver(broker) as driver:
        driver.call("start", URI, "ticks")
        wait_for(lambda: checkpoint.committed() >= before + TOTAL // 10)
        broker.kill()
        assert checkpoint.committed() < TOTAL * 3 // 4
        broker.start()
        # An empty batch follows the last messages.
        wait_for(lambda: checkpoint.committed(batches_ago=1) >= TOTAL)
        driver.call("stop")

        # The idle stream has confirmed everything, so a new message is the first that the queue has.
        post(10)
        other = connect().reader(URI)
        assert other.receive(1, confirm=False)[0].guid == guids[TOTAL]
        other.session.stop()

        assert driver.call("drain", URI, "ticks") is None
        # This is several batches' worth, which `once` must take in one.
        post(25_000)
        assert driver.call("drain", URI, "ticks", "once") is None
        assert driver.call("read", "ticks") == expected()

        assert f"the checkpoint belongs to {URI}" in driver.call("drain", "bmq://ticks/other", "ticks")
        damaged = checkpoint.folder / "offsets" / str(checkpoint.last("offsets"))
        damaged.write_text("")
        assert f"offsets/{damaged.name}" in driver.call("drain", URI, "ticks")
        shutil.rmtree(checkpoint.folder)
        assert "an earlier one has read" in driver.call("drain", URI, "ticks")

        guids.clear()
        post(15_000, FEED)
        assert driver.call("drain", FEED, "feed") is None
        assert driver.call("read", "feed") == expected()
        assert driver.call("count", FEED, 101) == 14_900
