"""What Spark calls.

It runs `read` on the executors, and all else in one process beside the driver. For batch N of a stream it calls:

1. `latestOffset`, and writes the answer to the checkpoint;
2. `commit`, for batch N - 1;
3. `partitions`; then it runs the batch and records that it is done.

After a restart, a batch that got past step 1 and is not recorded as done begins at step 3.
"""

import contextlib
from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyspark.sql.datasource import DataSourceReader, DataSourceStreamReader, InputPartition
from pyspark.sql.streaming.datasource import ReadAllAvailable, ReadLimit, ReadMaxRows, SupportsTriggerAvailableNow

import tickspool

from ._app import App
from ._errors import TickspoolError, translated
from ._feed import BATCH_MESSAGES_DEFAULT, Feed, Range
from ._offset import FeedOffset, Json, Offset
from ._options import Options
from ._rows import Packed


def _read(partition: InputPartition | None) -> Iterator[pa.RecordBatch]:
    # Spark stands `None` in for an empty list of partitions.
    if isinstance(partition, Range | Packed):
        with translated():
            yield from partition.read()


class BatchReader(DataSourceReader):
    def __init__(self, options: Options) -> None:
        self._options = options

    def partitions(self) -> Sequence[InputPartition]:
        with translated(), contextlib.closing(Feed(self._options)) as feed:
            return feed.whole()

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        return _read(partition)


class StreamReader(DataSourceStreamReader, SupportsTriggerAvailableNow):
    """Reads a feed or an app: whichever the checkpoint has been reading, or for a new one, a feed if it can."""

    def __init__(self, options: Options) -> None:
        if options.ending != "latest":
            raise TickspoolError("the option 'endingOffsets' is for spark.read; a stream has no end")
        self._options = options
        # Made on first use: Spark also makes a reader only to pickle it for the executors.
        self._source: App | Feed | None = None
        self._end: int | None = None

    def initialOffset(self) -> Json:
        # Spark asks again when it replays the first batch, so this must not depend on the queue.
        return Offset(self._options.queue).json()

    def getDefaultReadLimit(self) -> ReadLimit:
        return ReadMaxRows(self._options.batch_messages_max or BATCH_MESSAGES_DEFAULT)

    def prepareForTriggerAvailableNow(self) -> None:
        with translated():
            self._end = self._survey().end

    def latestOffset(self, start: Json, limit: ReadLimit) -> Json:
        with translated():
            source = self._source_for(start)
            if isinstance(limit, ReadAllAvailable):
                return source.latest(start, None)
            rows = limit.max_rows if isinstance(limit, ReadMaxRows) else source.batch_messages_max
            return source.latest(start, min(rows, source.batch_messages_max))

    def partitions(self, start: Json, end: Json) -> Sequence[InputPartition]:
        with translated():
            return self._source_for(end).partitions(start, end)

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        return _read(partition)

    def commit(self, end: Json) -> None:
        with translated():
            self._source_for(end).commit(end)

    def stop(self) -> None:
        if self._source:
            source, self._source = self._source, None
            with translated():
                source.close()

    def _source_for(self, offset: Json) -> App | Feed:
        if not self._source:
            is_feed = self._survey().after is not None if offset == self.initialOffset() else FeedOffset.is_in(offset)
            self._source = (Feed if is_feed else App)(self._options, self._end)
        return self._source

    def _survey(self) -> tickspool.Extent:
        """What the queue has: as a feed if it names no app and has retention, and otherwise as an app."""
        queue, broker = self._options.queue, self._options.broker
        try:
            with self._options.connect(reconnect=False) as client:
                # If the cause of a refusal is not the lack of retention, the open below meets it too.
                with contextlib.suppress(tickspool.RefusedError):
                    if "?" not in queue:
                        return client.extent(queue)
                return client.consume(queue, window=0, priority=-(2**30)).extent
        except tickspool.RefusedError as error:
            raise TickspoolError(f"cannot open {queue} at {broker}: {error}") from None
        except tickspool.ConnectError as error:
            raise TickspoolError(f"cannot connect to the broker at {broker}: {error}") from None
