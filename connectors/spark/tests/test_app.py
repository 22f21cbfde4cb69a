"""The reader of an app, against a real broker."""

import contextlib
import shutil
import signal
import subprocess
import time
import urllib.request
from datetime import UTC, datetime, timedelta

import pytest
from blazingmq import QueueOptions
from pyspark.sql.datasource import CaseInsensitiveDict
from pyspark.sql.streaming.datasource import ReadAllAvailable, ReadMaxRows
from pyspark.sql.types import StructType
from query import URI, Query

from harness import PATIENCE, Message, numbered
from pyspark_tickspool import DefaultSource, TickspoolError, _app


@pytest.fixture
def query(broker, connect, monkeypatch):
    monkeypatch.setattr(_app, "IDLE_SECONDS", 0.3)
    monkeypatch.setattr(_app, "REOPEN_SECONDS", 0.3)
    broker.define("ticks", exposeSequence=True)
    query = Query(broker)
    yield query
    query.close()


@pytest.fixture
def post(connect):
    def post(messages, uri=URI):
        sdk = connect().writer(uri)
        guids = sdk.send(uri, messages)
        sdk.session.stop()
        return guids

    return post


@pytest.fixture
def left(connect, post):
    """The numbers that are still in the queue."""

    def left():
        post([Message(b"-1")])
        sdk = connect().reader(URI)
        return list(iter(lambda: int(sdk.receive(1)[0].payload), -1))

    return left


def crash(broker):
    broker.kill()
    broker.start()


def replace_data(broker, backup=None):
    broker.stop()
    shutil.rmtree(broker.folder / "data")
    if backup:
        backup.rename(broker.folder / "data")
    broker.start()


def test_a_row_has_the_payload_properties_guid_sequence_and_arrival(query, post):
    properties = {
        "sym": ("STRING", "£/€"),
        "qty": ("INT64", -300),
        "live": ("BOOL", True),
        "side": ("CHAR", b"B"),
        "raw": ("BINARY", b"\0\xff"),
    }
    guids = post([Message(b"1", properties), Message(b"2")])
    query.restart().read(2)
    assert [(row["payload"], row["guid"], row["sequence"], dict(row["properties"])) for row in query.rows] == [
        (b"1", guids[0], 1, {"sym": "£/€", "qty": "-300", "live": "true", "side": "42", "raw": "00ff"}),
        (b"2", guids[1], 2, {}),
    ]
    assert abs(datetime.now(UTC) - query.rows[0]["arrival"]) < timedelta(minutes=2)


def test_only_what_spark_has_committed_is_confirmed(query, post, left):
    post(numbered(range(20)))
    done = query.restart().read(1)
    query.begin_batch()
    query.close()
    assert left() == list(range(len(done), 20))


def test_an_idle_stream_gets_one_empty_batch_which_confirms_the_last(query, post, left):
    post(numbered(range(3)))
    query.restart().read(3)
    query.restart().settle()
    for _ in range(3):
        time.sleep(_app.IDLE_SECONDS)
        assert not query.step()
    query.close()
    assert (query.numbers, left()) == ([0, 1, 2], [])


@pytest.mark.parametrize("commit", [False, True])
@pytest.mark.parametrize("crashes_broker", [False, True])
def test_a_replayed_batch_has_the_same_rows(broker, query, post, left, commit, crashes_broker):
    post(numbered(range(30)))
    query.restart().read(7)
    rows = query.begin_batch(commit=commit)
    query.close()
    if crashes_broker:
        crash(broker)
    # A window of four messages would hold neither this batch nor the one before it.
    assert query.restart(maxMessagesPerBatch=1, maxBytesPerBatch=1).fetch() == rows
    assert query.read(30) == list(range(30))
    query.settle()
    query.close()
    assert left() == []


def test_a_broker_that_is_killed_at_each_step_repeats_nothing(broker, query, post, left):
    post(numbered(range(60)))
    query.restart().read(5)
    crash(broker)
    query.read(15)
    # The commit of one batch and the rows of the next fall in the outage.
    query.begin_batch(commit=False)
    broker.kill()
    query.reader.commit(query.offsets[-2])
    query.step()
    broker.start()
    assert query.read(60) == list(range(60))
    query.settle()
    query.close()
    assert left() == []


