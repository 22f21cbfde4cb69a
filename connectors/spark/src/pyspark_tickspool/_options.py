"""The options of `readStream`, checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from ._errors import TickspoolError

_NAMES = ("queue", "broker", "maxMessagesPerBatch", "maxBytesPerBatch", "timeoutSeconds", "failOnDataLoss")


@dataclass(frozen=True)
class Options:
    queue: str
    broker: str
    batch_messages_max: int
    batch_bytes_max: int
    timeout_seconds: int
    fails_on_data_loss: bool

    @classmethod
    def parse(cls, given: Mapping[str, str]) -> Self:
        """Reads Spark's map of options, which ignores the case of a name."""
        known = {name.lower() for name in _NAMES}
        for name in given:
            if name.lower() not in known:
                raise TickspoolError(f"the option {name!r} is unknown; there are {', '.join(_NAMES)}")
        queue = given.get("queue", "")
        if not queue.startswith("bmq://"):
            raise TickspoolError(f"the option 'queue' must be a URI such as bmq://trades/fx?id=spark, not {queue!r}")
        broker = given.get("broker", "127.0.0.1:30114")
        host, _, port = broker.rpartition(":")
        if not host or "/" in host or not port.isdecimal():
            raise TickspoolError(f"the option 'broker' must be HOST:PORT, not {broker!r}")
        fails = given.get("failOnDataLoss", "true").lower()
        if fails not in ("true", "false"):
            raise TickspoolError(f"the option 'failOnDataLoss' must be true or false, not {fails!r}")
        return cls(
            queue=queue,
            broker=broker,
            batch_messages_max=_count(given, "maxMessagesPerBatch", default=50_000, most=10_000_000),
            batch_bytes_max=_count(given, "maxBytesPerBatch", default=32 << 20, most=256 << 20),
            timeout_seconds=_count(given, "timeoutSeconds", default=120, most=86_400),
            fails_on_data_loss=fails == "true",
        )


def _count(given: Mapping[str, str], name: str, default: int, most: int) -> int:
    text = given.get(name, str(default))
    if not text.isdecimal() or not 1 <= int(text) <= most:
        raise TickspoolError(f"the option {name!r} must be a whole number from 1 to {most}, not {text!r}")
    return int(text)
