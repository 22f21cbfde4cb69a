"""The blocking client. Each class runs the coroutines of its namesake in `tickspool.aio`."""

from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, Generic, Self, TypeVar, Unpack

from . import _client, _consumer, _modes, _native
from ._logs import Log
from ._modes import State
from ._native import Message, Table
from ._values import (
    Ack,
    ConnectOptions,
    ConsumeOptions,
    Event,
    Extent,
    LoggedOptions,
    Path,
    Payload,
    PostOptions,
    Start,
    Until,
    WindowOptions,
)
from ._waiting import block, finish

T = TypeVar("T")
Inner = TypeVar("Inner", bound=_consumer.Closing)


def connect(broker: str | Sequence[str] = _client.DEFAULT_BROKER, **options: Unpack[ConnectOptions]) -> "Client":
    """Connects to `HOST:PORT`, `tls://HOST:PORT` or `ipc:PATH`, or to the first of several that answers."""
    return Client(finish(_client.Client._connect(broker, options, block)))


def _next(step: Coroutine[Any, Any, T]) -> T:
    try:
        return finish(step)
    except StopAsyncIteration:
        raise StopIteration from None


class _Blocking(Generic[Inner]):
    def __init__(self, inner: Inner) -> None:
        self._inner = inner

    def close(self) -> object:
        """Disconnects. What was not confirmed goes back to its queue, and a post that failed unnoticed is raised."""
        return finish(self._inner.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        finish(self._inner.__aexit__(kind, error, trace))


class PendingAck:
    """The result of a post. Wait for it, or leave it to `Client.flush`."""

    __slots__ = ("_native",)

    def __init__(self, native: _native.PendingAck) -> None:
        self._native = native

    def wait(self) -> Ack:
        return Ack(*self._native.wait().wait())


class Consumer(_Blocking[_consumer.Consumer]):
    """The messages of one queue. Iterate over it, and confirm each."""

    def __init__(self, inner: _consumer.Consumer) -> None:
        super().__init__(inner)
        self._poll = inner._native.poll
        self.extent = inner.extent
        """What the queue held for this consumer when it was opened."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        item = self._poll(False)
        return item if isinstance(item, Message) else _next(self._inner.__anext__())

    def receive(self, timeout: float | None = None) -> Message | None:
        """The next message. `None` after `timeout` seconds, or at the end that was asked for."""
        return finish(self._inner.receive(timeout))

    def receive_batch(self, messages_max: int, timeout: float | None = None) -> list[Message]:
        """Waits for a message as `receive` does, and gives it with those that have come after it."""
        return finish(self._inner.receive_batch(messages_max, timeout))

    def receive_update(self, timeout: float | None = None) -> Message | Event | None:
        """Like `receive`, but also gives a feed's events, in order with its messages."""
        return finish(self._inner.receive_update(timeout))

    def updates(self) -> Iterator[Message | Event]:
        """Iterates over messages and events."""
        while (update := self.receive_update(self._inner._timeout)) is not None:
            yield update


class AtMostOnce(_Blocking[_modes.AtMostOnce]):
    """Gives a message only once the broker has made its confirm durable, so a crash can lose it but never repeat it."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        return _next(self._inner.__anext__())

    def receive_batch(self, messages_max: int, timeout: float | None = None) -> list[Message]:
        """Messages that share one write at the broker, and are lost together in a crash. None after `timeout`."""
        return finish(self._inner.receive_batch(messages_max, timeout))

    def close(self) -> list[Message]:
        """Disconnects, and gives the messages that an interrupted call had confirmed."""
        return finish(self._inner.close())


class AtLeastOnce(_Blocking[_modes.AtLeastOnce]):
    """Confirms each message when the next is asked for, or when its `with` block ends.

    If an exception ends that block, the message in hand goes back as a failed attempt.
    """

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        return _next(self._inner.__anext__())


class Batch:
    """Messages whose effects are committed together."""

    def __init__(self, inner: _modes.Batch) -> None:
        self._inner, self.messages = inner, inner.messages

    def acknowledge(self) -> None:
        """Commits the effects together with the consumer's progress, and only then confirms the messages."""
        finish(self._inner.acknowledge())


class ExactlyOnce(_Blocking[_modes.ExactlyOnce]):
    """Applies each message's effect once and in order, whoever crashes. Iterate over it for batches.

    The effects of a batch that is not acknowledged are rolled back, and its messages are offered again.
    """

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        return Batch(_next(self._inner.__anext__()))

    def receive(self, timeout: float | None = None) -> Batch | None:
        """The messages that have arrived, or `None` after `timeout` seconds."""
        batch = finish(self._inner.receive(timeout))
        return None if batch is None else Batch(batch)


class Checkpointed(_Blocking[_modes.Checkpointed[State]], Generic[State]):
    """Folds batches of messages into a state that reflects each once, whoever crashes. The state is pickled."""

    @property
    def state(self) -> State:
        """The state after the last batch. Only `process` may change it."""
        return self._inner.state

    def process(self, fold: Callable[[State, list[Message]], State | None], timeout: float | None = None) -> bool:
        """Gives `fold` the state and the next batch. It changes the state in place, or returns a new one.

        Returns false if no batch comes within `timeout` seconds. After an exception in `fold`, open the consumer again.
        """
        return finish(self._inner.process(fold, timeout))

    def checkpoint(self) -> None:
        """Writes a checkpoint now. One is also written at an interval, and at the close."""
        finish(self._inner.checkpoint())


class Client(_Blocking[_client.Client]):
    """Posts to any queue, and makes consumers. It reconnects by itself, and threads may share it."""

    def __init__(self, inner: _client.Client) -> None:
        super().__init__(inner)
        self._post = inner._connections.producer.post

    def post(self, uri: str, payload: Payload, **options: Unpack[PostOptions]) -> PendingAck:
        """Posts a message without waiting for its ACK."""
        while True:
            attempt = self._post(uri, payload, **options)
            if posted := attempt.wait() if isinstance(attempt, _native.Call) else attempt:
                return PendingAck(posted)

    def send(self, uri: str, payload: Payload, **options: Unpack[PostOptions]) -> Ack:
        """Posts a message, and waits until the broker has it."""
        return self.post(uri, payload, **options).wait()

    def flush(self) -> None:
        """Waits for the ACK of every post so far. It raises the oldest failure that has not been raised yet."""
        finish(self._inner.flush())

    def consume(self, uri: str, *, timeout: float | None = None, **options: Unpack[ConsumeOptions]) -> Consumer:
        """Reads a queue, on a connection of its own. With `timeout`, iterating ends after so many idle seconds."""
        return Consumer(finish(self._inner.consume(uri, timeout=timeout, **options)))

    def replay(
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
        return finish(
            self._inner.replay(uri, start=start, until=until, subscription=subscription, columns=columns, as_map=as_map)
        )

    def extent(self, uri: str, start: Start = "oldest", *, keep: bool = False) -> Extent:
        """Where a reader of a feed would begin, and where the feed ends now."""
        return finish(self._inner.extent(uri, start, keep=keep))

    def at_most_once(self, uri: str, *, timeout: float | None = None, **options: Unpack[WindowOptions]) -> AtMostOnce:
        """A consumer that never repeats a message."""
        return AtMostOnce(finish(self._inner.at_most_once(uri, timeout=timeout, **options)))

    def at_least_once(
        self,
        uri: str,
        *,
        timeout: float | None = None,
        duplicates_max: int = 0,
        delay: float = 1.0,
        **options: Unpack[WindowOptions],
    ) -> AtLeastOnce:
        """A consumer that never loses a message. It may hold `duplicates_max` confirms for `delay` seconds."""
        return AtLeastOnce(
            finish(
                self._inner.at_least_once(uri, timeout=timeout, duplicates_max=duplicates_max, delay=delay, **options)
            )
        )

    def exactly_once(
        self,
        uri: str,
        log: Log,
        *,
        timeout: float | None = None,
        messages_max: int = 10_000,
        **options: Unpack[LoggedOptions],
    ) -> ExactlyOnce:
        """A consumer whose effects are committed together with its progress, in `log`."""
        return ExactlyOnce(
            finish(self._inner.exactly_once(uri, log, timeout=timeout, messages_max=messages_max, **options))
        )

    def checkpointed(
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
        return Checkpointed(
            finish(
                self._inner.checkpointed(
                    uri,
                    path,
                    job=job,
                    initial=initial,
                    batch_interval=batch_interval,
                    checkpoint_interval=checkpoint_interval,
                    **options,
                )
            )
        )
