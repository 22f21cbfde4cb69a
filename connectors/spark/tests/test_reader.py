"""The reader against a real broker. `Query` stands in for Spark, whose JVM is too slow to start for each case."""

import contextlib
import shutil
import time
import urllib.request
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from blazingmq import QueueOptions
from pyspark.sql.datasource import CaseInsensitiveDict
from pyspark.sql.streaming.datasource import ReadAllAvailable
from pyspark.sql.types import StructType

from harness import PATIENCE, Message, numbered
from pyspark_tickspool import DefaultSource, TickspoolError, _reader, _rows
from pyspark_tickspool._delivery import Delivery

URI = "bmq://ticks/q"


class Query:
    """Makes the calls that Spark makes, in its order, and keeps its checkpoint and its sink."""

    def __init__(self, broker):
        self.options = {"queue": URI, "broker": broker.address, "maxMessagesPerBatch": 5}
        self.reader, self.offsets, self.batches = None, [], []

    def restart(self, **options):
        self.close()
        self.options |= options
        source = DefaultSource(CaseInsensitiveDict({name: str(value) for name, value in self.options.items()}))
        self.reader = source.streamReader(source.schema())
        return self

    def close(self):
        if self.reader:
            self.reader.stop()

    def plan(self, commit=True):
        """Returns whether there is a new batch."""
        start = self.offsets[-1] if self.offsets else self.reader.initialOffset()
        end = self.reader.latestOffset(start, ReadAllAvailable())
        if end != start:
            if self.offsets and commit:
                self.reader.commit(start)
            self.offsets.append(end)
        return end != start

    def fetch(self):
        """The rows of the last batch that was planned."""
        start, end = [self.reader.initialOffset(), *self.offsets][-2:]
        partitions = self.reader.partitions(start, end)
        return [row for partition in partitions for rows in self.reader.read(partition) for row in rows.to_pylist()]

    def step(self):
        is_due = len(self.batches) < len(self.offsets) or self.plan()
        if is_due:
            self.batches.append(self.fetch())
        return is_due

    def run_until(self, is_done):
        deadline = time.monotonic() + PATIENCE
        while not is_done():
            assert time.monotonic() < deadline, f"stuck after {self.numbers}"
            if not self.step():
                time.sleep(0.01)

    def read(self, total):
        self.run_until(lambda: len(self.rows) >= total)
        return self.numbers

    def settle(self):
        """Runs until the empty batch that follows the last messages."""
        self.run_until(lambda: self.batches and not self.batches[-1])

    def begin_batch(self, **how):
        """Plans a batch and leaves it unfinished. Returns its rows."""
        deadline = time.monotonic() + PATIENCE
        while not self.plan(**how):
            assert time.monotonic() < deadline
        return self.fetch()

    def fails(self, text):
        with pytest.raises(TickspoolError, match=text):
            self.run_until(lambda: False)

    @property
    def rows(self):
        return [row for batch in self.batches for row in batch]

    @property
    def numbers(self):
        return [int(row["payload"]) for row in self.rows]


@pytest.fixture
def query(broker, connect, monkeypatch):
    monkeypatch.setattr(_reader, "IDLE_SECONDS", 0.3)
    monkeypatch.setattr(_reader, "REOPEN_SECONDS", 0.3)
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
        time.sleep(_reader.IDLE_SECONDS)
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


def test_a_large_batch_is_split_among_partitions():
    def delivery(number):
        message = SimpleNamespace(data=bytes([number]) * (3 << 20), properties={}, guid=bytes(16))
        return Delivery(message, epoch=2, sequence=number, arrival_ns=0, previous=0, size=len(message.data))

    partitions = _rows.pack([delivery(number) for number in range(7)])
    sequences = [rows["sequence"].to_pylist() for partition in partitions for rows in _rows.unpack(partition)]
    assert sequences == [[0, 1, 2], [3, 4, 5], [6]]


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
        {"brokers": "127.0.0.1:1"},
    ],
)
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(TickspoolError, match=f"the option '{next(iter(wrong))}'"):
        DefaultSource(CaseInsensitiveDict({"queue": URI} | wrong)).schema()


def test_a_schema_of_the_users_is_refused():
    with pytest.raises(TickspoolError, match="fixed schema"):
        DefaultSource(CaseInsensitiveDict({"queue": URI})).streamReader(StructType())
