"""The exceptions. The native part raises these too."""


class Error(Exception):
    """The base of all the others."""

    def __init_subclass__(cls) -> None:
        cls.__module__ = "tickspool"


class ConnectError(Error, ConnectionError):
    """No broker could be reached, or the connection ended and is not made again."""


class RefusedError(Error):
    """The broker refused a queue, or cannot serve it in the way that was asked for."""


class PostError(Error):
    """The broker did not accept a message, or its result is unknown."""

    def __init__(self, text: str, guid: bytes, is_in_doubt: bool) -> None:
        super().__init__(text, guid, is_in_doubt)
        self.guid = guid
        self.is_in_doubt = is_in_doubt
        """Whether the message may be in the queue all the same."""

    def __str__(self) -> str:
        return str(self.args[0])


class DataError(Error):
    """Messages that were asked for are gone, or cannot be read."""


class LogError(Error):
    """A consumer cannot go on from its log or checkpoint."""


class ClosedError(Error):
    """The client or the consumer is closed, or belongs to the process that this one was forked from."""


class Timeout(Error, TimeoutError):
    """The broker did not answer, or took no more posts, within the client's `timeout`."""


class InvalidError(Error, ValueError):
    """An argument makes no sense."""


class PropertyTypeError(InvalidError, TypeError):
    """A property or a payload has a type that cannot be sent, or a property's type changes within a table."""
