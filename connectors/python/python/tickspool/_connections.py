"""All the connections of one client, so that closing it closes them."""

import contextlib
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import _native
from ._errors import ClosedError, Error
from ._waiting import Wait, block, finish


@dataclass(eq=False)
class Reader:
    """A consumer's connection, which outlives the consumer if a `for` loop over that is left."""

    uri: str
    owner: weakref.ref[Any]
    close: Callable[[], _native.Call[Any]]
    has_debts: Callable[[], bool]


class Connections:
    def __init__(self, settings: _native.Settings, producer: _native.Producer) -> None:
        self._settings, self.producer, self.surveyor = settings, producer, _native.Surveyor(settings)
        self.readers: set[Reader] = set()
        self._is_closed = False

    @property
    def settings(self) -> _native.Settings:
        """For a further connection."""
        self.producer.check()
        if self._is_closed:
            raise ClosedError("the client is closed")
        return self._settings

    async def release(self, uri: str, wait: Wait) -> None:
        """Closes the readers that were left behind, so that a new reader of `uri` gets what they had fetched."""
        for reader in list(self.readers):
            if reader.owner() is None and (reader.uri == uri or not reader.has_debts()):
                self.readers.discard(reader)
                with contextlib.suppress(Error):
                    await wait(reader.close())

    async def close(self, wait: Wait) -> None:
        """Posts go first, so that no confirm overtakes the post that its message caused."""
        if self._is_closed:
            return
        errors = []
        for close in [self.producer.close, *(reader.close for reader in self.readers.copy()), self.surveyor.close]:
            try:
                await wait(close())
            except Error as error:
                errors.append(error)
        self._is_closed = True
        self.readers.clear()
        if errors:
            raise errors[0]

    def close_unattended(self) -> None:
        """For a client that is collected, or still open when the interpreter exits."""
        try:
            finish(self.close(block))
        except ClosedError:
            pass
        except Error as error:
            warnings.warn(f"a Tickspool client that was left open has failed: {error}", RuntimeWarning, stacklevel=1)
