"""Receiving, where confirming is up to the caller."""

import contextlib
import weakref
from collections.abc import AsyncIterator, Callable
from types import TracebackType
from typing import Any, NamedTuple, Self

from . import _native
from ._connections import Connections, Reader
from ._errors import Error
from ._native import Message
from ._reading import count
from ._values import Event, extent_of
from ._waiting import Wait


class Origin(NamedTuple):
    """Where a consumer comes from."""

    client: object
    """It must not be collected, and so closed, while the consumer is in use."""
    connections: Connections
    wait: Wait
    uri: str
    timeout: float | None
    """How long an iteration waits for more before it ends."""


class Closing:
    """Closes at the end of an `async with`."""

    async def close(self) -> object:
        raise NotImplementedError

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # A close that fails because of the exception on its way out must not hide that.
        with contextlib.suppress(*([Error] if error else [])):
            await self.close()


class Attached(Closing):
    """A consumer that its client closes, if nothing else does."""

    def __init__(
        self, origin: Origin, close: Callable[[], _native.Call[Any]], has_debts: Callable[[], bool] = bool
    ) -> None:
        self._origin, self._wait, self._timeout = origin, origin.wait, origin.timeout
        self._reader = Reader(origin.uri, weakref.ref(self), close, has_debts)
        origin.connections.readers.add(self._reader)

    async def close(self) -> object:
        """Disconnects. What was not confirmed goes back to the queue."""
        return await self._close_with(self._reader.close())

    async def _close_with(self, call: _native.Call[Any]) -> object:
        outcome = await self._wait(call)
        self._origin.connections.readers.discard(self._reader)
        return outcome


class Consumer(Attached):
    """The messages of one queue. Iterate over it, and confirm each."""

    def __init__(self, origin: Origin, native: _native.Consumer) -> None:
        super().__init__(origin, native.close, native.has_debts)
        self._native = native
        self.extent = extent_of(native.extent)
        """What the queue held for this consumer when it was opened."""
        weakref.finalize(self, native.abandon)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        message = await self.receive(self._timeout)
        if message is None:
            raise StopAsyncIteration
        return message

    async def receive(self, timeout: float | None = None) -> Message | None:
        """The next message. `None` after `timeout` seconds, or at the end that was asked for."""
        item = await self._next(False, timeout)
        return item if isinstance(item, Message) else None

    async def receive_batch(self, messages_max: int, timeout: float | None = None) -> list[Message]:
        """Waits for a message as `receive` does, and gives it with those that have come after it."""
        more = count("messages_max", messages_max) - 1
        first = await self.receive(timeout)
        return [] if first is None else [first, *self._native.drain(more)]

    async def receive_update(self, timeout: float | None = None) -> Message | Event | None:
        """Like `receive`, but also gives a feed's events, in order with its messages."""
        item = await self._next(True, timeout)
        return Event(*item) if isinstance(item, tuple) else item or None

    async def updates(self) -> AsyncIterator[Message | Event]:
        """Iterates over messages and events."""
        while (update := await self.receive_update(self._timeout)) is not None:
            yield update

    async def _next(self, wants_events: bool, timeout: float | None) -> "_native.Item | None":
        item = self._native.poll(wants_events)
        return await self._wait(self._native.next(wants_events, timeout)) if item is None else item