def test_messages_that_overfill_the_window_all_come(query, post):
    post([Message(b"%9000d" % number) for number in range(3)])
    assert query.restart(maxBytesPerBatch=1000).read(3) == [0, 1, 2]
    assert max(map(len, query.batches)) == 1


def test_a_large_batch_is_split_among_partitions(query, post):
    post([Message(b"%*d" % (3 << 20, number)) for number in range(5)])
    query.restart().plan(limit=ReadAllAvailable())
    partitions = query.reader.partitions(query.reader.initialOffset(), query.offsets[0])
    assert [rows["sequence"].to_pylist() for it in partitions for rows in query.reader.read(it)] == [[1, 2, 3], [4, 5]]


def test_gaps_from_an_app_subscription_are_passed_and_replayed(broker, query, post):
    odd = {"appId": "spark", "expression": {"version": "E_VERSION_1", "text": "n % 2 == 1"}}
    broker.define("ticks", exposeSequence=True, mode={"fanout": {"appIDs": ["spark", "rest"]}}, subscriptions=[odd])
    post([Message(b"%d" % number, {"n": ("INT32", number)}) for number in range(30)])
    query.restart(queue=f"{URI}?id=spark").read(3)
    rows = query.begin_batch()
    assert query.restart().fetch() == rows
    assert query.read(15) == list(range(1, 30, 2))
    assert [row["sequence"] for row in query.rows] == list(range(2, 31, 2))


@pytest.mark.parametrize("confirms", [False, True])
def test_messages_that_another_reader_holds_are_not_passed(query, connect, post, confirms):
    post(numbered(range(40)))
    other = connect().reader(URI, max_unconfirmed_messages=3)
    held = [other.messages.get(timeout=PATIENCE) for _ in range(3)]
    other.session.configure_queue(URI, QueueOptions(max_unconfirmed_messages=0))
    query.restart(timeoutSeconds=2).fails("message 3 has not come in 2 s.* Another reader")
    assert query.offsets == []

    # The reader's window is now full of later messages.
    for message in held if confirms else []:
        other.session.confirm(message)
    other.session.stop()
    expected = list(range(3 if confirms else 0, 40))
    assert query.read(len(expected)) == expected


def test_a_second_driver_on_one_checkpoint_gets_its_batch_only_once_the_first_is_gone(broker, query, post):
    post(numbered(range(100)))
    rows = query.restart().begin_batch()
    second = Query(broker)
    second.offsets = query.offsets
    with contextlib.closing(second.restart(timeoutSeconds=2)):
        second.fails("Another reader")
        query.close()
        assert second.fetch() == rows
        assert second.read(100) == list(range(100))


def test_an_ordinary_reader_takes_nothing_from_a_running_query(query, connect, post):
    post(numbered([0]))
    query.restart().read(1)
    other = connect().reader(URI)
    post(numbered(range(1, 40)))
    assert query.read(40) == list(range(40))
    assert other.messages.empty()


def test_a_second_reader_is_refused_where_the_domain_allows_one(broker, query, connect):
    broker.define("ticks", exposeSequence=True, maxConsumers=1)
    connect().reader(URI)
    query.restart().fails(f"cannot open {URI}")


def test_a_batch_that_lost_a_message_is_not_replayed_in_silence(query, connect, post):
    post(numbered(range(10)))
    query.restart().read(1)
    first = int(query.begin_batch()[0]["payload"])
    query.close()
    thief = connect().reader(URI)
    thief.receive(1)
    thief.session.stop()
    query.restart().fails("cannot be replayed: 1 of its")
    assert query.restart(failOnDataLoss=False).read(9) == [number for number in range(10) if number != first]


def test_a_batch_that_has_expired_is_not_replayed_in_silence(broker, query, post):
    post(numbered([0]))
    query.restart().begin_batch()
    query.close()
    broker.define("ticks", exposeSequence=True, messageTtl=1)
    broker.stop()
    time.sleep(2.1)
    broker.start()
    query.restart(timeoutSeconds=3).fails("1 of its 1 messages have expired")


