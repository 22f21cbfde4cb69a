"""The official SDK rides out a restart of the broker."""

import pytest
from blazingmq import AckStatus, session_events

from harness import Broker, Message, numbered

URI = "bmq://priority/q"


@pytest.mark.parametrize("end", [Broker.kill, Broker.stop])
def test_a_restart_in_mid_stream_loses_and_doubles_nothing(broker, connect, rust, end):
    messages = numbered(range(6000))
    producer = connect().writer(URI)
    producer.send(URI, messages[:1000])
    # The end finds these at every stage: unsent, unread, stored without an ACK, and ACKed.
    for message in messages[1000:5000]:
        producer.post(URI, message)
    end(broker)
    producer.wait_for(session_events.ConnectionLost)
    for message in messages[5000:]:
        producer.post(URI, message)
    broker.start()

    assert [producer.ack().status for _ in range(5000)] == [AckStatus.SUCCESS] * 5000
    producer.send(URI, [Message(b"marker")])
    assert rust.receive(URI, 6001) == [*messages, Message(b"marker")]


def test_a_consumer_is_restored_and_gets_again_only_what_it_had_not_confirmed(broker, connect, rust):
    consumer = connect().reader(URI)
    rust.send(URI, numbered(range(10)))
    consumer.receive(4)
    held = consumer.receive(6, confirm=False)
    # The answer to a close vouches for the confirms before it.
    consumer.session.close_queue(URI)
    assert consumer.reader(URI).receive(6, confirm=False) == held

    consumer.wait_for(session_events.Connected)
    broker.kill()
    broker.start()
    assert consumer.wait_for(session_events.StateRestored) == [
        session_events.ConnectionLost,
        session_events.Reconnected,
        session_events.QueueReopened,
        session_events.StateRestored,
    ]
    rust.send(URI, numbered([10]))
    again = consumer.receive(7)
    assert again == numbered(range(4, 11))
    assert [message.guid for message in again[:6]] == [message.guid for message in held]
