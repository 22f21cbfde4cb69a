"""The options of `readStream` and `read`, checked."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

import tickspool

from ._errors import TickspoolError

_NAMES = (
    *("queue", "broker", "user", "passwordFile", "allowPlainPassword", "tlsCa", "tlsCert", "tlsKey"),
    *("startingOffsets", "endingOffsets", "subscription", "takeOverApp"),
    *("maxMessagesPerBatch", "maxBytesPerBatch", "timeoutSeconds", "failOnDataLoss"),
)

_ADDRESS = re.compile(r"ipc:.+|(tls://)?[^/]+:\d+")

_log = logging.getLogger(__package__)

Bound = Literal["earliest", "latest"] | int | datetime


@dataclass(frozen=True)
class Options:
    queue: str
    broker: str
    user: str | None
    password_file: str | None
    """Spark shows options in its plans and logs, and pickles them into tasks, so the password itself is never one."""
    allows_plain_password: bool
    tls_files: tuple[str | None, str | None, str | None]
    """The authority, the certificate and its key."""
    starting: Bound
    ending: Bound
    subscription: str | None
    takes_over_app: bool
    batch_messages_max: int | None
    batch_bytes_max: int
    timeout_seconds: int
    fails_on_data_loss: bool

    @classmethod
    def parse(cls, given: Mapping[str, str]) -> Self:
        """Reads Spark's map of options, which ignores the case of a name."""
        known = {name.lower() for name in _NAMES}
        for name in given:
            if name.lower() not in known:
                raise TickspoolError(f"the option {name!r} is unknown; there are {', '.join(_NAMES)}")
        queue = given.get("queue", "")
        if not queue.startswith("bmq://"):
            raise TickspoolError(f"the option 'queue' must be a URI such as bmq://trades/fx?id=spark, not {queue!r}")
        broker = given.get("broker", "127.0.0.1:30114")
        if not all(_ADDRESS.fullmatch(address.strip()) for address in broker.split(",")):
            raise TickspoolError(
                f"the option 'broker' must be HOST:PORT, tls://HOST:PORT or ipc:PATH, or several with commas between"
                f" them, not {broker!r}"
            )
        if ("user" in given) != ("passwordFile" in given):
            raise TickspoolError("the option 'user' and the option 'passwordFile' need each other")
        return cls(
            queue=queue,
            broker=broker,
            user=given.get("user"),
            password_file=given.get("passwordFile"),
            allows_plain_password=_flag(given, "allowPlainPassword", default=False),
            tls_files=(given.get("tlsCa"), given.get("tlsCert"), given.get("tlsKey")),
            starting=_bound(given, "startingOffsets", default="earliest"),
            ending=_bound(given, "endingOffsets", default="latest"),
            subscription=given.get("subscription"),
            takes_over_app=_flag(given, "takeOverApp", default=False),
            batch_messages_max=_count(given, "maxMessagesPerBatch", most=10_000_000),
            batch_bytes_max=_count(given, "maxBytesPerBatch", most=256 << 20) or 32 << 20,
            timeout_seconds=_count(given, "timeoutSeconds", most=86_400) or 120,
            fails_on_data_loss=_flag(given, "failOnDataLoss", default=True),
        )

    def connect(self, reconnect: bool = True) -> tickspool.Client:
        authority, certificate, key = self.tls_files
        return tickspool.connect(
            self.broker,
            user=self.user,
            password=self._password(),
            allow_plain_password=self.allows_plain_password,
            tls_ca=authority,
            tls_cert=certificate,
            tls_key=key,
            timeout=self.timeout_seconds,
            wait_for_broker=self.timeout_seconds if reconnect else 0,
            reconnect=reconnect,
        )

    def report_loss(self, what: object) -> None:
        if self.fails_on_data_loss:
            raise TickspoolError(f"{self.queue}: {what}. Set failOnDataLoss to false to go on with what the queue has")
        _log.warning("%s: %s", self.queue, what)

    def _password(self) -> str | None:
        if self.password_file is None:
            return None
        try:
            return Path(self.password_file).read_text(encoding="utf-8-sig").rstrip("\r\n")
        except (OSError, UnicodeError) as error:
            raise TickspoolError(f"cannot read the passwordFile {self.password_file!r} as UTF-8: {error}") from None


def _count(given: Mapping[str, str], name: str, most: int) -> int | None:
    text = given.get(name)
    if text is not None and not (text.isdecimal() and 1 <= int(text) <= most):
        raise TickspoolError(f"the option {name!r} must be a whole number from 1 to {most}, not {text!r}")
    return None if text is None else int(text)


def _flag(given: Mapping[str, str], name: str, default: bool) -> bool:
    text = given.get(name, str(default)).lower()
    if text not in ("true", "false"):
        raise TickspoolError(f"the option {name!r} must be true or false, not {text!r}")
    return text == "true"


def _bound(given: Mapping[str, str], name: str, default: str) -> Bound:
    text = given.get(name, default).strip()
    match text.lower():
        case "earliest" if default == "earliest":
            return "earliest"
        case "latest":
            return "latest"
        case digits if digits.isdecimal() and 0 < int(digits) < 2**62:
            return int(digits)
    try:
        if (time := datetime.fromisoformat(text)).tzinfo:
            return time
    except ValueError:
        pass
    words = "earliest, latest" if default == "earliest" else "latest"
    raise TickspoolError(
        f"the option {name!r} must be {words}, a sequence number from 1, or a time with its zone such as"
        f" 2026-03-02T09:30:00Z, not {text!r}"
    )
