"""Cuts a queue into Spark's batches.

Spark runs `read` on the executors, and all else in one process beside the driver. For batch N it calls:

1. `latestOffset`, and writes the answer to the checkpoint;
2. `commit`, for batch N - 1;
3. `partitions`; then it runs the batch and records that it is done.

After a restart, a batch that got past step 1 and is not recorded as done begins at step 3.

Two rules make this exact. A message is confirmed only once Spark has committed it, so a batch can be replayed. And an
offset never passes a message that may yet be delivered, so any message that an offset covers has been in a batch.
"""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
from pyspark.sql.datasource import DataSourceStreamReader, InputPartition
from pyspark.sql.streaming.datasource import ReadLimit, SupportsTriggerAvailableNow

from . import _rows
from ._delivery import Delivery
from ._errors import TickspoolError
from ._inbox import Inbox
from ._offset import Json, Offset
from ._options import Options

WINDOW_BATCHES = 4
"""One running, one awaiting its commit, and two ahead, since a full window reopens only when a fifth of it is free."""

IDLE_SECONDS = 1.0
"""How long a stream has nothing new before an empty batch makes Spark commit the last one."""

SILENCE_SECONDS = 2.0
"""How long a connected broker sends nothing before its queue is taken to have no more."""

REOPEN_SECONDS = 2.0
"""How often the queue is opened anew while another reader holds a message."""

_POLL_SECONDS = 0.05

_GO_ON = "Set failOnDataLoss to false to go on with what the queue has"

_log = logging.getLogger(__package__)


