"""A local Spark that copies queues into Parquet. It takes a command on each line, and answers each with a line."""

import json
import sys

from pyspark.errors import StreamingQueryException
from pyspark.sql import SparkSession

broker = sys.argv[1]
spark = (
    SparkSession.builder.master("local[1]")
    .config("spark.ui.enabled", "false")
    .config("spark.ui.showConsoleProgress", "false")
    .config("spark.driver.host", "127.0.0.1")
    .config("spark.driver.bindAddress", "127.0.0.1")
    # The optimising compiler costs more than it saves in so short a run.
    .config("spark.driver.extraJavaOptions", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
    .getOrCreate()
)


def writer(queue, name):
    rows = spark.readStream.format("tickspool").load(broker=broker, queue=queue, maxMessagesPerBatch=10_000)
    return rows.writeStream.format("parquet").options(path=f"{name}/sink", checkpointLocation=f"{name}/checkpoint")


def start(queue, name):
    writer(queue, name).start()


def stop():
    (query,) = spark.streams.active
    query.stop()


def drain(queue, name, trigger="availableNow"):
    """Copies what the queue has now. Returns the error, if any."""
    try:
        writer(queue, name).trigger(**{trigger: True}).start().awaitTermination()
    except StreamingQueryException as error:
        return str(error)


def count(queue, first):
    return spark.read.format("tickspool").load(broker=broker, queue=queue, startingOffsets=first).count()


def read(name):
    columns = ["sequence", "string(payload)", "int(properties.n)", "lower(hex(guid))"]
    return sorted(spark.read.parquet(f"{name}/sink").selectExpr(*columns).collect())


for line in sys.stdin:
    command, *arguments = json.loads(line)
    print(json.dumps(globals()[command](*arguments)), flush=True)
