"""Starts the corpora of the targets that read the client protocol, from its recordings."""

import json
from pathlib import Path

FUZZ = Path(__file__).parent
CONTROL_TYPES = (1, 15)
PUT_TYPE = 2
PUT_HAS_PROPERTIES = 0x20
EVENT_HEADER_BYTES = 8
PUT_HEADER_BYTES = 36


def save(target: str, number: int, seed: bytes) -> None:
    """Write one input of a target."""
    folder = FUZZ / "corpus" / target
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"recorded-{number}").write_bytes(seed)


def main() -> None:
    """Give each recorded event to the targets that read its kind."""
    for number, line in enumerate((FUZZ.parent / "wire/tests/recordings.jsonl").read_text().splitlines()):
        event = bytes.fromhex(json.loads(line)[3])
        kind, body = event[4] & 0x3F, event[EVENT_HEADER_BYTES:]
        if kind in CONTROL_TYPES:
            save("control", number, body)
        else:
            save("events", number, event)
        if kind == PUT_TYPE and body[0] & PUT_HAS_PROPERTIES:
            save("properties", number, body[PUT_HEADER_BYTES:])


if __name__ == "__main__":
    main()
