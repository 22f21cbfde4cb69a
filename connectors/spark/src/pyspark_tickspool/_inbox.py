"""The connection to the broker, and the messages of an app that it has delivered and that are not yet confirmed."""

import contextlib
import time

import tickspool

from ._delivery import Delivery
from ._errors import TickspoolError
from ._offset import Offset
from ._options import Options

_PRIORITY = 2**30 - 1
"""The highest there is, so that an ordinary reader of the same app takes nothing while the query runs."""

_WINDOW_MAX = 2**31 - 1

_POLL_SECONDS = 0.05


class Inbox:
    """Holds what the present connection has delivered, which the broker's window bounds.

    When the connection is lost everything is dropped, and each message is confirmed when it has come again.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._window = 0, 0
        self._client: tickspool.Client | None = None
        self._consumer: tickspool.Consumer | None = None
        self._held: dict[int, Delivery] = {}
        self.fault: TickspoolError | None = None
        """The error that stopped further messages from being accepted. Those received before it are valid."""
        self.newest = 0
        """The highest sequence number that the present connection has delivered."""
        self.extent: tickspool.Extent | None = None
        """What the app had at the last open."""

    @property
    def is_connected(self) -> bool:
        return self._consumer is not None

    def deliveries(self) -> list[Delivery]:
        """All that is held, oldest first."""
        return [self._held[sequence] for sequence in sorted(self._held)]

    def widen(self, messages: int, size: int) -> None:
        """Makes the window at least this large."""
        wanted = min(messages, _WINDOW_MAX), min(size, _WINDOW_MAX)
        window = max(wanted[0], self._window[0]), max(wanted[1], self._window[1])
        if window != self._window:
            self._window = window
            self.close()

    def open(self) -> None:
        """Gives everything back, so that the broker says what the app now has, and sends it from the oldest.

        A broker that is away is an error only the first time.
        """
        self.close()
        (messages, size), options = self._window, self._options
        try:
            self._client = options.connect(reconnect=False)
            self._consumer = self._client.consume(
                options.queue, window=messages, window_bytes=size, priority=_PRIORITY, keep=True
            )
            self.extent = self._consumer.extent
        except tickspool.RefusedError as error:
            raise TickspoolError(f"cannot open {options.queue} at {options.broker}: {error}") from None
        except (tickspool.ConnectError, tickspool.Timeout) as error:
            if self.extent is None:
                raise TickspoolError(f"cannot connect to the broker at {options.broker}: {error}") from None
            time.sleep(_POLL_SECONDS)

    def receive(self, count: int) -> bool:
        """Takes up to `count` more messages, for as long as they keep coming. Returns whether it took any."""
        taken, deadline = 0, time.monotonic() + 1
        try:
            while self._consumer and not self.fault and taken < count and time.monotonic() < deadline:
                # Once some have come, a short pause shows that the rest are not on their way.
                messages = self._consumer.receive_batch(count - taken, _POLL_SECONDS / (10 if taken else 1))
                if not messages:
                    break
                for message in messages:
                    delivery = Delivery.of(message, self._options.queue)
                    self._held[delivery.sequence] = delivery
                    if delivery.sequence > self.newest:
                        self.newest = delivery.sequence
                taken += len(messages)
        except TickspoolError as error:
            self.fault = error
        except tickspool.DataError as error:
            self.fault = TickspoolError(f"{self._options.queue}: {error}")
        except tickspool.ConnectError:
            self.close()
        return taken > 0

    def confirm(self, committed: Offset) -> None:
        """Confirms and drops all that `committed` covers."""
        for sequence in [sequence for sequence in self._held if sequence <= committed.sequence]:
            if committed.covers(self._held[sequence]):
                self._held.pop(sequence).message.confirm()

    def close(self) -> None:
        if self._client:
            # Whatever the broker has not heard a confirm for comes again.
            with contextlib.suppress(tickspool.Error):
                self._client.close()
        self._client = self._consumer = self.fault = None
        self._held.clear()
        self.newest = 0
