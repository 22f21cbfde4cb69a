"""The connection to the broker, and the messages that it has delivered and that are not yet confirmed."""

import logging
import os
import threading
import time

import blazingmq
from blazingmq import session_events

from ._delivery import Delivery
from ._errors import TickspoolError
from ._offset import Offset
from ._options import Options

_PRIORITY = 2**30 - 1
"""The highest there is, so that an ordinary reader of the same app takes nothing while the query runs."""

_WINDOW_MAX = 2**31 - 1

_log = logging.getLogger(__package__)


class Inbox:
    """Holds what the present connection has delivered, which the broker's window bounds.

    The broker honours a confirm only for a message that it has sent since it started. So when the connection is lost
    everything is dropped, and each message is confirmed when it has come again.
    """

    def __init__(self, options: Options, window_messages: int, window_bytes: int) -> None:
        self._options = options
        self._window = blazingmq.QueueOptions(
            max_unconfirmed_messages=min(window_messages, _WINDOW_MAX),
            max_unconfirmed_bytes=min(window_bytes, _WINDOW_MAX),
            consumer_priority=_PRIORITY,
        )
        self._lock = threading.Lock()
        self._held: dict[int, Delivery] = {}
        self.fault: TickspoolError | None = None
        """The error that stopped further messages from being accepted. Those received before it are valid."""
        self.is_connected = False
        self.active_at = 0.0
        """When a message last came, or an open or a confirm last let the broker send one."""
        self._open()

    def deliveries(self) -> list[Delivery]:
        """All that is held, oldest first."""
        with self._lock:
            return [self._held[sequence] for sequence in sorted(self._held)]

    def confirm(self, committed: Offset) -> None:
        """Confirms and drops all that `committed` covers. What cannot be sent now stays for the next call."""
        for delivery in filter(committed.covers, self.deliveries()):
            try:
                self._session.confirm(delivery.message)
            except blazingmq.Error:
                return
            with self._lock:
                if self._held.get(delivery.sequence) is delivery:
                    del self._held[delivery.sequence]
            self.active_at = time.monotonic()

    def reopen(self) -> None:
        """Gives everything back, so that the broker sends what the app now has, from the oldest."""
        self.close()
        self._forget()
        self._open()

    def close(self) -> None:
        self._session.stop()

    def _open(self) -> None:
        queue, broker, seconds = self._options.queue, self._options.broker, float(self._options.timeout_seconds)
        # The SDK prefers this variable even to an explicit address. The process is this source's alone.
        os.environ.pop("BMQ_BROKER_URI", None)
        try:
            self._session = blazingmq.Session(
                self._on_event,
                self._on_message,
                broker=f"tcp://{broker}",
                timeout=blazingmq.Timeouts(connect_timeout=seconds),
                host_health_monitor=None,
                # One thread keeps messages and the loss of their connection in order.
                num_processing_threads=1,
            )
        except blazingmq.Error as error:
            raise TickspoolError(f"cannot connect to the broker at {broker}: {error}") from None
        self.is_connected = True
        try:
            self._session.open_queue(queue, read=True, options=self._window, timeout=seconds)
        except blazingmq.Error as error:
            self.close()
            raise TickspoolError(f"cannot open {queue} at {broker}: {error}") from None
        self.active_at = time.monotonic()

    def _forget(self) -> None:
        self.is_connected = False
        self.fault = None
        with self._lock:
            self._held.clear()

    def _on_message(self, message: blazingmq.Message, _: blazingmq.MessageHandle) -> None:
        if self.fault:
            return
        try:
            delivery = Delivery.of(message)
        except TickspoolError as error:
            self.fault = error
            return
        with self._lock:
            self._held[delivery.sequence] = delivery
        self.active_at = time.monotonic()

    def _on_event(self, event: session_events.SessionEvent) -> None:
        match event:
            case session_events.ConnectionLost():
                self._forget()
            case session_events.StateRestored():
                self.active_at = time.monotonic()
                self.is_connected = True
            case session_events.QueueReopenFailed():
                self.fault = TickspoolError(f"cannot open {self._options.queue} again: {event}")
            case session_events.Error() | session_events.InterfaceError():
                _log.warning("%s: %s", self._options.queue, event)
