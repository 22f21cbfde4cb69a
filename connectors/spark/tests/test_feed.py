"""The reader of a feed, against a real broker."""

import contextlib
import shutil
import subprocess
from datetime import UTC, datetime

import pytest
from pyspark.sql.streaming.datasource import ReadAllAvailable
from query import URI, Query, sent, source_with

import tickspool
from pyspark_tickspool import TickspoolError, _feed
from tls_harness import ACCESS, run


@pytest.fixture
def query(broker, monkeypatch):
    monkeypatch.setattr(_feed, "PARTITION_MESSAGES", 3)
    broker.define("ticks", mode={"broadcast": {}}, retention={})
    with contextlib.closing(Query(broker)) as query:
        yield query


def post(broker, numbers):
    with tickspool.connect(broker.address) as client:
        for number in numbers:
            client.post(URI, str(number), properties={"n": number})


def read_batch(**options):
    source = source_with(**{"queue": URI} | options)
    reader = source.reader(source.schema())
    batches = [rows for partition in reader.partitions() for rows in reader.read(sent(partition))]
    return [int(payload) for rows in batches for payload in rows["payload"].to_pylist()]


def test_offsets_are_sequence_numbers_and_a_batch_is_replayed_after_a_crash_of_both_sides(broker, query):
    post(broker, range(12))
    query.restart().read(5)
    rows = query.begin_batch()
    assert query.offsets[-1] == {"queue": URI, "epoch": query.offsets[0]["epoch"], "sequence": 10}
    broker.kill()
    broker.start()
    assert query.restart().fetch() == rows
    assert query.read(12) == list(range(12))
    assert not query.step()
    assert dict(query.rows[-1]["properties"]) == {"n": "11"}


def test_a_start_at_the_latest_stays_put_when_its_first_batch_is_replayed(broker, query):
    post(broker, range(3))
    assert query.restart(startingOffsets="latest").plan()
    post(broker, [3, 4])
    assert query.restart().read(2) == [3, 4]


def test_available_now_and_once_end_where_the_feed_did(broker, query):
    post(broker, range(12))
    query.restart(startingOffsets=2, subscription="n != 7").reader.prepareForTriggerAvailableNow()
    post(broker, range(12, 30))
    while query.step():
        pass
    assert query.numbers == [1, 2, 3, 4, 5, 6, 8, 9, 10, 11]
    assert len(query.restart().begin_batch(limit=ReadAllAvailable())) == 18


def test_a_batch_read_takes_a_range_by_numbers_or_times(broker, query):
    assert read_batch(broker=broker.address) == []
    times = []
    for numbers in range(4), range(4, 8), range(8, 10):
        post(broker, numbers)
        times.append(datetime.now(UTC).isoformat())
    assert read_batch(broker=broker.address) == list(range(10))
    assert read_batch(broker=broker.address, startingOffsets=3, endingOffsets=99) == list(range(2, 10))
    assert read_batch(broker=broker.address, startingOffsets=times[0], endingOffsets=times[1]) == [4, 5, 6, 7]
    with pytest.raises(TickspoolError, match="retention"):
        read_batch(broker=broker.address, queue="bmq://priority/q")


@pytest.mark.parametrize("is_replaying", [False, True])
def test_messages_that_are_gone_are_an_error_unless_that_is_allowed(broker, query, is_replaying):
    post(broker, range(8))
    query.restart().read(5)
    if is_replaying:
        query.begin_batch()
    subprocess.run([broker.program, "queue", "purge", URI, "--yes", "--broker", broker.address], check=True)
    post(broker, [8])
    query.restart().fails("no longer keeps message 6.*failOnDataLoss")
    assert query.restart(failOnDataLoss=False).read(6) == [0, 1, 2, 3, 4, 8]


@pytest.mark.parametrize("is_replaying", [False, True])
def test_a_feed_that_was_made_anew_is_an_error_even_if_it_is_as_long(broker, query, is_replaying):
    post(broker, range(8))
    query.restart().read(5)
    if is_replaying:
        query.begin_batch()
    broker.stop()
    shutil.rmtree(broker.folder / "data")
    broker.start()
    post(broker, range(100, 110))
    query.restart().fails("made anew")
    assert query.restart(failOnDataLoss=False).read(15)[5:] == list(range(100, 110))


@pytest.mark.parametrize("saved", [b"secret", b"secret\n", b"\xef\xbb\xbfsecret\r\n"])
def test_it_logs_in_over_tls(tls_broker, authority, saved):
    tls_broker.define("ticks", retention={})
    tls_broker.start(access=ACCESS.format(hash=run(tls_broker.program, "hash-password", stdin="secret").stdout.strip()))
    address, file = f"tls://localhost:{tls_broker.tls_port}", tls_broker.folder / "password"
    file.write_bytes(saved)
    with tickspool.connect(address, tls_ca=authority.certificate, user="desk", password="secret") as client:
        client.send(URI, "7")
    assert read_batch(broker=address, tlsCa=authority.certificate, user="desk", passwordFile=file) == [7]
