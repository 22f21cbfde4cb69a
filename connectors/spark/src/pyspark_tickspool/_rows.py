"""Messages as Spark's rows."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyspark.sql import types
from pyspark.sql.datasource import InputPartition

import tickspool

SCHEMA = (
    types.StructType()
    .add("payload", types.BinaryType())
    .add("properties", types.MapType(types.StringType(), types.StringType()))
    .add("guid", types.BinaryType())
    .add("sequence", types.LongType())
    .add("arrival", types.TimestampType())
)

_ARROW_SCHEMA = pa.schema(
    {
        "payload": pa.binary(),
        "properties": pa.map_(pa.string(), pa.string()),
        "guid": pa.binary(),
        "sequence": pa.int64(),
        "arrival": pa.timestamp("us", tz="UTC"),
    }
)

_PARTITION_BYTES = 8 << 20
"""With the largest message on top, this is within the 128 MiB that Spark allows a task by default."""


def batches_of(table: tickspool.Table) -> Iterator[pa.RecordBatch]:
    """`table` has its properties as a map."""
    for batch in pa.RecordBatchReader.from_stream(table):
        # Spark's timestamps have no nanoseconds.
        yield batch.select(_ARROW_SCHEMA.names).cast(_ARROW_SCHEMA, safe=False)


class Packed(InputPartition):
    """Rows that travel inside their task: an executor that fetched an app's own would be a second reader of it."""

    def __init__(self, messages: Sequence[tickspool.Message]) -> None:
        super().__init__([bytes(batch.serialize()) for batch in batches_of(tickspool.table(messages, as_map=True))])

    def read(self) -> Iterator[pa.RecordBatch]:
        return (pa.ipc.read_record_batch(batch, _ARROW_SCHEMA) for batch in self.value)


def pack(batch: Sequence[tickspool.Message]) -> list[InputPartition]:
    partitions: list[InputPartition] = []
    first = size = 0
    for end, message in enumerate(batch, start=1):
        size += message.size
        if size >= _PARTITION_BYTES or end == len(batch):
            partitions.append(Packed(batch[first:end]))
            first, size = end, 0
    return partitions