class Reader(DataSourceStreamReader, SupportsTriggerAvailableNow):
    def __init__(self, options: Options) -> None:
        self._options = options
        # Made on first use: Spark also makes a reader only to pickle it for the executors.
        self._inbox: Inbox | None = None
        self._committed = Offset(options.queue)
        self._planned: tuple[Offset, Offset, list[Delivery]] | None = None
        self._idle_since: float | None = None
        self._cutoff_ns: float = math.inf

    def initialOffset(self) -> Json:
        return Offset(self._options.queue).json()

    def prepareForTriggerAvailableNow(self) -> None:
        self._cutoff_ns = time.time_ns()

    def latestOffset(self, start: Json, limit: ReadLimit) -> Json:
        offset = Offset.parse(start, self._options.queue)
        # A query that ends at its first empty answer must not get one merely because messages are on their way.
        is_finite = self._cutoff_ns < math.inf
        silence = SILENCE_SECONDS if is_finite or not self._inbox else 0
        inbox = self._connect()
        batch = self._cut(self._receive(inbox, offset, bool, silence))
        if not batch:
            if not any(map(offset.covers, inbox.deliveries())):
                if inbox.fault:
                    raise inbox.fault
                return start
            self._idle_since = self._idle_since or time.monotonic()
            if not is_finite and time.monotonic() - self._idle_since < IDLE_SECONDS:
                return start
        self._idle_since = None
        end = offset.after(batch)
        self._planned = (offset, end, batch)
        return end.json()

    def partitions(self, start: Json, end: Json) -> Sequence[InputPartition]:
        first, last = (Offset.parse(offset, self._options.queue) for offset in (start, end))
        if first.messages == last.messages:
            return []
        if not self._planned or self._planned[:2] != (first, last):
            self._planned = (first, last, self._replay(first, last))
        return _rows.pack(self._planned[2])

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        return _rows.unpack(partition)

    def commit(self, end: Json) -> None:
        self._committed = Offset.parse(end, self._options.queue)
        if self._inbox:
            self._inbox.confirm(self._committed)

    def stop(self) -> None:
        if self._inbox:
            self._inbox.close()
            self._inbox = None

    def _connect(self, batch_messages: int = 0, batch_bytes: int = 0) -> Inbox:
        self._inbox = self._inbox or Inbox(
            self._options,
            WINDOW_BATCHES * max(batch_messages, self._options.batch_messages_max),
            WINDOW_BATCHES * max(batch_bytes, self._options.batch_bytes_max),
        )
        return self._inbox

    def _cut(self, run: list[Delivery]) -> list[Delivery]:
        size = 0
        for count, delivery in enumerate(run):
            is_full = count == self._options.batch_messages_max or size >= self._options.batch_bytes_max
            if is_full or delivery.arrival_ns > self._cutoff_ns:
                return run[:count]
            size += delivery.size
        return run

    def _replay(self, start: Offset, end: Offset) -> list[Delivery]:
        """Fetches a batch again. Its range of the queue can only have lost messages, so the count proves it whole."""
        count = end.messages - start.messages
        # Spark committed `start` before it first ran this batch, and does not say so again.
        self._committed = start
        inbox = self._connect(count, end.bytes - start.bytes)

        def is_past_end(run: list[Delivery]) -> bool:
            return bool(run) and (run[-1].sequence >= end.sequence or not end.covers(run[-1]))

        base = start if start.epoch == end.epoch else replace(start, epoch=end.epoch, sequence=0)
        run = self._receive(inbox, base, is_past_end, self._options.timeout_seconds)
        batch = list(itertools.takewhile(end.covers, run))
        if len(batch) < count:
            if inbox.fault and not is_past_end(run):
                raise inbox.fault
            self._report_loss(
                f"the batch up to sequence {end.sequence} cannot be replayed: {count - len(batch)} of its {count}"
                " messages have expired, or were purged, given up on or confirmed by another reader"
            )
        return batch

    def _receive(
        self, inbox: Inbox, start: Offset, is_enough: Callable[[list[Delivery]], bool], silence: float
    ) -> list[Delivery]:
        """The unbroken run after `start`, once it is enough or the broker has sent nothing for `silence` seconds."""
        opened_at = healthy_at = time.monotonic()
        while True:
            inbox.confirm(self._committed)
            # Read these first, so that the run includes every message that came before they were set.
            now, is_connected, fault = time.monotonic(), inbox.is_connected, inbox.fault
            is_silent = now - inbox.active_at >= silence
            run, awaited = self._run_after(start, inbox.deliveries())
            if is_enough(run) or fault:
                return run
            if is_connected and not awaited:
                if is_silent:
                    return run
                # Just after a reopening, the gap that caused it may not have shown yet.
                if now - opened_at >= REOPEN_SECONDS:
                    healthy_at = now
            elif now - healthy_at >= self._options.timeout_seconds:
                raise self._stalled(awaited)
            elif awaited and now - opened_at >= REOPEN_SECONDS:
                # Only reopening shows that the other reader has confirmed it, or makes room for its return.
                inbox.reopen()
                opened_at = time.monotonic()
                silence = max(silence, SILENCE_SECONDS)
            time.sleep(_POLL_SECONDS)

    def _run_after(self, start: Offset, deliveries: list[Delivery]) -> tuple[list[Delivery], int | None]:
        """The deliveries after `start`, up to a message that the app has and this reader does not; and its sequence."""
        run: list[Delivery] = []
        epoch, sequence = start.epoch, start.sequence
        for delivery in itertools.filterfalse(start.covers, deliveries):
            if delivery.epoch != epoch or delivery.sequence <= sequence:
                # A batch has one numbering, so a renumbered message starts the next batch.
                if run:
                    break
                if epoch:
                    self._report_renumbering(start, delivery)
                epoch = delivery.epoch
                sequence = max((it.sequence for it in deliveries if start.covers(it)), default=0)
            if delivery.previous > sequence:
                return run, delivery.previous
            run.append(delivery)
            sequence = delivery.sequence
        return run, None

    def _report_renumbering(self, start: Offset, delivery: Delivery) -> None:
        if delivery.epoch == start.epoch:
            self._report_loss(f"the sequence {delivery.sequence} is in use again, as after a restore from a backup")
        else:
            self._report_loss(
                f"the epoch has changed from {start.epoch} to {delivery.epoch}: the queue was deleted and made anew,"
                " or this is another broker"
            )

    def _report_loss(self, what: str) -> None:
        if self._options.fails_on_data_loss:
            raise TickspoolError(f"{self._options.queue}: {what}. {_GO_ON}")
        _log.warning("%s: %s", self._options.queue, what)

    def _stalled(self, awaited: int | None) -> TickspoolError:
        options = self._options
        if not awaited:
            return TickspoolError(f"the broker at {options.broker} has been away for {options.timeout_seconds} s")
        return TickspoolError(
            f"{options.queue}: message {awaited} has not come in {options.timeout_seconds} s, though later ones have."
            " Another reader of the same app holds it, or the SDK cannot decode it. Give each query an app of its own"
        )
