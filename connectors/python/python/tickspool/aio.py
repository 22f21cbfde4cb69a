"""The client for `asyncio`. It has the blocking one's classes and methods, and awaits where that one blocks.

Every call is safe to cancel, with two exceptions. A cancelled `send` may have posted its message, and a cancelled
`acknowledge` leaves its consumer to be opened again.

>>> async with await tickspool.aio.connect("127.0.0.1:30114") as client:
...     async for message in await client.consume("bmq://local.priority/orders"):
...         message.confirm()
"""

from ._client import Client, PendingAck, connect
from ._consumer import Consumer
from ._modes import AtLeastOnce, AtMostOnce, Batch, Checkpointed, ExactlyOnce

__all__ = [
    "AtLeastOnce",
    "AtMostOnce",
    "Batch",
    "Checkpointed",
    "Client",
    "Consumer",
    "ExactlyOnce",
    "PendingAck",
    "connect",
]
