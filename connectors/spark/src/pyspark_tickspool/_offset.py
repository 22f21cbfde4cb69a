"""What Spark keeps in its checkpoint for the end of each batch."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Self

from ._delivery import Delivery
from ._errors import TickspoolError

Json = dict[str, int | str]


def _numbers(saved: Json, names: set[str], queue: str) -> dict[str, int]:
    is_whole = isinstance(saved, dict) and saved.keys() == names
    numbers = {name: it for name, it in saved.items() if type(it) is int and it >= 0} if is_whole else {}
    if not is_whole or saved.keys() - numbers.keys() != {"queue"}:
        raise TickspoolError(f"the checkpoint is damaged, or is another source's: offsets/ holds {saved!r}")
    if saved["queue"] != queue:
        raise TickspoolError(f"the checkpoint belongs to {saved['queue']}, not to {queue}")
    return numbers


@dataclass(frozen=True)
class FeedOffset:
    """Of a feed: every message up to `sequence` has been in a batch."""

    queue: str
    epoch: int
    """That of the message `sequence`, by which a feed that was made anew is told from the old one."""
    sequence: int
    first: int = 0
    """Where the batch begins, if that is not just after the last. Spark does not keep a query's initial offset."""

    @staticmethod
    def is_in(saved: Json) -> bool:
        return isinstance(saved, dict) and "sequence" in saved and "messages" not in saved

    @classmethod
    def parse(cls, saved: Json, queue: str) -> Self:
        return cls(queue, **_numbers(saved, {"queue", "epoch", "sequence"} | saved.keys() & {"first"}, queue))

    def json(self) -> Json:
        return {name: value for name, value in asdict(self).items() if name != "first" or value}


@dataclass(frozen=True)
class Offset:
    """Of an app: every message of it up to `sequence` has been in a batch, or is no longer in the queue."""

    queue: str
    epoch: int = 0
    """0 before the first message."""
    sequence: int = 0
    arrival_ns: int = 0
    messages: int = 0
    """The total so far. Sequences have gaps, so only this can tell whether a replayed batch is whole."""
    bytes: int = 0
    """The total so far, from which a replay knows the window that it needs."""
    flushes: int = 0
    """The empty batches so far. Spark runs a batch only for an offset that differs from the last."""

    @classmethod
    def parse(cls, saved: Json, queue: str) -> Self:
        return cls(queue, **_numbers(saved, {field.name for field in fields(cls)}, queue))

    def json(self) -> Json:
        return asdict(self)

    def covers(self, delivery: Delivery) -> bool:
        # A broker that was restored from a backup uses numbers again in the same epoch, but with later times.
        return (
            delivery.epoch == self.epoch
            and delivery.sequence <= self.sequence
            and delivery.arrival_ns <= self.arrival_ns
        )

    def after(self, batch: Sequence[Delivery]) -> Self:
        if not batch:
            return replace(self, flushes=self.flushes + 1)
        return replace(
            self,
            epoch=batch[-1].epoch,
            sequence=batch[-1].sequence,
            arrival_ns=batch[-1].arrival_ns,
            messages=self.messages + len(batch),
            bytes=self.bytes + sum(delivery.size for delivery in batch),
        )
