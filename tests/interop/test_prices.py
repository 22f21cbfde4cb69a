"""The official SDK reads a decimal as a string, and its own strings are numbers only to a filter that asks."""

import pytest

from harness import Message

URI = "bmq://priority/q"
PRICES = ["99.50", "101.25", "-0.0000000000000000000000000001"]


def quotes(kind):
    return [Message(px.encode(), {"a": ("INT32", 1), "px": (kind, px), "sym": ("STRING", "VOD.L")}) for px in PRICES]


def filter_by(broker, text, **parameters):
    expression = {"version": "E_VERSION_1", "text": text}
    broker.define("filtered", subscriptions=[{"appId": "all", "expression": expression}], **parameters)
    return "bmq://filtered/q"


def test_the_sdk_reads_a_decimal_as_a_string(connect, rust):
    rust.send(URI, quotes("DECIMAL"))
    assert connect().reader(URI).receive(len(PRICES)) == quotes("STRING")


def test_so_it_does_when_the_broker_adds_properties(broker, connect, rust):
    uri = filter_by(broker, "px > 100", exposeSequence=True)
    rust.send(uri, quotes("DECIMAL"))
    [message] = connect().reader(uri).receive(1)
    assert message.properties["px"] == ("STRING", "101.25")
    assert "tickspool.sequence" in message.properties


@pytest.mark.parametrize(
    ("text", "price"),
    [('decimal(px) > 100 && sym in ("BP.L", "VOD.L")', "101.25"), ('px > "2" && starts_with(sym, "VO")', "99.50")],
)
def test_a_string_from_the_sdk_is_converted_only_when_asked(broker, connect, rust, text, price):
    uri = filter_by(broker, text)
    connect().writer(uri).send(uri, quotes("STRING"))
    assert rust.receive(uri, 1)[0].properties["px"] == ("STRING", price)
