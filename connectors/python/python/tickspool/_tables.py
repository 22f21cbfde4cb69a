"""Messages as Arrow tables."""

from collections.abc import Iterable

from . import _native
from ._errors import InvalidError

KEPT_BYTES_MAX = 1 << 30
"""How much of a replay stays in memory. The rest is read again by whatever takes the table."""


class Layout:
    def __init__(self, columns: Iterable[str] | None, as_map: bool) -> None:
        self.columns, self.as_map = None if columns is None else list(columns), bool(as_map)
        if isinstance(columns, str) or not all(isinstance(name, str) for name in self.columns or []):
            raise InvalidError(f"columns must be a list of the names of properties, not {columns!r}")


def table(
    messages: Iterable[_native.Message], *, columns: Iterable[str] | None = None, as_map: bool = False
) -> _native.Table:
    """Messages that you hold, laid out as `Client.replay` lays them out."""
    return _native.table(list(messages), Layout(columns, as_map))
