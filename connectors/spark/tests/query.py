"""A stand-in for Spark, whose JVM is too slow to start for each case."""

import pickle
import time

import pytest
from pyspark.sql.datasource import CaseInsensitiveDict

from harness import PATIENCE
from pyspark_tickspool import DefaultSource, TickspoolError

URI = "bmq://ticks/q"


def source_with(**options):
    return DefaultSource(CaseInsensitiveDict({name: str(value) for name, value in options.items()}))


def sent(partition):
    """What an executor gets."""
    return pickle.loads(pickle.dumps(partition))


class Query:
    """Makes the calls that Spark makes, in its order, and keeps its checkpoint and its sink."""

    def __init__(self, broker):
        self.options = {"queue": URI, "broker": broker.address, "maxMessagesPerBatch": 5}
        self.reader, self.offsets, self.batches = None, [], []

    def restart(self, **options):
        self.close()
        self.options |= options
        source = source_with(**self.options)
        self.reader = source.streamReader(source.schema())
        return self

    def close(self):
        if self.reader:
            self.reader.stop()

    def plan(self, commit=True, limit=None):
        """Returns whether there is a new batch."""
        start = self.offsets[-1] if self.offsets else self.reader.initialOffset()
        end = self.reader.latestOffset(start, limit or self.reader.getDefaultReadLimit())
        if end != start:
            if self.offsets and commit:
                self.reader.commit(start)
            self.offsets.append(end)
        return end != start

    def fetch(self):
        """The rows of the last batch that was planned."""
        start, end = [self.reader.initialOffset(), *self.offsets][-2:]
        partitions = self.reader.partitions(start, end)
        return [
            row for partition in partitions for rows in self.reader.read(sent(partition)) for row in rows.to_pylist()
        ]

    def step(self):
        is_due = len(self.batches) < len(self.offsets) or self.plan()
        if is_due:
            self.batches.append(self.fetch())
        return is_due

    def run_until(self, is_done):
        deadline = time.monotonic() + PATIENCE
        while not is_done():
            assert time.monotonic() < deadline, f"stuck after {self.numbers}"
            if not self.step():
                time.sleep(0.01)

    def read(self, total):
        self.run_until(lambda: len(self.rows) >= total)
        return self.numbers

    def settle(self):
        """Runs until the empty batch that follows the last messages."""
        self.run_until(lambda: self.batches and not self.batches[-1])

    def begin_batch(self, **how):
        """Plans a batch that has rows, and leaves it unfinished. Returns those."""
        deadline = time.monotonic() + PATIENCE
        while not (self.plan(**how) and (rows := self.fetch())):
            assert time.monotonic() < deadline
            self.batches += [[]] * (len(self.offsets) - len(self.batches))
        return rows

    def fails(self, text):
        with pytest.raises(TickspoolError, match=text):
            self.run_until(lambda: False)

    @property
    def rows(self):
        return [row for batch in self.batches for row in batch]

    @property
    def numbers(self):
        return [int(row["payload"]) for row in self.rows]
