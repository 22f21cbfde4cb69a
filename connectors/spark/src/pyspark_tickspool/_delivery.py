"""A message, with its place in its queue."""

from dataclasses import dataclass
from typing import Self

import blazingmq

from ._errors import TickspoolError

STAMPS = ("tickspool.epoch", "tickspool.sequence", "tickspool.arrival", "tickspool.previous")
"""The properties that `exposeSequence` adds."""

_PROPERTY_OVERHEAD_BYTES = 8


@dataclass(slots=True)
class Delivery:
    message: blazingmq.Message
    epoch: int
    sequence: int
    arrival_ns: int
    previous: int
    """The nearest older message that the app had yet to confirm when this one was sent, or 0."""
    size: int
    """About what it counts against the window, in bytes. A message that was compressed counts less."""

    @classmethod
    def of(cls, message: blazingmq.Message) -> Self:
        properties = message.properties
        stamps = [value for name in STAMPS if isinstance(value := properties.get(name), int)]
        if len(stamps) < len(STAMPS):
            raise TickspoolError(
                f"the message {message.guid.hex()} of {message.queue_uri} has no sequence number: set"
                ' "exposeSequence": true in its domain. If that is set, the message has too many properties to'
                f" take {len(STAMPS)} more; remove it with `tickspool consume --count 1`"
            )
        epoch, sequence, arrival_ns, previous = stamps
        if epoch % 2:
            raise TickspoolError(
                f"message {sequence} of {message.queue_uri} was not stored at the level quorum, so a crash could give"
                ' its number to another: its domain needs fileBacked storage and "consistency": {"strong": {}}'
            )
        size = len(message.data)
        for name, value in properties.items():
            if name not in STAMPS:
                size += _PROPERTY_OVERHEAD_BYTES + len(name) + (8 if isinstance(value, int) else len(value))
        return cls(message, epoch, sequence, arrival_ns, previous, size)
