"""Cuts a feed into ranges of sequence numbers, which the executors read for themselves."""

import time
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

import pyarrow as pa
from pyspark.sql.datasource import InputPartition

import tickspool
from tickspool import Position

from . import _rows
from ._errors import TickspoolError
from ._offset import FeedOffset, Json
from ._options import Options

BATCH_MESSAGES_DEFAULT = 1_000_000

PARTITION_MESSAGES = 250_000

IDLE_PAUSE_SECONDS = 0.1
"""Spark asks an idle source again at once, and each question costs the broker a write."""


class Range(InputPartition):
    """The messages from `first` to `last`, of a batch that ends at the position `end`."""

    def __init__(self, options: Options, first: int, last: int, end: Position) -> None:
        super().__init__((first, last))
        self._options, self._end = options, end

    def read(self) -> Iterator[pa.RecordBatch]:
        (first, last), options = self.value, self._options
        with options.connect() as client:
            try:
                # The same numbers in a feed that was made anew are other messages, or have yet to come.
                client.extent(options.queue, self._end)
            except tickspool.DataError as error:
                return options.report_loss(error)
            while first <= last:
                try:
                    table = client.replay(
                        options.queue, start=first, until=last, subscription=options.subscription, as_map=True
                    )
                except tickspool.DataError as error:
                    options.report_loss(error)
                    oldest = _after(client.extent(options.queue)).sequence + 1
                    if oldest <= first:
                        raise
                    first = oldest
                else:
                    yield from _rows.batches_of(table)
                    return


class Feed:
    def __init__(self, options: Options, end: int | None = None) -> None:
        """`end` is the sequence number at which the query ends, if it does."""
        self._options, self._end, self._client = options, end, options.connect()
        self.batch_messages_max = options.batch_messages_max or BATCH_MESSAGES_DEFAULT

    def latest(self, start: Json, messages_max: int | None) -> Json:
        """`None` asks for all that there is."""
        options, first = self._options, 0
        if FeedOffset.is_in(start):
            offset = FeedOffset.parse(start, options.queue)
            try:
                extent = self._client.extent(options.queue, Position(offset.epoch, offset.sequence))
            except tickspool.DataError as error:
                options.report_loss(error)
                extent = self._client.extent(options.queue, keep=True)
                first = _after(extent).sequence + 1
        else:
            extent = self._beginning(keep=True)
            first = _after(extent).sequence + 1
        after = _after(extent).sequence
        last = extent.end if self._end is None else max(min(extent.end, self._end), after)
        last = last if messages_max is None else min(last, after + messages_max)
        if last == after and not first:
            time.sleep(IDLE_PAUSE_SECONDS if self._end is None else 0)
            return start
        return FeedOffset(options.queue, self._position(last).epoch, last, first).json()

    def partitions(self, start: Json, end: Json) -> Sequence[InputPartition]:
        last = FeedOffset.parse(end, self._options.queue)
        if start == end:
            return []
        first = last.first or FeedOffset.parse(start, self._options.queue).sequence + 1
        return self._ranges(first, Position(last.epoch, last.sequence))

    def whole(self) -> Sequence[InputPartition]:
        """From `startingOffsets` to `endingOffsets`."""
        extent, ending = self._beginning(keep=False), self._options.ending
        after = _after(extent).sequence
        if isinstance(ending, datetime):
            try:
                ending = _after(self._client.extent(self._options.queue, ending + timedelta(microseconds=1))).sequence
            except tickspool.DataError:
                ending = after
        last = min(ending, extent.end) if isinstance(ending, int) else extent.end
        return self._ranges(after + 1, self._position(last)) if last > after else []

    def commit(self, end: Json) -> None:
        """A feed's reader confirms nothing."""

    def close(self) -> None:
        self._client.close()

    def _beginning(self, keep: bool) -> tickspool.Extent:
        queue, starting = self._options.queue, self._options.starting
        try:
            if starting == "latest":
                return self._client.extent(queue, self._client.extent(queue).end + 1, keep=keep)
            return self._client.extent(queue, "oldest" if starting == "earliest" else starting, keep=keep)
        except tickspool.DataError as error:
            self._options.report_loss(error)
        oldest = self._client.extent(queue, keep=keep)
        if isinstance(starting, int) and starting > oldest.end:
            raise TickspoolError(f"{queue} ends at message {oldest.end}, so it cannot start at {starting}")
        return oldest

    def _position(self, sequence: int) -> Position:
        return _after(self._client.extent(self._options.queue, sequence + 1))

    def _ranges(self, first: int, end: Position) -> list[InputPartition]:
        firsts = range(first, end.sequence + 1, PARTITION_MESSAGES)
        return [Range(self._options, it, min(it + PARTITION_MESSAGES - 1, end.sequence), end) for it in firsts]


def _after(extent: tickspool.Extent) -> Position:
    assert extent.after, "a domain with retention is stored, so each of its readers has a position"
    return extent.after
