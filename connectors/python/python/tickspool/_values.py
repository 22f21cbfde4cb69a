"""The plain values that go in and out."""

import os
from collections.abc import Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Literal, NamedTuple, TypedDict

Payload = bytes | bytearray | memoryview | str
Property = bool | int | Decimal | str | bytes
Path = str | os.PathLike[str]


class Position(NamedTuple):
    """A place in a queue. As a `start` it means the next message, and is refused if the queue has been replaced."""

    epoch: int
    sequence: int


Start = Literal["oldest", "last-values"] | int | datetime | timedelta | Position
Until = Literal["now"] | int | datetime | timedelta


class Ack(NamedTuple):
    """The broker has the message."""

    guid: bytes
    is_duplicate: bool
    """Whether the queue had its key or number already, and so stored nothing now."""


class Event(NamedTuple):
    """What a reader of a feed is told among its messages."""

    kind: Literal["snapshot-begin", "snapshot-end", "caught-up", "lost", "rewound", "end"]
    sequence: int
    """Where a snapshot ends or the feed was rewound to, or the first message that is lost. Otherwise 0."""
    lost: int
    """How many messages are lost."""


class Extent(NamedTuple):
    """What a queue held for a reader when it was opened."""

    end: int
    """The sequence number of the queue's newest message, or 0."""
    after: Position | None
    """For a reader of a stored feed: the position just before its start. For a time, only `Client.extent` is exact."""
    pending: int
    """For a consumer: how many messages its app had yet to confirm."""
    newest_pending: int
    """For a consumer: the sequence number of the newest of those, or 0."""
    was_kept: bool
    """For a consumer: whether an earlier reader had asked to `keep` the queue."""


ExtentFields = tuple[int, tuple[int, int] | None, int, int, bool]


def extent_of(fields: ExtentFields) -> Extent:
    end, after, pending, newest_pending, was_kept = fields
    return Extent(end, Position(*after) if after else None, pending, newest_pending, was_kept)


class ConnectOptions(TypedDict, total=False):
    user: str | None
    password: str | None
    allow_plain_password: bool
    tls_ca: Path | None
    tls_cert: Path | None
    tls_key: Path | None
    producer: str | None
    timeout: float
    wait_for_broker: float
    reconnect: bool


class PostOptions(TypedDict, total=False):
    properties: Mapping[str, Property] | None
    key: Payload | None
    number: int | None
    compression: Literal["lz4", "zlib"] | None
    delete: bool


class WindowOptions(TypedDict, total=False):
    subscription: str | None
    window: int
    window_bytes: int
    priority: int


class ConsumeOptions(WindowOptions, total=False):
    start: Start | None
    until: Until | None
    conflate: bool
    keep: bool


class LoggedOptions(WindowOptions, total=False):
    accept_new_queue: bool
