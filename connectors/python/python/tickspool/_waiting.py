"""The two ways to wait for a native call.

The client's logic is written once, as coroutines that are given one of them. With `block` a coroutine never suspends,
so `finish` can run it with no event loop.
"""

import asyncio
import itertools
import weakref
from collections.abc import Coroutine
from typing import Any, Protocol, TypeVar

from ._errors import InvalidError
from ._native import Bell, Call

T = TypeVar("T")


class Wait(Protocol):
    async def __call__(self, call: Call[T]) -> T: ...


async def block(call: Call[T]) -> T:
    return call.wait()


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    coroutine.close()
    raise InvalidError("a log whose methods wait for an event loop needs the client in tickspool.aio")


class _Doorman:
    """Wakes the tasks of one event loop when their calls can go on."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.bell = Bell()
        self.waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.bell.fileno(), self._answer)

    def _answer(self) -> None:
        for ticket in self.bell.take():
            if (waiter := self.waiting.get(ticket)) and not waiter.done():
                waiter.set_result(None)


_doormen: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Doorman] = weakref.WeakKeyDictionary()
_tickets = itertools.count()


async def suspend(call: Call[T]) -> T:
    loop, ticket = asyncio.get_running_loop(), next(_tickets)
    doorman = _doormen.get(loop) or _doormen.setdefault(loop, _Doorman(loop))
    try:
        while (outcome := call.poll(doorman.bell, ticket)) is None:
            doorman.waiting[ticket] = loop.create_future()
            await doorman.waiting[ticket]
        return outcome[0]
    finally:
        doorman.waiting.pop(ticket, None)
        call.cancel()
