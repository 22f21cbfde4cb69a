"""Cuts an app's messages into Spark's batches, on the driver.

Two rules make this exact. A message is confirmed only once Spark has committed it, so a batch can be replayed. And an
offset never passes a message that may yet be delivered, so any message that an offset covers has been in a batch.
"""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from pyspark.sql.datasource import InputPartition

from . import _rows
from ._delivery import Delivery
from ._errors import TickspoolError
from ._inbox import Inbox
from ._offset import Json, Offset
from ._options import Options

BATCH_MESSAGES_DEFAULT = 50_000

WINDOW_BATCHES = 4
"""One running, one awaiting its commit, and two ahead, since a full window reopens only when a fifth of it is free."""

IDLE_SECONDS = 1.0
"""How long a stream has nothing new before an empty batch makes Spark commit the last one."""

REOPEN_SECONDS = 2.0
"""How long a message that is due may stay away before the queue is opened anew, to ask whether it is still there."""

_NO_LIMIT = 2**62


class App:
    def __init__(self, options: Options, end: int | None) -> None:
        """`end` is the sequence number at which the query ends, if it does."""
        if options.starting != "earliest" or options.subscription is not None:
            raise TickspoolError(
                f"{options.queue} is read as an app, from its oldest unconfirmed message. For startingOffsets or a"
                " subscription, give its domain `retention`, name no ?id=, and use a new checkpoint"
            )
        self._options = options
        self._inbox = Inbox(options)
        self._committed = Offset(options.queue)
        self._planned: tuple[Offset, Offset, list[Delivery]] | None = None
        self._idle_since: float | None = None
        self._end = end
        self._was_read: bool | None = None
        """Whether an earlier checkpoint seemed to have read the app, at the first open."""
        self.batch_messages_max = options.batch_messages_max or BATCH_MESSAGES_DEFAULT
        self._inbox.widen(WINDOW_BATCHES * self.batch_messages_max, WINDOW_BATCHES * options.batch_bytes_max)

    def latest(self, start: Json, messages_max: int | None) -> Json:
        """`None` asks for all that there is."""
        offset = Offset.parse(start, self._options.queue)
        end, bytes_max = self._end, self._options.batch_bytes_max
        if messages_max is None:
            messages_max = bytes_max = _NO_LIMIT
            self._inbox.widen(_NO_LIMIT, _NO_LIMIT)
        if end is None and messages_max == _NO_LIMIT:
            end = self._ask_end()
        elif self._was_read is None:
            self._ask_end()
        is_new = offset == Offset(self._options.queue)
        if is_new and self._was_read and not self._options.takes_over_app:
            raise TickspoolError(
                f"this checkpoint is new, but an earlier one has read {self._options.queue}, and what that confirmed is"
                " gone. Restore the old checkpoint. Or set takeOverApp to true to go on with the messages that are"
                " left, and write them to a new folder: a file sink skips the batch numbers that it has seen"
            )

        def is_full(run: list[Delivery]) -> bool:
            return len(run) >= messages_max or sum(delivery.size for delivery in run) >= bytes_max

        run = self._receive(offset, is_full if end is not None else bool, end or 0, messages_max)
        batch = _cut(run, messages_max, bytes_max, math.inf if end is None else end)
        # A new checkpoint gets a batch in any case, after which it is no longer new.
        if not batch and not (is_new and not self._inbox.fault) and not self._is_flush_due(offset, end is not None):
            return start
        self._idle_since = None
        self._planned = (offset, offset.after(batch), batch)
        return self._planned[1].json()

    def partitions(self, start: Json, end: Json) -> Sequence[InputPartition]:
        first, last = (Offset.parse(offset, self._options.queue) for offset in (start, end))
        if first.messages == last.messages:
            return []
        if not self._planned or self._planned[:2] != (first, last):
            self._planned = (first, last, self._replay(first, last))
        return _rows.pack([delivery.message for delivery in self._planned[2]])

    def commit(self, end: Json) -> None:
        self._committed = Offset.parse(end, self._options.queue)
        self._inbox.confirm(self._committed)

    def close(self) -> None:
        self._inbox.close()

    def _ask_end(self) -> int:
        """The newest message that the app has now."""
        deadline = time.monotonic() + self._options.timeout_seconds
        self._inbox.open()
        while not (self._inbox.is_connected and (extent := self._inbox.extent)):
            if time.monotonic() >= deadline:
                raise self._stalled(None)
            self._inbox.open()
        if self._was_read is None:
            self._was_read = extent.was_kept and extent.pending < extent.end
        return extent.newest_pending

    def _is_flush_due(self, offset: Offset, is_finite: bool) -> bool:
        """Whether to run an empty batch, since Spark commits a batch only as it starts the next."""
        if not any(map(offset.covers, self._inbox.deliveries())):
            if self._inbox.fault:
                raise self._inbox.fault
            return False
        self._idle_since = self._idle_since or time.monotonic()
        return is_finite or time.monotonic() - self._idle_since >= IDLE_SECONDS

    def _replay(self, start: Offset, end: Offset) -> list[Delivery]:
        """Fetches a batch again. Its range of the queue can only have lost messages, so the count proves it whole."""
        count = end.messages - start.messages
        # Spark committed `start` before it first ran this batch, and does not say so again.
        self._committed = start
        self._inbox.widen(WINDOW_BATCHES * count, WINDOW_BATCHES * (end.bytes - start.bytes))

        def is_past_end(run: list[Delivery]) -> bool:
            return bool(run) and (run[-1].sequence >= end.sequence or not end.covers(run[-1]))

        base = start if start.epoch == end.epoch else replace(start, epoch=end.epoch, sequence=0)
        run = self._receive(base, is_past_end, self._ask_end(), count)
        batch = list(itertools.takewhile(end.covers, run))
        if len(batch) < count:
            if self._inbox.fault and not is_past_end(run):
                raise self._inbox.fault
            self._options.report_loss(
                f"the batch up to sequence {end.sequence} cannot be replayed: {count - len(batch)} of its {count}"
                " messages have expired, or were purged, given up on or confirmed by another reader"
            )
        return batch

    def _receive(
        self, start: Offset, is_enough: Callable[[list[Delivery]], bool], end: int, count: int
    ) -> list[Delivery]:
        """The unbroken run after `start`, once it is enough, or has all that the app has up to `end`.

        It takes `count` messages at a time.
        """
        inbox = self._inbox
        opened_at = moved_at = time.monotonic()
        reached = 0
        while True:
            has_received = inbox.receive(count)
            inbox.confirm(self._committed)
            run, awaited = self._run_after(start, inbox.deliveries())
            if is_enough(run) or inbox.fault:
                return run
            if inbox.is_connected and inbox.extent and not awaited:
                # Messages that the app had when the end was fixed may have gone since.
                due = min(end, inbox.extent.newest_pending)
                if inbox.newest >= due:
                    return run
            now = time.monotonic()
            if not awaited and inbox.newest > reached:
                moved_at, reached = now, inbox.newest
            if now - moved_at >= self._options.timeout_seconds:
                raise self._stalled((awaited or end) if inbox.is_connected else None)
            if has_received:
                opened_at = now
            elif not inbox.is_connected or now - opened_at >= REOPEN_SECONDS:
                # Only reopening shows that another reader has confirmed it, or makes room for its return.
                inbox.open()
                opened_at = time.monotonic()
                # Until this connection has had what the last one had, a gap may only be yet to show.
                end = max(end, awaited or 0)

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
            self._options.report_loss(
                f"the sequence {delivery.sequence} is in use again, as after a restore from a backup"
            )
        else:
            self._options.report_loss(
                f"the epoch has changed from {start.epoch} to {delivery.epoch}: the queue was deleted and made anew,"
                " or this is another broker"
            )

    def _stalled(self, awaited: int | None) -> TickspoolError:
        options = self._options
        if not awaited:
            return TickspoolError(f"the broker at {options.broker} has been away for {options.timeout_seconds} s")
        return TickspoolError(
            f"{options.queue}: message {awaited} has not come in {options.timeout_seconds} s, though the app has it."
            " Another reader of the same app holds it. Give each query an app of its own"
        )


def _cut(run: list[Delivery], messages_max: int, bytes_max: int, end: float) -> list[Delivery]:
    size = 0
    for count, delivery in enumerate(run):
        if count == messages_max or size >= bytes_max or delivery.sequence > end:
            return run[:count]
        size += delivery.size
    return run
