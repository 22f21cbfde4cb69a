"""Messages cross between the official SDK and the Rust client unchanged."""

import random

import blazingmq
import pytest

from harness import Message

URI = "bmq://priority/q"
EVERY_TYPE = {
    "yes": ("BOOL", True),
    "no": ("BOOL", False),
    "side": ("CHAR", b"B"),
    "high": ("CHAR", b"\xff"),
    "tier": ("SHORT", -(2**15)),
    "qty": ("INT32", 2**31 - 1),
    "px": ("INT64", -(2**63)),
    "sym": ("STRING", "VOD.L £"),
    "note": ("STRING", ""),
    "raw": ("BINARY", b"\x00\xff\x04"),
    "none": ("BINARY", b""),
}
MESSAGES = [
    Message(b"every type", EVERY_TYPE),
    # The SDK takes these for one schema, as it does the same name with another type.
    Message(b"two names", {"x": ("INT32", 1), "y": ("INT32", 2)}),
    Message(b"one name", {"x_y": ("INT32", 3)}),
    Message(b"another type", {"x_y": ("STRING", "three")}),
    Message(b"the most properties", {f"p{index}": ("INT32", index) for index in range(255)}),
    *(Message(b"\x04" * length) for length in range(1, 6)),
    Message(random.Random(1).randbytes(300_000), EVERY_TYPE),
]
TEXT = b"VOD.L 300 @ 101.25; " * 500
COMPRESSIBLE = [Message(TEXT), Message(TEXT, EVERY_TYPE), Message(b"too short to compress")]


def test_from_the_sdk_to_rust(connect, rust):
    guids = connect().writer(URI).send(URI, MESSAGES)
    received = rust.receive(URI, len(MESSAGES))
    assert received == MESSAGES
    assert [message.guid for message in received] == guids


def test_from_rust_to_the_sdk(connect, rust):
    guids = rust.send(URI, MESSAGES)
    received = connect().reader(URI).receive(len(MESSAGES))
    assert received == MESSAGES
    assert [message.guid for message in received] == guids


def test_two_sdk_producers_whose_schema_ids_clash(connect):
    producers, consumer = [connect().writer(URI), connect().writer(URI)], connect().reader(URI)
    for producer, message in list(zip(producers, MESSAGES, strict=False)) * 3:
        producer.send(URI, [message])
        assert consumer.receive(1) == [message]


def test_zlib_from_the_sdk_reaches_rust_compressed(connect, rust):
    connect(message_compression_algorithm=blazingmq.CompressionAlgorithmType.ZLIB).writer(URI).send(URI, COMPRESSIBLE)
    assert rust.receive(URI, len(COMPRESSIBLE)) == COMPRESSIBLE
    assert rust.wire_bytes < len(TEXT) / 10


@pytest.mark.parametrize("compression", ["zlib", "lz4"])
def test_the_sdk_reads_what_rust_compressed(connect, rust, compression):
    rust.send(URI, COMPRESSIBLE, compression)
    assert rust.wire_bytes < len(TEXT) / 10
    assert connect().reader(URI).receive(len(COMPRESSIBLE)) == COMPRESSIBLE


def test_the_sdk_sees_sequence_numbers_as_properties(broker, connect, rust):
    broker.define("numbered", exposeSequence=True)
    rust.send("bmq://numbered/q", COMPRESSIBLE, "zlib")
    received = connect().reader("bmq://numbered/q").receive(len(COMPRESSIBLE), confirm=False)
    for sequence, message in enumerate(received, start=1):
        assert message.properties.pop("tickspool.sequence") == ("INT64", sequence)
        assert message.properties.pop("tickspool.previous") == ("INT64", sequence - 1)
        assert message.properties.pop("tickspool.epoch")[0] == "INT64"
        assert message.properties.pop("tickspool.arrival")[0] == "INT64"
    assert received == COMPRESSIBLE


def test_a_delivery_names_the_nearest_older_message_that_is_unconfirmed(broker, connect):
    broker.define("numbered", exposeSequence=True)
    uri = "bmq://numbered/q"
    sdk = connect().writer(uri)
    sdk.send(uri, [Message(b"tick")] * 6)
    first = connect().reader(uri)
    for sequence in range(1, 7):
        first.receive(1, confirm=sequence in (1, 3, 4))
    first.session.close_queue(uri)
    properties = [message.properties for message in connect().reader(uri).receive(3, confirm=False)]
    assert [(it["tickspool.previous"][1], it["tickspool.sequence"][1]) for it in properties] == [(0, 2), (2, 5), (5, 6)]
