"""The consumers that keep a delivery guarantee by themselves."""

import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Generic, Self, TypeVar, cast

from . import _native
from ._consumer import Attached, Origin
from ._errors import Error, InvalidError, LogError
from ._logs import Log
from ._native import Message
from ._reading import count

T = TypeVar("T")
State = TypeVar("State")


async def outcome_of(value: T | Awaitable[T]) -> T:
    """What a method of a log gives, whether or not it is a coroutine."""
    return await value if inspect.isawaitable(value) else value


class AtMostOnce(Attached):
    """Gives a message only once the broker has made its confirm durable, so a crash can lose it but never repeat it."""

    def __init__(self, origin: Origin, native: _native.AtMostOnce) -> None:
        super().__init__(origin, native.close)
        self._native = native

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        for message in await self.receive_batch(1, self._timeout):
            return message
        raise StopAsyncIteration

    async def receive_batch(self, messages_max: int, timeout: float | None = None) -> list[Message]:
        """Messages that share one write at the broker, and are lost together in a crash. None after `timeout`."""
        return await self._wait(self._native.receive(count("messages_max", messages_max), timeout))

    async def close(self) -> list[Message]:
        """Disconnects, and gives the messages that an interrupted call had confirmed."""
        return cast(list[Message], await super().close())


class AtLeastOnce(Attached):
    """Confirms each message when the next is asked for, or when its `with` block ends.

    If an exception ends that block, the message in hand goes back as a failed attempt.
    """

    def __init__(self, origin: Origin, native: _native.AtLeastOnce) -> None:
        super().__init__(origin, functools.partial(native.close, None))
        self._native = native

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        message = await self._wait(self._native.next(self._timeout))
        if message is None:
            raise StopAsyncIteration
        return message

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # Ctrl-C and a cancelled task are no fault of the message's.
        verdict = True if error is None else False if isinstance(error, Exception) else None
        with contextlib.suppress(*([Error] if error else [])):
            await self._close_with(self._native.close(verdict))


class Batch:
    """Messages whose effects are committed together."""

    def __init__(self, consumer: "ExactlyOnce", messages: list[Message], record: bytes) -> None:
        self.messages = messages
        self._consumer, self._record = consumer, record

    async def acknowledge(self) -> None:
        """Commits the effects together with the consumer's progress, and only then confirms the messages."""
        await self._consumer._acknowledge(self._record)


class ExactlyOnce(Attached):
    """Applies each message's effect once and in order, whoever crashes. Iterate over it for batches.

    The effects of a batch that is not acknowledged are rolled back, and its messages are offered again.
    """

    def __init__(self, origin: Origin, native: _native.ExactlyOnce, log: Log, messages_max: int) -> None:
        super().__init__(origin, native.close)
        self._native, self._log, self._messages_max = native, log, messages_max
        self._offered: bytes | None = None
        """The record of the batch that awaits its acknowledgement."""
        self._is_in_doubt = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        batch = await self.receive(self._timeout)
        if batch is None:
            raise StopAsyncIteration
        return batch

    async def receive(self, timeout: float | None = None) -> Batch | None:
        """The messages that have arrived, or `None` after `timeout` seconds."""
        if self._is_in_doubt:
            raise LogError(f"cannot use {self._log}: a commit failed part of the way; open the consumer again")
        await self._withdraw()
        offer = await self._wait(self._native.receive(self._messages_max, timeout))
        if offer is None:
            return None
        messages, self._offered = offer
        return Batch(self, messages, self._offered)

    async def close(self) -> None:
        """Rolls back a batch that was not acknowledged, and disconnects."""
        try:
            await self._withdraw()
        finally:
            await super().close()

    async def _withdraw(self) -> None:
        if self._offered is not None:
            await outcome_of(self._log.rollback())
            self._offered = None

    async def _acknowledge(self, record: bytes) -> None:
        if record is not self._offered or self._is_in_doubt:
            raise InvalidError("this batch has been acknowledged or rolled back")
        self._is_in_doubt = True
        await outcome_of(self._log.commit(record))
        await self._wait(self._native.acknowledge())
        self._offered, self._is_in_doubt = None, False


class Checkpointed(Attached, Generic[State]):
    """Folds batches of messages into a state that reflects each once, whoever crashes. The state is pickled."""

    def __init__(self, origin: Origin, native: _native.Checkpointed, state: State) -> None:
        super().__init__(origin, native.close)
        self._native = native
        self.state = state
        """The state after the last batch. Only `process` may change it."""

    async def process(self, fold: Callable[[State, list[Message]], State | None], timeout: float | None = None) -> bool:
        """Gives `fold` the state and the next batch. It changes the state in place, or returns a new one.

        Returns false if no batch comes within `timeout` seconds. After an exception in `fold`, open the consumer again.
        """

        def step(state: State, messages: list[Message]) -> State:
            folded = fold(state, messages)
            if inspect.isawaitable(folded):
                raise InvalidError("fold must not be a coroutine, since a batch cannot be cancelled halfway")
            return state if folded is None else folded

        processed = await self._wait(self._native.process(step, timeout))
        if processed is not None:
            (self.state,) = processed
        return processed is not None

    async def checkpoint(self) -> None:
        """Writes a checkpoint now. One is also written at an interval, and at the close."""
        await self._wait(self._native.checkpoint())
