"""Where an exactly-once consumer keeps its progress."""

import sqlite3
from collections.abc import Awaitable
from typing import Protocol

from ._errors import InvalidError, LogError


class Log(Protocol):
    """Durable storage for one record, in the same database as the effects. Its `str` names it in errors.

    Under `tickspool.aio`, each method may be a coroutine.
    """

    def load(self) -> bytes | Awaitable[bytes | None] | None:
        """The last record committed. `None` only if there has never been one."""

    def commit(self, record: bytes) -> Awaitable[None] | None:
        """Makes `record` durable with all effects since the last commit. A crash must leave both or neither."""

    def rollback(self) -> Awaitable[None] | None:
        """Undoes the effects since the last commit."""


class SqliteLog:
    """A `Log` in the table `tickspool_progress`. Make the effects through its connection, and do not commit them."""

    def __init__(self, connection: sqlite3.Connection, name: str = "default") -> None:
        autocommit = getattr(connection, "autocommit", None)
        if autocommit is True or (connection.isolation_level is None and autocommit is not False):
            raise InvalidError("the connection commits each statement by itself, so a crash could repeat effects")
        self._connection, self._name = connection, name
        self._record: bytes | None = None

    def __str__(self) -> str:
        return f"the row {self._name!r} of tickspool_progress"

    def load(self) -> bytes | None:
        with self._connection as connection:
            connection.execute("create table if not exists tickspool_progress (name text primary key, record blob)")
            connection.execute("insert or ignore into tickspool_progress (name) values (?)", [self._name])
            cursor = connection.execute("select record from tickspool_progress where name = ?", [self._name])
            cursor.row_factory = None
            record: bytes | None = cursor.fetchone()[0]
        self._record = record
        return record

    def commit(self, record: bytes) -> None:
        with self._connection as connection:
            update = "update tickspool_progress set record = ? where name = ? and record is ?"
            if connection.execute(update, [record, self._name, self._record]).rowcount != 1:
                raise LogError(f"cannot use {self}: another process has changed it; open the consumer again")
        self._record = record

    def rollback(self) -> None:
        self._connection.rollback()