@pytest.mark.parametrize("is_replaying", [False, True])
def test_a_queue_that_was_made_anew_is_an_error_and_loses_nothing(broker, query, post, is_replaying):
    post(numbered(range(3)))
    query.restart().read(3)
    if is_replaying:
        post(numbered([99]))
        query.begin_batch()
    replace_data(broker)
    post(numbered(range(3, 10)))
    query.restart().fails("the epoch has changed")
    assert query.restart(failOnDataLoss=False).read(10) == list(range(10))


def test_a_running_query_confirms_nothing_of_a_queue_that_was_made_anew(broker, query, post, left):
    post(numbered(range(3)))
    query.restart().read(3)
    query.settle()
    replace_data(broker)
    post(numbered([3, 4]))
    query.fails("the epoch has changed")
    query.close()
    assert left() == [3, 4]


def test_a_query_goes_on_after_a_pause_in_which_idle_queues_were_collected(broker, query, connect):
    def has_bystander():
        with urllib.request.urlopen(f"http://{broker.http_address}/metrics") as page:
            return b'queue="bystander"' in page.read()

    broker.stop()
    # A queue is kept in any case while it remembers GUIDs.
    broker.define("ticks", exposeSequence=True, deduplicationTimeMs=100)
    broker.flags = ["--queue-keepalive", "1s"]
    broker.start()
    producer = connect().writer(URI).writer("bmq://priority/bystander")
    producer.send(URI, numbered(range(3)))
    query.restart().read(3)
    query.settle()
    query.close()
    assert has_bystander()
    producer.session.stop()

    deadline = time.monotonic() + PATIENCE
    while has_bystander():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    connect().writer(URI).send(URI, numbered([3, 4]))
    assert query.restart().read(5) == list(range(5))


def test_numbers_that_a_restored_broker_uses_again_are_an_error(broker, query, post):
    post(numbered([0]))
    broker.stop()
    backup = shutil.copytree(broker.folder / "data", broker.folder / "backup")
    broker.start()
    post(numbered([1, 2]))
    query.restart().read(3)
    query.close()
    replace_data(broker, backup)
    post(numbered([3]))
    query.restart().fails("the sequence 2 is in use again")
    assert query.restart(failOnDataLoss=False).read(4) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, '"exposeSequence": true'),
        ({"exposeSequence": True, "consistency": {"eventual": {}}}, "the level quorum"),
        ({"exposeSequence": True, "durability": "memory"}, "the level quorum"),
        ({"exposeSequence": True, "storage": "inMemory"}, "the level quorum"),
    ],
)
def test_an_unfit_domain_is_named(broker, query, post, left, settings, text):
    broker.define("ticks", **settings)
    post(numbered([0]))
    query.restart().fails(text)
    query.close()
    assert left() == [0]


def test_a_message_with_no_room_for_its_number_stops_the_query_at_its_place(query, post, left):
    post([Message(b"0"), Message(b"1", {f"p{index}": ("BOOL", True) for index in range(252)}), Message(b"2")])
    query.restart().fails("too many properties")
    query.close()
    assert (query.numbers, left()) == ([0], [1, 2])


def test_a_broker_that_stays_away_is_an_error(broker, query, post):
    post(numbered([0]))
    query.restart(timeoutSeconds=2).read(1)
    broker.kill()
    query.fails("has been away for 2 s")
    query.restart(timeoutSeconds=1).fails(f"cannot connect to the broker at {broker.address}")
    broker.start()


def test_available_now_reads_what_was_there_and_ends(query, post, left):
    post(numbered(range(50)))
    query.restart().reader.prepareForTriggerAvailableNow()
    post(numbered([50]))
    while query.step():
        pass
    query.close()
    assert (query.numbers, left()) == (list(range(50)), [50])


