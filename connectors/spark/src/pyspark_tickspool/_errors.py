"""The one error that the source raises. It reaches the user as text, inside an exception of Spark's."""

import contextlib
from collections.abc import Iterator

import tickspool


class TickspoolError(Exception):
    """The query cannot go on. The text says why, and what to do."""


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Gives the client's errors the source's type."""
    try:
        yield
    except tickspool.Error as error:
        raise TickspoolError(str(error)) from None
