"""The Python client for Tickspool. `tickspool.aio` is the same for `asyncio`.

>>> with tickspool.connect("127.0.0.1:30114") as client:
...     client.send("bmq://local.priority/orders", b"buy 300", properties={"sym": "VOD.L"})
...     for message in client.consume("bmq://local.priority/orders"):
...         message.confirm()
"""

from . import aio
from ._blocking import (
    AtLeastOnce,
    AtMostOnce,
    Batch,
    Checkpointed,
    Client,
    Consumer,
    ExactlyOnce,
    PendingAck,
    connect,
)
from ._errors import (
    ClosedError,
    ConnectError,
    DataError,
    Error,
    InvalidError,
    LogError,
    PostError,
    PropertyTypeError,
    RefusedError,
    Timeout,
)
from ._logs import Log, SqliteLog
from ._native import Message, Table
from ._tables import table
from ._values import Ack, Event, Extent, Position

__all__ = [
    "Ack",
    "AtLeastOnce",
    "AtMostOnce",
    "Batch",
    "Checkpointed",
    "Client",
    "ClosedError",
    "ConnectError",
    "Consumer",
    "DataError",
    "Error",
    "Event",
    "ExactlyOnce",
    "Extent",
    "InvalidError",
    "Log",
    "LogError",
    "Message",
    "PendingAck",
    "Position",
    "PostError",
    "PropertyTypeError",
    "RefusedError",
    "SqliteLog",
    "Table",
    "Timeout",
    "aio",
    "connect",
    "table",
]