def test_available_now_fails_if_the_broker_freezes_before_the_end(broker, query, post):
    post(numbered(range(100)))
    query.restart(timeoutSeconds=1).reader.prepareForTriggerAvailableNow()
    query.step()
    broker.process.send_signal(signal.SIGSTOP)
    with pytest.raises(TickspoolError, match=r"has been away|has not come"):
        while query.step():
            pass
    broker.process.send_signal(signal.SIGCONT)
    assert query.restart(timeoutSeconds=20).read(100) == list(range(100))


def test_available_now_ends_when_the_last_messages_have_gone_from_the_app(broker, query, post):
    post(numbered(range(30)))
    query.restart().reader.prepareForTriggerAvailableNow()
    query.step()
    subprocess.run([broker.program, "queue", "purge", URI, "--yes", "--broker", broker.address], check=True)
    while query.step():
        pass
    assert 5 <= len(query.rows) < 30


def test_sparks_limit_decides_the_size_of_a_batch(query, post):
    post(numbered(range(100)))
    query.restart().reader.prepareForTriggerAvailableNow()
    assert len(query.begin_batch(limit=ReadMaxRows(2))) == 2
    assert len(query.begin_batch(limit=ReadAllAvailable())) == 98
    post(numbered(range(100, 150)))
    assert len(query.restart().begin_batch(limit=ReadAllAvailable())) == 50


def test_a_new_checkpoint_takes_over_an_app_only_when_told_to(query, post):
    post(numbered(range(3)))
    query.restart().read(3)
    query.settle()
    post(numbered([3, 4]))
    query.offsets, query.batches = [], []
    query.restart().fails("an earlier one has read.*takeOverApp")
    assert query.restart(takeOverApp=True).read(2) == [3, 4]


def test_an_app_keeps_its_checkpoint_when_its_domain_gains_retention(broker, query, post, left):
    post(numbered(range(3)))
    query.restart().read(3)
    broker.define("ticks", exposeSequence=True, retention={})
    post(numbered([3]))
    assert query.restart().read(4) == [0, 1, 2, 3]
    query.settle()
    query.close()
    assert left() == []


def test_a_checkpoint_of_the_first_release_goes_on(query, post):
    post(numbered(range(5)))
    third = query.restart(maxMessagesPerBatch=3).begin_batch(limit=ReadAllAvailable())[2]
    epoch, arrival_ns = query.offsets[0]["epoch"], int(third["arrival"].timestamp() * 1e9) + 2000
    saved = {"epoch": epoch, "sequence": 3, "arrival_ns": arrival_ns, "messages": 3, "bytes": 3, "flushes": 0}
    query.offsets, query.batches = [{"queue": URI, **saved}], []
    assert query.restart().read(5) == list(range(5))


def test_a_checkpoint_that_is_damaged_or_another_queues_is_refused(query):
    good = query.restart().reader.initialOffset()
    damaged = [{}, [], 7, {"offset": 7}, good | {"more": 1}, good | {"queue": 1}]
    damaged += [good | {"sequence": value} for value in (-1, "1", 1.5, True, None)]
    for offset in damaged:
        query.offsets, query.batches = [offset], []
        query.fails("the checkpoint is damaged")
    query.offsets = [good | {"queue": f"{URI}?id=other"}]
    query.fails(r"belongs to bmq://ticks/q\?id=other")


@pytest.mark.parametrize(
    "wrong",
    [
        {"queue": "ticks"},
        {"broker": "tcp://127.0.0.1:1"},
        {"broker": "127.0.0.1"},
        {"maxMessagesPerBatch": "0"},
        {"maxBytesPerBatch": "1MiB"},
        {"timeoutSeconds": "-1"},
        {"failOnDataLoss": "no"},
        {"startingOffsets": "2026-03-02T09:30"},
        {"endingOffsets": "earliest"},
        {"user": "desk"},
        {"brokers": "127.0.0.1:1"},
    ],
)
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(TickspoolError, match=f"the option '{next(iter(wrong))}'"):
        DefaultSource(CaseInsensitiveDict({"queue": URI} | wrong)).schema()


def test_a_schema_of_the_users_is_refused():
    with pytest.raises(TickspoolError, match="fixed schema"):
        DefaultSource(CaseInsensitiveDict({"queue": URI})).streamReader(StructType())
