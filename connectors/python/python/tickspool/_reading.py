"""What to read from a queue, checked and put in the native part's terms."""

import operator
from datetime import UTC, datetime, timedelta
from typing import SupportsIndex

from ._errors import InvalidError
from ._values import Position, Start, Until

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NUMBER_MAX = 2**63 - 1
_PRIORITIES = range(-(2**30), 2**30)

Place = tuple[str, int, int]


class Reading:
    def __init__(
        self,
        uri: str,
        *,
        subscription: str | None = None,
        start: Start | None = None,
        until: Until | None = None,
        conflate: bool = False,
        window: int = 1000,
        window_bytes: int = 32 << 20,
        priority: int = 0,
        keep: bool = False,
        accept_new_queue: bool = False,
    ) -> None:
        for name, text in ("the queue's URI", uri), ("subscription", "" if subscription is None else subscription):
            if not isinstance(text, str):
                raise InvalidError(f"{name} must be a str, not {text!r}")
        self.uri, self.subscription = uri, subscription
        self.start = None if start is None else _place("start", start, ("oldest", "last-values"))
        self.until = None if until is None else _place("until", until, ("now",))
        self.window, self.window_bytes = whole("window", window), whole("window_bytes", window_bytes)
        self.priority = whole("priority", priority, _PRIORITIES)
        self.conflate, self.keep, self.accept_new_queue = bool(conflate), bool(keep), bool(accept_new_queue)


def whole(name: str, value: object, allowed: range = range(_NUMBER_MAX)) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or operator.index(value) not in allowed:
        limit = "" if allowed.stop == _NUMBER_MAX else f" to {allowed.stop - 1}"
        raise InvalidError(f"{name} must be a whole number from {allowed.start}{limit}, not {value!r}")
    return operator.index(value)


def count(name: str, value: object) -> int:
    return whole(name, value, range(1, _NUMBER_MAX))


def _place(name: str, value: object, words: tuple[str, ...]) -> Place:
    match value:
        case str() if value in words:
            return value, 0, 0
        case Position(epoch, sequence) if name == "start":
            return "after", whole("a position's sequence", sequence), whole("a position's epoch", epoch, range(2**64))
        case timedelta():
            return "time", _nanoseconds(_EPOCH + max(datetime.now(UTC) - _EPOCH - value, timedelta())), 0
        case datetime() if value.tzinfo is None:
            raise InvalidError(f"{name} is {value}, with no time zone; give it one, such as tzinfo=datetime.UTC")
        case datetime():
            return "time", _nanoseconds(value), 0
        case SupportsIndex():
            return "sequence", whole(name, value), 0
    choices = ", ".join(map(repr, words))
    raise InvalidError(f"{name} must be {choices}, a sequence number, a datetime or a timedelta, not {value!r}")


def _nanoseconds(time: datetime) -> int:
    # A pandas Timestamp is a datetime that has nanoseconds too.
    nanoseconds = (time - _EPOCH) // timedelta(microseconds=1) * 1000 + int(getattr(time, "nanosecond", 0))
    return min(max(nanoseconds, 0), _NUMBER_MAX)
