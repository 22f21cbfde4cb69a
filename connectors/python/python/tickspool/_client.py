"""The client, as coroutines. `_blocking` runs the same ones without an event loop."""

import weakref
from collections.abc import Generator, Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any, Unpack

from . import _native, _tables
from ._connections import Connections
from ._consumer import Closing, Consumer, Origin
from ._errors import InvalidError
from ._logs import Log
from ._modes import AtLeastOnce, AtMostOnce, Checkpointed, ExactlyOnce, State, outcome_of
from ._native import Table
from ._reading import Reading, count, whole
from ._tables import Layout
from ._values import (
    Ack,
    ConnectOptions,
    ConsumeOptions,
    Extent,
    LoggedOptions,
    Path,
    Payload,
    PostOptions,
    Start,
    Until,
    WindowOptions,
    extent_of,
)
from ._waiting import Wait, suspend

DEFAULT_BROKER = "127.0.0.1:30114"

_LOGGED_WINDOW = 32_768
"""A consumer that waits for a disk once for each batch needs a window of several batches."""


async def connect(broker: str | Sequence[str] = DEFAULT_BROKER, **options: Unpack[ConnectOptions]) -> "Client":
    """Connects to `HOST:PORT`, `tls://HOST:PORT` or `ipc:PATH`, or to the first of several that answers."""
    return await Client._connect(broker, options, suspend)


class PendingAck:
    """The result of a post. Await it, or leave it to `Client.flush`."""

    __slots__ = ("_native",)

    def __init__(self, native: _native.PendingAck) -> None:
        self._native = native

    def __await__(self) -> Generator[Any, None, Ack]:
        return Ack(*(yield from suspend(self._native.wait()).__await__()))


class Client(Closing):
    """Posts to any queue, and makes consumers. It reconnects by itself, and tasks may share it."""

    def __init__(self, connections: Connections, wait: Wait) -> None:
        self._connections, self._wait = connections, wait
        weakref.finalize(self, connections.close_unattended)

    @classmethod
    async def _connect(cls, broker: str | Sequence[str], options: ConnectOptions, wait: Wait) -> "Client":
        brokers = [it.strip() for it in broker.split(",")] if isinstance(broker, str) else broker
        if not isinstance(brokers, Sequence) or not all(isinstance(it, str) for it in brokers):
            raise InvalidError(
                f"the broker must be a str such as {DEFAULT_BROKER!r}, or a list of them, not {broker!r}"
            )
        settings = _native.Settings(list(brokers), **options)
        return cls(Connections(settings, await wait(_native.Producer.connect(settings))), wait)

    async def post(self, uri: str, payload: Payload, **options: Unpack[PostOptions]) -> PendingAck:
        """Posts a message without waiting for its ACK."""
        while True:
            attempt = self._connections.producer.post(uri, payload, **options)
            if posted := await self._wait(attempt) if isinstance(attempt, _native.Call) else attempt:
                return PendingAck(posted)

    async def send(self, uri: str, payload: Payload, **options: Unpack[PostOptions]) -> Ack:
        """Posts a message, and waits until the broker has it."""
        return await (await self.post(uri, payload, **options))

    async def flush(self) -> None:
        """Waits for the ACK of every post so far. It raises the oldest failure that has not been raised yet."""
        await self._wait(self._connections.producer.flush())

    async def consume(self, uri: str, *, timeout: float | None = None, **options: Unpack[ConsumeOptions]) -> Consumer:
        """Reads a queue, on a connection of its own. With `timeout`, iterating ends after so many idle seconds."""
        origin, reading = await self._origin(uri, timeout), Reading(uri, **options)
        return Consumer(origin, await self._wait(_native.Consumer.open(self._connections.settings, reading)))

    async def replay(
        self,
        uri: str,
        *,
        start: Start = "oldest",
        until: Until = "now",
        subscription: str | None = None,
        columns: Iterable[str] | None = None,
        as_map: bool = False,
    ) -> Table:
        """A range of a feed as an Arrow table: `sequence`, `arrival`, `payload`, and a column for each property."""
        if start is None or until is None:
            raise InvalidError("a replay needs a start and an end; to follow a feed, use consume")
        reading, layout = Reading(uri, start=start, until=until, subscription=subscription), Layout(columns, as_map)
        return await self._wait(_native.replay(self._connections.settings, reading, layout, _tables.KEPT_BYTES_MAX))

    async def extent(self, uri: str, start: Start = "oldest", *, keep: bool = False) -> Extent:
        """Where a reader of a feed would begin, and where the feed ends now."""
        if isinstance(start, datetime | timedelta):
            # The broker finds the exact message of a time only as it reads.
            async with await self.consume(uri, start=start, until="now") as consumer:
                first = await consumer.receive()
            start = consumer.extent.end + 1 if first is None else first.sequence
        reading = Reading(uri, start=start, keep=keep, window=0)
        return extent_of(await self._wait(self._connections.surveyor.extent(reading)))

    async def at_most_once(
        self, uri: str, *, timeout: float | None = None, **options: Unpack[WindowOptions]
    ) -> AtMostOnce:
        """A consumer that never repeats a message."""
        origin, reading = await self._origin(uri, timeout), Reading(uri, **options)
        return AtMostOnce(origin, await self._wait(_native.AtMostOnce.open(self._connections.settings, reading)))

    async def at_least_once(
        self,
        uri: str,
        *,
        timeout: float | None = None,
        duplicates_max: int = 0,
        delay: float = 1.0,
        **options: Unpack[WindowOptions],
    ) -> AtLeastOnce:
        """A consumer that never loses a message. It may hold `duplicates_max` confirms for `delay` seconds."""
        origin, reading = await self._origin(uri, timeout), Reading(uri, **options)
        call = _native.AtLeastOnce.open(
            self._connections.settings, reading, whole("duplicates_max", duplicates_max), delay
        )
        return AtLeastOnce(origin, await self._wait(call))

    async def exactly_once(
        self,
        uri: str,
        log: Log,
        *,
        timeout: float | None = None,
        messages_max: int = 10_000,
        **options: Unpack[LoggedOptions],
    ) -> ExactlyOnce:
        """A consumer whose effects are committed together with its progress, in `log`."""
        options.setdefault("window", _LOGGED_WINDOW)
        origin, reading = await self._origin(uri, timeout), Reading(uri, **options)
        messages_max, record = count("messages_max", messages_max), await outcome_of(log.load())
        saved = None if record is None else bytes(record)
        call = _native.ExactlyOnce.open(self._connections.settings, reading, str(log), saved)
        return ExactlyOnce(origin, await self._wait(call), log, messages_max)

    async def checkpointed(
        self,
        uri: str,
        path: Path,
        *,
        job: str,
        initial: State,
        batch_interval: float = 0.1,
        checkpoint_interval: float = 1.0,
        **options: Unpack[LoggedOptions],
    ) -> Checkpointed[State]:
        """A consumer that keeps a state in the file `path`. Rename `job` whenever the state changes its meaning."""
        options.setdefault("window", _LOGGED_WINDOW)
        origin, reading = await self._origin(uri, None), Reading(uri, **options)
        intervals = batch_interval, checkpoint_interval
        call = _native.Checkpointed.open(self._connections.settings, reading, path, job, initial, intervals)
        return Checkpointed(origin, *await self._wait(call))

    async def close(self) -> None:
        """Waits for the ACKs still due, and closes the client and its consumers. It raises as `flush` does."""
        await self._connections.close(self._wait)

    async def _origin(self, uri: str, timeout: float | None) -> Origin:
        await self._connections.release(uri, self._wait)
        return Origin(self, self._connections, self._wait, uri, timeout)
