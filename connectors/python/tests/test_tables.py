"""A replay as a table."""

import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import duckdb
import pandas
import polars
import pyarrow as pa
import pytest

import tickspool

FEED = "bmq://local.feed/ticks"
ROOT = Path(__file__).parents[3]


def post(client, rows, payload=b"tick"):
    for properties in rows:
        client.post(FEED, payload, properties=properties)
    client.flush()


def test_pyarrow_pandas_polars_and_duckdb_take_it_as_it_is(client):
    post(client, [{"sym": "A", "px": Decimal("99.5")}, {"sym": "B", "px": Decimal("101.25"), "qty": 300}])
    ticks = client.replay(FEED)
    table = pa.table(ticks)
    assert (len(ticks), ticks.columns) == (2, ["sequence", "arrival", "payload", "sym", "px", "qty"])
    types = [pa.int64(), pa.timestamp("ns", "UTC"), pa.binary(), pa.string(), pa.decimal128(38, 2), pa.int64()]
    assert table.schema.types == types
    assert table.drop_columns("arrival").to_pylist() == [
        {"sequence": 1, "payload": b"tick", "sym": "A", "px": Decimal("99.50"), "qty": None},
        {"sequence": 2, "payload": b"tick", "sym": "B", "px": Decimal("101.25"), "qty": 300},
    ]
    assert pandas.DataFrame.from_arrow(ticks).px.sum() == Decimal("200.75")
    assert polars.DataFrame(ticks)["px"].sum() == Decimal("200.75")
    assert duckdb.sql("select sum(px), count(qty) from ticks").fetchall() == [(Decimal("200.75"), 1)]


def test_a_range_is_given_by_numbers_times_a_filter_or_the_last_values(client):
    def sequences(**options):
        return sorted(pa.table(client.replay(FEED, **options))["sequence"].to_pylist())

    assert pa.table(client.replay(FEED)).shape == (0, 3)
    for number in range(1, 6):
        client.send(FEED, b"tick", properties={"sym": "AB"[number % 2], "px": Decimal(98 + number)})
    arrivals = pandas.DataFrame.from_arrow(client.replay(FEED)).arrival
    assert sequences(start=2, until=4) == sequences(start=arrivals[1], until=arrivals[3]) == [2, 3, 4]
    assert sequences(subscription="px > 100") == [3, 4, 5]
    assert sequences(start="last-values") == [4, 5]
    assert sequences(start=timedelta(), until=datetime.now(UTC)) == []
    assert client.extent(FEED, 3) == client.extent(FEED, arrivals[2])
    assert client.extent(FEED, 3)[:2] == (5, (next(client.consume(FEED, start=1)).epoch, 2))


@pytest.mark.parametrize("kept_bytes_max", [1 << 30, 0])
def test_columns_that_appear_or_widen_late_reach_every_row_whether_it_is_kept_or_read_again(
    client, monkeypatch, kept_bytes_max
):
    monkeypatch.setattr(tickspool._tables, "KEPT_BYTES_MAX", kept_bytes_max)
    rows = [{"px": 100}, {"px": Decimal("0.5")}, {"live": True}, {"px": 7}, {"raw": b"\0", "px": Decimal("1.125")}]
    # Two of these end a batch.
    for properties in rows:
        client.send(FEED, b"x" * (9 << 20), properties=properties, compression="lz4")
    ticks = client.replay(FEED)
    post(client, [{"px": "later"}])
    for _ in range(2):
        table = pa.table(ticks)
        table.validate(full=True)
        assert table["px"].num_chunks == 3
        assert table.select(["px", "live", "raw"]).to_pylist() == [
            dict.fromkeys(["px", "live", "raw"]) | it for it in rows
        ]


def test_a_property_whose_type_changes_is_named_and_can_be_left_out_or_read_as_text(client):
    post(client, [{"px": Decimal("1.5"), "payload": 1, "properties.payload": True}, {"px": "n/a", "raw": b"\xff"}])
    with pytest.raises(tickspool.PropertyTypeError, match='"px" is a string in message 2, and was a number before'):
        client.replay(FEED)
    names = client.replay(FEED, columns=["payload", "properties.payload"]).columns
    assert names[2:] == ["payload", "properties.payload", "properties.properties.payload"]
    messages = list(client.consume(FEED, start="oldest", until="now"))
    for table in client.replay(FEED, as_map=True), tickspool.table(messages, as_map=True):
        assert pa.table(table)["guid"].to_pylist() == [message.guid for message in messages]
        assert [dict(it) for it in pa.table(table)["properties"].to_pylist()] == [
            {"px": "1.5", "payload": "1", "properties.payload": "true"},
            {"px": "n/a", "raw": "ff"},
        ]


def test_what_no_table_can_hold_is_an_error(broker, client):
    post(client, [{"px": 2**62}, {"px": Decimal("1E-28")}])
    with pytest.raises(tickspool.PropertyTypeError, match='"px" needs more than 38 digits in message 2'):
        client.replay(FEED)
    post(client, [{f"p{row}.{it}": 1 for it in range(250)} for row in range(5)])
    with pytest.raises(tickspool.DataError, match="over 1024 properties"):
        client.replay(FEED, start=3)
    with pytest.raises(tickspool.InvalidError, match="list of the names"):
        client.replay(FEED, columns="px")


def test_the_quick_start_and_the_example_run(broker):
    broker.define_built_in()

    def run(*arguments):
        return subprocess.run(
            [sys.executable, *arguments], cwd=broker.folder, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    page = (ROOT / "docs" / "python.md").read_text()
    code, output = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "text"))
    assert run("-c", code.replace("127.0.0.1:30114", broker.address)) == output
    printed = run(
        ROOT / "connectors" / "python" / "examples" / "vwap.py", "--broker", broker.address, "--invent", "500"
    )
    assert re.match(r"\d+ trades of VOD.L, at a VWAP of \d+\.\d{4}", printed)
    assert "VWAP" in (broker.folder / "vwap.svg").read_text()
