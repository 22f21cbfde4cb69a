"""A message of an app, with its place in its queue."""

from dataclasses import dataclass
from typing import Self

import tickspool

from ._errors import TickspoolError


@dataclass(slots=True)
class Delivery:
    message: tickspool.Message
    epoch: int
    sequence: int
    arrival_ns: int
    previous: int
    """The nearest older message that the app had yet to confirm when this one was sent, or 0."""
    size: int
    """At least what it counts against the window, in bytes."""

    @classmethod
    def of(cls, message: tickspool.Message, queue: str) -> Self:
        previous, epoch = message.get("tickspool.previous"), message.epoch
        if not isinstance(previous, int):
            raise TickspoolError(
                f"the message {message.guid.hex()} of {queue} has no sequence number: set"
                ' "exposeSequence": true in its domain. If that is set, the message has too many properties to'
                " take 4 more; remove it with `tickspool consume --count 1`"
            )
        if epoch % 2:
            raise TickspoolError(
                f"message {message.sequence} of {queue} was not stored at the level quorum, so a crash could give"
                ' its number to another: its domain needs fileBacked storage and "consistency": {"strong": {}}'
            )
        return cls(message, epoch, message.sequence, message.arrival_ns, previous, message.size)
