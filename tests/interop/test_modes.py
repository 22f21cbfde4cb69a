"""The official SDK in each mode, and at the broker's refusals."""

import blazingmq
import pytest
from blazingmq import AckStatus

from harness import ROOMY, Message, numbered

URI = "bmq://priority/q"


def test_priority_consumers_take_turns_and_a_standby_inherits_what_was_unconfirmed(connect):
    standby = connect().reader(URI, consumer_priority=0)
    first, second = connect().reader(URI, consumer_priority=1), connect().reader(URI, consumer_priority=1)
    connect().writer(URI).send(URI, numbered(range(10)))
    confirmed, held = first.receive(5), second.receive(5, confirm=False)
    evens, odds = numbered(range(0, 10, 2)), numbered(range(1, 10, 2))
    assert (confirmed, held) in [(evens, odds), (odds, evens)]

    first.session.close_queue(URI)
    second.session.close_queue(URI)
    assert standby.receive(5) == held


def test_a_paused_consumer_resumes_when_it_is_configured(connect, rust):
    consumer = connect().reader(URI, max_unconfirmed_messages=0)
    rust.send(URI, numbered(range(20)))
    assert rust.receive(URI, 5) == numbered(range(5))
    consumer.session.configure_queue(URI, blazingmq.QueueOptions(max_unconfirmed_messages=2))
    assert consumer.receive(15) == numbered(range(5, 20))


def test_fanout_gives_every_app_every_message(connect, rust):
    uri = "bmq://fanout/q"
    sdk = connect().writer(uri).reader(f"{uri}?id=a")
    sdk.send(uri, numbered(range(5)))
    rust.send(uri, numbered(range(5, 10)))
    assert sdk.receive(10) == numbered(range(10))
    assert rust.receive(f"{uri}?id=b", 10) == numbered(range(10))


def test_one_session_reads_for_two_apps(connect, rust):
    uri = "bmq://fanout/q"
    sdk = connect().reader(f"{uri}?id=a").reader(f"{uri}?id=b")
    rust.send(uri, numbered([1]))
    assert sdk.receive(2) == numbered([1, 1])
    sdk.session.stop()
    rust.send(uri, numbered([2]))
    assert [rust.receive(f"{uri}?id={app}", 1) for app in "ab"] == [numbered([2])] * 2


def test_broadcast_reaches_every_listener_that_is_present(connect, rust):
    uri = "bmq://broadcast/q"
    rust.send(uri, [Message(b"unheard")])
    listeners = [connect().reader(uri, max_unconfirmed_messages=1) for _ in range(2)]
    connect().writer(uri).send(uri, numbered(range(5)))
    rust.send(uri, numbered(range(5, 10)))
    for listener in listeners:
        assert listener.receive(10, confirm=False) == numbered(range(10))


@pytest.mark.parametrize(
    ("limit", "status"), [("messages", AckStatus.LIMIT_MESSAGES), ("bytes", AckStatus.LIMIT_BYTES)]
)
def test_a_full_queue_nacks_until_it_is_consumed(broker, connect, rust, limit, status):
    broker.define("small", queue_limits={**ROOMY, limit: 3})
    uri = "bmq://small/q"
    producer = connect().writer(uri)
    producer.send(uri, numbered(range(3)))
    producer.post(uri, Message(b"3"))
    assert producer.ack().status == status
    assert rust.receive(uri, 3) == numbered(range(3))
    producer.send(uri, numbered([4]))
    assert rust.receive(uri, 1) == numbered([4])


@pytest.mark.parametrize(
    ("uri", "reason"),
    [
        ("bmq://nowhere/q", "nowhere"),
        ("bmq://fanout/q", "name an app"),
        ("bmq://priority/q?id=a", "not a fanout queue"),
        ("bmq://priority/" + "q" * 65, "longer than 64"),
    ],
)
def test_a_refused_open_gives_its_reason_and_the_session_goes_on(connect, uri, reason):
    sdk = connect()
    with pytest.raises(blazingmq.Error, match=reason):
        sdk.reader(uri)
    sdk.writer(URI).send(URI, numbered([1]))


def test_closing_and_stopping_with_traffic_in_flight_does_not_crash_the_sdk(connect):
    for _ in range(10):
        sdk = connect()
        for is_last in (False, True):
            sdk.session.open_queue(URI, read=True, write=True)
            for message in numbered(range(200)):
                sdk.post(URI, message)
            sdk.session.configure_queue(URI, blazingmq.QueueOptions(max_unconfirmed_messages=2000))
            if not is_last:
                sdk.session.close_queue(URI)
                assert [sdk.ack().status for _ in range(200)] == [AckStatus.SUCCESS] * 200
        sdk.session.stop()


def test_a_late_listener_gets_the_last_values_and_then_what_is_live(broker, connect):
    broker.define("quotes", mode={"broadcast": {}}, key="sym", lastValue=True, retention={})
    uri = "bmq://quotes/q"

    def quote(symbol, price, **marks):
        marks = {f"tickspool.{name}": ("BOOL", value) for name, value in marks.items()}
        return Message(str(price).encode(), {"sym": ("STRING", symbol), **marks})

    producer = connect().writer(uri)
    producer.send(uri, [quote("BP.L", 1), quote("VOD.L", 2), quote("BP.L", 3), quote("VOD.L", 4, delete=True)])
    listener = connect().reader(uri)
    assert listener.receive(1) == [quote("BP.L", 3, snapshot=True)]
    live = [quote("AZN.L", 5), quote("BP.L", 6, delete=True)]
    producer.send(uri, live)
    assert listener.receive(2) == live
