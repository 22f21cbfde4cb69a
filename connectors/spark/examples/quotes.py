"""Copies what the feed bmq://local.feed/quotes has into the Parquet folder `quotes`. It takes a broker's address."""

import os
import sys

from pyspark.sql import SparkSession

broker = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:30114"

# Spark starts its workers with this Python, which is otherwise whichever is first on PATH.
os.environ["PYSPARK_PYTHON"] = sys.executable
spark = SparkSession.builder.master("local[2]").getOrCreate()

quotes = spark.readStream.format("tickspool").load(broker=broker, queue="bmq://local.feed/quotes")
rows = quotes.selectExpr("sequence", "properties.sym", "string(payload) as px")
rows.writeStream.trigger(availableNow=True).start(
    "quotes", format="parquet", checkpointLocation="quotes-checkpoint"
).awaitTermination()
spark.read.parquet("quotes").show()
