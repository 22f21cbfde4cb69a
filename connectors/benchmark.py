"""Measures the Python package and the Spark source, each beside its yardstick, on a broker of its own.

Build the broker and the scenarios first, and install the two connectors, `blazingmq` and `pyarrow`:

    cargo build --release --bin tickspool --example scenarios
    python connectors/benchmark.py
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path

import blazingmq
import pyarrow
from pyspark.sql import SparkSession

import tickspool

BUILT = Path(__file__).parents[1] / "target" / "release"
PAYLOAD = bytes(range(128))
WINDOW = 8192

_numbers = itertools.count()


@contextlib.contextmanager
def broker_in(folder: Path) -> Iterator[str]:
    """It has one shard, and the domains `queue`, `app` and `feed`, all synced."""
    (folder / "domains").mkdir()
    limits = {"messages": 2**32, "bytes": 2**40}
    storage = {"config": {"fileBacked": {}}, "domainLimits": limits, "queueLimits": limits}
    domains: dict[str, dict[str, object]] = {
        "queue": {"mode": {"priority": {}}},
        "app": {"mode": {"priority": {}}, "exposeSequence": True},
        "feed": {"mode": {"broadcast": {}}, "retention": {}},
    }
    for name, settings in domains.items():
        parameters = {"storage": storage, "consistency": {"strong": {}}, **settings}
        (folder / "domains" / f"{name}.json").write_text(json.dumps({"definition": {"parameters": parameters}}))
    command: list[str | Path] = [
        BUILT / "tickspool",
        "serve",
        "--listen",
        "127.0.0.1:0",
        "--admin-listen",
        "127.0.0.1:0",
    ]
    command += ["--cores", str(min(os.sched_getaffinity(0))), "--log-level", "error"]
    command += ["--data-dir", folder / "data", "--domains", folder / "domains"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def rate(count: int, work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return count / (time.perf_counter() - began)


def our_rates(address: str, count: int) -> tuple[float, float]:
    """Of posting until every ACK has come, and of consuming and confirming those messages."""
    uri = f"bmq://queue/q{next(_numbers)}"
    with tickspool.connect(address) as client:

        def post() -> None:
            for _ in range(count):
                client.post(uri, PAYLOAD)
            client.flush()

        def consume() -> None:
            with client.consume(uri, window=WINDOW) as consumer:
                for message in itertools.islice(consumer, count):
                    assert message.payload == PAYLOAD
                    message.confirm()

        return rate(count, post), rate(count, consume)


def sdk_rates(address: str, count: int) -> tuple[float, float]:
    uri, done = f"bmq://queue/q{next(_numbers)}", threading.Semaphore(0)
    acks, messages = itertools.count(1), itertools.count(1)

    def on_ack(ack: blazingmq.Ack) -> None:
        assert ack.status == blazingmq.AckStatus.SUCCESS
        if next(acks) == count:
            done.release()

    def on_message(message: blazingmq.Message, handle: blazingmq.MessageHandle) -> None:
        assert message.data == PAYLOAD
        handle.confirm()
        if next(messages) == count:
            done.release()

    with blazingmq.Session(lambda _: None, on_message, broker=f"tcp://{address}", host_health_monitor=None) as session:

        def post() -> None:
            session.open_queue(uri, write=True)
            for _ in range(count):
                session.post(uri, PAYLOAD, on_ack=on_ack)
            done.acquire()
            session.close_queue(uri)

        def consume() -> None:
            session.open_queue(uri, read=True, options=blazingmq.QueueOptions(max_unconfirmed_messages=WINDOW))
            done.acquire()

        return rate(count, post), rate(count, consume)


def fill(address: str, domain: str, count: int) -> str:
    """A new queue of ticks, each with a symbol, a price and a quantity."""
    uri = f"bmq://{domain}/q{next(_numbers)}"
    ticks: list[dict[str, str | Decimal | int]] = [
        {"sym": f"S{it % 100}", "px": Decimal(10_000 + it) / 100, "qty": it} for it in range(1000)
    ]
    with tickspool.connect(address) as client:
        for properties in itertools.islice(itertools.cycle(ticks), count):
            client.post(uri, PAYLOAD, properties=properties)
    return uri


def report(what: str, rounds: list[tuple[float, float]], against: str, target: float) -> None:
    ours, theirs = (statistics.median(it) for it in zip(*rounds, strict=True))
    ratios = sorted(one / other for one, other in rounds)
    ratio = f"{statistics.median(ratios):.2f}, from {ratios[0]:.2f} to {ratios[-1]:.2f}"
    print(f"{what}: {ours:,.0f} a second, against {theirs:,.0f} for {against}")
    print(f"  median ratio {ratio} (target: at least {target})")


def compare_with_sdk(address: str, rounds: int) -> None:
    rates = [(our_rates(address, 500_000), sdk_rates(address, 50_000)) for _ in range(rounds)]
    for index, what in enumerate(["posting", "consuming"]):
        report(what, [(ours[index], theirs[index]) for ours, theirs in rates], "BlazingMQ's SDK", 5)


def compare_replays(address: str, rounds: int, count: int = 2_000_000) -> None:
    uri = fill(address, "feed", count)

    def rust_rate() -> float:
        return float(
            subprocess.check_output([BUILT / "examples" / "scenarios", "replay-rate", address, uri]).split()[-1]
        )

    with tickspool.connect(address) as client:

        def replay() -> None:
            assert pyarrow.table(client.replay(uri)).shape == (count, 6)

        report(
            "a replay into Arrow", [(rate(count, replay), rust_rate()) for _ in range(rounds)], "the Rust client", 0.5
        )


def measure_spark(address: str, rounds: int, folder: Path) -> None:
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    spark = SparkSession.builder.master("local[2]").config("spark.ui.showConsoleProgress", "false").getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")

    def copy(domain: str, count: int) -> float:
        """From the start of a query to its end, with the default options."""
        uri, sink = fill(address, domain, count), str(folder / f"sink{next(_numbers)}")
        rows = spark.readStream.format("tickspool").load(broker=address, queue=uri)
        writer = rows.writeStream.trigger(availableNow=True).option("checkpointLocation", f"{sink}-checkpoint")
        result = rate(count, lambda: writer.start(sink, format="parquet").awaitTermination())
        assert spark.read.parquet(sink).count() == count
        return result

    # This warms the JVM.
    copy("feed", 200_000)
    for domain, count in ("feed", 3_000_000), ("app", 500_000):
        rates = sorted(copy(domain, count) for _ in range(rounds))
        print(f"Spark to Parquet, {count:,} rows as a {domain}: {', '.join(f'{it:,.0f}' for it in rates)} a second")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the Python package and the Spark source.")
    parser.add_argument("--only", choices=["sdk", "replay", "spark"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    cores = os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory(dir=BUILT) as folder, broker_in(Path(folder)) as address:
        # The clients keep off the broker's core. Spark, which needs more than one, does not.
        os.sched_setaffinity(0, cores - {min(cores)} or cores)
        if arguments.only in (None, "sdk"):
            compare_with_sdk(address, arguments.rounds)
        if arguments.only in (None, "replay"):
            compare_replays(address, arguments.rounds)
        os.sched_setaffinity(0, cores)
        if arguments.only in (None, "spark"):
            measure_spark(address, arguments.rounds, Path(folder))


if __name__ == "__main__":
    main()
