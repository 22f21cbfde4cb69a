"""Posting and consuming, and what bad input, Ctrl-C and `fork` get."""

import ast
import asyncio
import gc
import itertools
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest

import tickspool
from harness import PATIENCE, Message
from tls_harness import ACCESS, run

URI = "bmq://priority/q"
FEED = "bmq://local.feed/ticks"


def payloads(messages):
    return [message.payload for message in messages]


def left(client, uri=URI):
    """What is still in the queue."""
    with client.consume(uri) as consumer:
        return payloads(consumer.receive(PATIENCE) for _ in range(consumer.extent.pending))


def run_script(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_each_type_of_property_comes_back_as_it_was_and_a_filter_compares_prices(client):
    properties = {"sym": "£/€", "qty": -(2**63), "live": True, "raw": b"\0\xff", "px": Decimal("101.250")}
    client.post(URI, "cheap", properties={"px": Decimal("99.5")})
    ack = client.send(URI, bytearray(b"dear" * 1000), properties=properties, compression="lz4")
    message = next(client.consume(URI, subscription="px > 100"))
    assert (message.payload, message.guid, message.sequence) == (b"dear" * 1000, ack.guid, 2)
    assert list(map(repr, message.properties.items())) == list(map(repr, properties.items()))
    assert (message.get("sym"), message.get("other"), message.failed_attempts) == ("£/€", None, 0)
    assert abs(datetime.now(UTC) - message.arrival) < timedelta(minutes=2)
    message.confirm()
    assert left(client) == [b"cheap"]


def test_the_official_sdk_and_this_package_read_each_other(client, connect):
    sdk = connect().writer(URI)
    sdk.send(URI, [Message(b"theirs", {"side": ("CHAR", b"B"), "n": ("SHORT", 7)})])
    with client.consume(URI) as consumer:
        message = next(consumer)
        assert message.properties == {"side": b"B", "n": 7}
        message.confirm()
    client.send(URI, b"ours", properties={"px": Decimal("1E-7")})
    assert connect().reader(URI).receive(1) == [Message(b"ours", {"px": ("STRING", "0.0000001")})]


def test_a_loop_that_is_left_gives_the_rest_back_in_order(client):
    for number in range(5):
        client.post(URI, str(number))
    client.flush()
    for number in range(3):
        for message in client.consume(URI):
            assert (message.payload, message.failed_attempts) == (b"%d" % number, 0)
            if number < 2:
                message.confirm()
            break
    assert left(client) == [b"2", b"3", b"4"]
    with pytest.raises(tickspool.ClosedError, match="taken it back"):
        message.confirm()


def test_a_key_is_stored_once_and_a_failure_is_raised_once(broker, client):
    broker.define("small", queue_limits={"messages": 1, "bytes": 1000})
    uri = "bmq://small/q"
    assert [client.send(uri, b"1", key="trade-1").is_duplicate for _ in range(2)] == [False, True]
    with pytest.raises(tickspool.PostError, match="quota") as raised:
        client.send(uri, b"2")
    assert (len(raised.value.guid), raised.value.is_in_doubt) == (16, False)
    client.flush()
    client.post(uri, b"3")
    client.post(uri, b"4")
    for call in client.flush, client.close:
        with pytest.raises(tickspool.PostError):
            call()


def test_a_rejected_message_comes_again_and_a_restart_loses_nothing(broker, client):
    broker.define("priority", redeliveryDelayMs=0)
    consumer = client.consume(URI)
    client.send(URI, b"1")
    next(consumer).reject()
    message = next(consumer)
    assert message.failed_attempts == 1
    broker.kill()
    ack = client.post(URI, b"2")
    broker.start()
    ack.wait()
    assert sorted(payloads(itertools.islice(consumer, 2))) == [b"1", b"2"]
    assert consumer.receive(0.01) is None


def test_last_values_come_between_their_marks(client):
    for sym, px in ("A", 1), ("B", 2), ("A", 3), ("C", 4):
        client.send(FEED, b"quote", properties={"sym": sym, "px": px})
    client.send(FEED, b"gone", properties={"sym": "C"}, delete=True)
    begin, *values, end = itertools.islice(client.consume(FEED, start="last-values").updates(), 4)
    assert (begin.kind, end) == ("snapshot-begin", tickspool.Event("snapshot-end", 5, 0))
    assert {it.get("sym"): it.get("px") for it in values if it.is_snapshot} == {"A": 3, "B": 2}
    after = tickspool.Position(values[0].epoch, 3)
    assert [it.is_delete for it in client.consume(FEED, start=after, until="now")] == [False, True]


def test_threads_share_a_client_and_one_can_close_what_another_waits_for(client):
    consumer, received, raised = client.consume(URI), [], []

    def receive():
        try:
            for message in consumer:
                received.append(message.payload)
                message.confirm()
                everything.release()
        except tickspool.ClosedError as error:
            raised.append(error)

    def post():
        # These outgrow the room for posts on their way.
        for _ in range(20):
            client.post(URI, b"x" * 200_000)

    everything = threading.Semaphore(0)
    threads = [threading.Thread(target=work) for work in (receive, post, post, post)]
    for thread in threads:
        thread.start()
    assert all(everything.acquire(timeout=PATIENCE) for _ in range(60))
    consumer.close()
    for thread in threads:
        thread.join(PATIENCE)
    assert (len(received), len(raised), left(client)) == (60, 1, [])


def test_asyncio_posts_and_receives_at_once_and_a_cancelled_wait_loses_nothing(broker):
    broker.define_built_in()

    async def story():
        async with await tickspool.aio.connect(broker.address) as client:
            consumer, received = await client.consume(URI), []
            sends = asyncio.gather(*(client.send(URI, str(number)) for number in range(200)))
            while len(received) < 200:
                task = asyncio.ensure_future(anext(consumer))
                await asyncio.sleep(0)
                if not task.cancel():
                    received.append(int(task.result().payload))
                    task.result().confirm()
                await asyncio.wait([task])
            assert len({ack.guid for ack in await sends}) == 200
            await (await client.post(FEED, b"1", properties={"sym": "A"}))
            assert len(await client.replay(FEED)) == 1
            assert [it.payload async for it in await client.consume(FEED, start="oldest", until="now")] == [b"1"]
            assert [it async for it in await client.consume("bmq://priority/empty", timeout=0.01)] == []
            return received

    assert sorted(asyncio.run(story())) == list(range(200))


def test_bad_input_is_named_and_the_client_goes_on(client):
    def post(payload=b"x", **options):
        return lambda: client.send(URI, payload, **options)

    def consume(uri=FEED, **options):
        return lambda: client.consume(uri, **options)

    wrong_type, invalid = tickspool.PropertyTypeError, tickspool.InvalidError
    cases = [
        (post(properties={"px": 101.25}), wrong_type, '"px" is of type float.*Decimal'),
        (post(properties={"px": None}), wrong_type, '"px" is of type NoneType'),
        (post(properties={1: 2}), wrong_type, "name must be a str"),
        (post(properties=[("a", 1)]), wrong_type, "must be a dict"),
        (post(7), wrong_type, "payload must be bytes or str, not int"),
        (post(properties={"n": 2**63}), invalid, "64-bit"),
        (post(properties={"px": Decimal("NaN")}), invalid, "NaN"),
        (post(properties={"px": Decimal(1) / 3 / 1000}), invalid, "28 digits"),
        (post(properties={"_n": 1}), invalid, "start with a letter"),
        (post(properties={f"p{it}": 1 for it in range(256)}), invalid, "255"),
        (post(b""), invalid, "empty"),
        (post(number=-1), invalid, "whole number"),
        (post(number=1), invalid, "producer"),
        (post(compression="gzip"), invalid, "lz4 or zlib"),
        (lambda: client.send("orders", b"x"), invalid, "bmq://"),
        (lambda: client.send("bmq://nowhere/q", b"x"), tickspool.RefusedError, "nowhere"),
        (consume(subscription="px >"), tickspool.RefusedError, "syntax error"),
        (consume(start="newest"), invalid, "'oldest'"),
        (consume(start=datetime(2026, 3, 2)), invalid, "time zone"),
        (consume(start=99), tickspool.DataError, "no message 99"),
        (consume(window=-1), invalid, "window"),
        (consume(URI, start="oldest"), tickspool.RefusedError, "retention"),
        (lambda: client.consume(URI).receive(-1), invalid, "timeout"),
        (lambda: client.consume(URI).receive(float("nan")), invalid, "timeout"),
        (lambda: tickspool.connect("127.0.0.1"), invalid, "host:port"),
        (lambda: tickspool.connect(("127.0.0.1", 1)), invalid, "must be a str"),
        (lambda: tickspool.connect("127.0.0.1:1", user="me"), invalid, "password"),
    ]
    for call, kind, text in cases:
        with pytest.raises(kind, match=text):
            call()
    client.send(URI, b"sound")
    assert left(client) == [b"sound"]


def test_everything_that_is_closed_says_so(broker, client):
    consumer = client.consume(URI)
    client.send(URI, b"1")
    client.close()
    client.close()
    calls = [consumer.receive, client.flush, lambda: client.post(URI, b"2"), lambda: client.post(FEED, b"2")]
    calls += [lambda it=it: it(FEED) for it in (client.consume, client.replay, client.extent, client.at_least_once)]
    for call in calls:
        with pytest.raises(tickspool.ClosedError, match="closed"):
            call()
    broker.stop()
    with pytest.raises(tickspool.ConnectError, match=broker.address):
        tickspool.connect(broker.address)
    broker.start()


def test_a_client_that_is_collected_closes_cleanly(broker, client):
    tickspool.connect(broker.address).post(URI, b"1")
    gc.collect()
    assert left(client) == [b"1"]


def test_ctrl_c_ends_each_kind_of_wait_and_the_exit_sends_what_is_left(broker, client):
    script = f"""
import os, signal, sys, threading, tickspool
client = tickspool.connect(sys.argv[1])
consumer, mode = client.consume("bmq://priority/idle"), client.at_most_once("bmq://priority/idle")
for wait in consumer.receive, lambda: next(mode), lambda: client.replay("{FEED}", until=99):
    # The timer's thread can run only if the wait has released the GIL.
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        wait()
    except KeyboardInterrupt:
        print("interrupted")
client.post("{URI}", b"last")
"""
    assert run_script(script, broker.address) == "interrupted\n" * 3
    assert left(client) == [b"last"]


def test_a_signals_handler_can_close_the_consumer_that_it_interrupts(broker):
    script = f"""
import os, signal, sys, threading, tickspool
for kind in tickspool.Client.consume, tickspool.Client.at_least_once:
    client = tickspool.connect(sys.argv[1])
    signal.signal(signal.SIGTERM, lambda *_: client.close())
    consumer = kind(client, "{URI}")
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGTERM]).start()
    try:
        next(consumer)
    except tickspool.ClosedError:
        print("closed")
"""
    assert run_script(script, broker.address) == "closed\n" * 2


def test_a_child_cannot_use_its_parents_client_or_harm_it_and_can_make_its_own(broker):
    script = f"""
import gc, os, sys, warnings, tickspool
warnings.simplefilter("ignore", DeprecationWarning)
client = tickspool.connect(sys.argv[1])
consumer, mode = client.consume("{URI}"), client.at_least_once("bmq://priority/other")
ack = client.post("{URI}", b"before")
message = next(consumer)
if not os.fork():
    replay = lambda: client.replay("{FEED}")
    for call in message.confirm, consumer.receive, ack.wait, mode.__next__, client.flush, replay:
        try:
            call()
        except tickspool.ClosedError as error:
            print("fork" in str(error))
    del client, consumer, mode, ack, message, call
    gc.collect()
    tickspool.connect(sys.argv[1]).send("{URI}", b"child")
    sys.exit()
assert os.wait()[1] == 0
client.send("bmq://priority/other", b"parent")
print(next(consumer).payload, next(mode).payload)
"""
    assert run_script(script, broker.address) == "True\n" * 6 + "b'child' b'parent'\n"


def test_tls_checks_the_broker_and_a_password_makes_a_user(tls_broker, authority):
    tls_broker.start(access=ACCESS.format(hash=run(tls_broker.program, "hash-password", stdin="secret").stdout.strip()))
    address = f"tls://localhost:{tls_broker.tls_port}"
    with tickspool.connect(address, tls_ca=authority.certificate, user="desk", password="secret") as client:
        client.send(URI, b"order")
        assert left(client) == [b"order"]
    with pytest.raises(tickspool.ConnectError, match="authority"):
        tickspool.connect(address)
    with pytest.raises(tickspool.ConnectError, match="password"):
        tickspool.connect(address, tls_ca=authority.certificate, user="desk", password="guess")


def test_the_stubs_name_all_that_the_native_module_has():
    def public(names):
        return {name for name in names if not name.startswith("_")}

    native = tickspool._native
    stubs = ast.parse(Path(native.__file__).with_name("_native.pyi").read_text()).body
    declared = {it.name: it for it in stubs if isinstance(it, ast.ClassDef | ast.FunctionDef)}
    assert declared.keys() == public(dir(native))
    for name, stub in declared.items():
        members = [it.name for it in stub.body if isinstance(it, ast.FunctionDef)]
        assert public(members) == public(dir(getattr(native, name))), name
