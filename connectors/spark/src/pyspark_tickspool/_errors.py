"""The one error that the source raises. It reaches the user as text, inside an exception of Spark's."""


class TickspoolError(Exception):
    """The query cannot go on. The text says why, and what to do."""
