"""The delivery modes."""

import asyncio
import signal
import sqlite3
import subprocess
import sys

import pytest

import tickspool
from harness import PATIENCE

URI = "bmq://priority/q"


def post(client, numbers):
    for number in numbers:
        client.post(URI, str(number))
    client.flush()


def left(client):
    with client.consume(URI) as consumer:
        return [int(consumer.receive(PATIENCE).payload) for _ in range(consumer.extent.pending)]


def test_at_most_once_takes_only_what_it_hands_over(client):
    post(client, range(5))
    with client.at_most_once(URI) as consumer:
        message = next(consumer)
        with pytest.raises(tickspool.InvalidError, match="mode confirms"):
            message.confirm()
        # A timeout that ends while a confirm is under way must not lose its message.
        taken = [message, *consumer.receive_batch(2, timeout=0)]
        assert consumer.close() == []
    assert [int(it.payload) for it in taken] + left(client) == list(range(5))


@pytest.mark.parametrize("duplicates_max", [0, 100])
def test_at_least_once_confirms_what_was_handled_and_rejects_what_raised(broker, client, duplicates_max):
    broker.define("priority", redeliveryDelayMs=0)
    post(client, range(4))
    with pytest.raises(ZeroDivisionError), client.at_least_once(URI, duplicates_max=duplicates_max) as consumer:
        for message in consumer:
            _ = 1 / (2 - int(message.payload))
    with client.at_least_once(URI, duplicates_max=duplicates_max) as consumer:
        message = next(consumer)
    assert (message.payload, message.failed_attempts, left(client)) == (b"2", 1, [3])


CRASHING = """
import os, signal, sqlite3, sys, tickspool
address, file, uri, step = sys.argv[1:]
def die(at):
    if at == step:
        os.kill(os.getpid(), signal.SIGKILL)
class Log(tickspool.SqliteLog):
    def commit(self, record):
        die("before")
        super().commit(record)
        die("after")
database = sqlite3.connect(file)
for batch in tickspool.connect(address).exactly_once(uri, Log(database), messages_max=3):
    database.executemany("insert into seen values (?)", [[int(it.payload)] for it in batch.messages])
    batch.acknowledge()
    die("confirming")
"""


def test_exactly_once_survives_a_kill_at_each_step(broker, client):
    post(client, range(20))
    database = sqlite3.connect(broker.folder / "effects.db")
    database.execute("create table seen (number)")
    for step in "after", "before", "confirming", "after":
        command = [sys.executable, "-c", CRASHING, broker.address, broker.folder / "effects.db", URI, step]
        assert subprocess.run(command, timeout=PATIENCE).returncode == -signal.SIGKILL

    def seen():
        return [number for (number,) in database.execute("select number from seen order by rowid")]

    with client.exactly_once(URI, tickspool.SqliteLog(database)) as consumer:
        dropped = next(consumer)
        database.execute("insert into seen values (-1)")
        while len(set(seen()) - {-1}) < 20:
            batch = next(consumer)
            database.executemany("insert into seen values (?)", [[int(it.payload)] for it in batch.messages])
            batch.acknowledge()
        for stale in dropped, batch:
            with pytest.raises(tickspool.InvalidError, match="acknowledged or rolled back"):
                stale.acknowledge()
    assert (seen(), left(client)) == (list(range(20)), [])
    with pytest.raises(tickspool.LogError, match="belongs to bmq://priority/q"):
        client.exactly_once("bmq://priority/other", tickspool.SqliteLog(database))
    with pytest.raises(tickspool.InvalidError, match="commits each statement"):
        tickspool.SqliteLog(sqlite3.connect(":memory:", isolation_level=None))


def test_exactly_once_awaits_an_async_log_and_stops_after_a_commit_in_doubt(broker, client):
    class Log:
        def __init__(self):
            self.record, self.rows, self.effects = None, [], []

        async def load(self):
            return self.record

        async def commit(self, record):
            await asyncio.sleep(0)
            self.record, self.rows, self.effects = record, self.rows + self.effects, []
            if len(self.rows) == 2:
                raise OSError("the answer was lost")

        async def rollback(self):
            self.effects = []

    async def run(log):
        async with await tickspool.aio.connect(broker.address) as client:
            consumer = await client.exactly_once(URI, log, messages_max=1)
            while len(log.rows) < 5:
                batch = await anext(consumer)
                log.effects += [int(it.payload) for it in batch.messages]
                try:
                    await batch.acknowledge()
                except OSError:
                    with pytest.raises(tickspool.LogError, match="open the consumer again"):
                        await anext(consumer)
                    return

    post(client, range(5))
    log = Log()
    asyncio.run(run(log))
    asyncio.run(run(log))
    assert (log.rows, left(client)) == (list(range(5)), [])


def test_a_checkpointed_state_goes_on_from_its_last_checkpoint(broker, client):
    def stream(job="sum/1", initial=0):
        return client.checkpointed(URI, broker.folder / "sum", job=job, initial=initial, batch_interval=0)

    def add(total, messages):
        return total + sum(int(message.payload) for message in messages)

    post(client, [1, 2])
    with stream() as summing:
        while summing.state < 3:
            assert summing.process(add, PATIENCE)
        assert not summing.process(add, 0.01)
    post(client, [4])
    with pytest.raises(ZeroDivisionError), stream() as summing:
        summing.process(lambda total, messages: 1 / 0)
    with pytest.raises(tickspool.LogError, match=r"cannot pickle the state.*generator"), stream() as summing:
        summing.process(lambda total, messages: (it for it in messages))
    with stream() as summing:
        assert (summing.state, summing.process(add), summing.state) == (3, True, 7)
    assert left(client) == []
    with pytest.raises(tickspool.LogError, match="other processing steps"):
        stream(job="sum/2")
