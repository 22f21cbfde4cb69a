"""What Spark keeps in its checkpoint for the end of each batch."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Self

from ._delivery import Delivery
from ._errors import TickspoolError

Json = dict[str, int | str]


@dataclass(frozen=True)
class Offset:
    """Every message of the app up to `sequence` has been in a batch, or is no longer in the queue."""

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
        is_whole = isinstance(saved, dict) and saved.keys() == {field.name for field in fields(cls)}
        numbers = {name: it for name, it in saved.items() if type(it) is int and it >= 0} if is_whole else {}
        if not is_whole or saved.keys() - numbers.keys() != {"queue"}:
            raise TickspoolError(f"the checkpoint is damaged, or is another source's: offsets/ holds {saved!r}")
        if saved["queue"] != queue:
            raise TickspoolError(f"the checkpoint belongs to {saved['queue']}, not to {queue}")
        return cls(queue, **numbers)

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
