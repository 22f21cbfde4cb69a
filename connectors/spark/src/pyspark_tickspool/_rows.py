"""Messages as rows, on their way from the driver to the executors."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyspark.sql import types
from pyspark.sql.datasource import InputPartition

from ._delivery import STAMPS, Delivery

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

_ROW_OVERHEAD_BYTES = 44


def pack(batch: Sequence[Delivery]) -> list[InputPartition]:
    """Puts the rows themselves into partitions: an executor that fetched its own would be a second reader."""
    partitions, first, size = [], 0, 0
    for end, delivery in enumerate(batch, start=1):
        size += delivery.size + _ROW_OVERHEAD_BYTES
        if size >= _PARTITION_BYTES or end == len(batch):
            partitions.append(InputPartition(_encode(batch[first:end])))
            first, size = end, 0
    return partitions


def unpack(partition: InputPartition) -> Iterator[pa.RecordBatch]:
    yield pa.ipc.read_record_batch(partition.value, _ARROW_SCHEMA)


def _encode(deliveries: Sequence[Delivery]) -> bytes:
    messages = [delivery.message for delivery in deliveries]
    columns = [
        [message.data for message in messages],
        [[(name, _text(value)) for name, value in it.properties.items() if name not in STAMPS] for it in messages],
        [message.guid for message in messages],
        [delivery.sequence for delivery in deliveries],
        [delivery.arrival_ns // 1000 for delivery in deliveries],
    ]
    return bytes(pa.record_batch(columns, schema=_ARROW_SCHEMA).serialize())


def _text(value: int | bytes | str) -> str:
    match value:
        case bool():
            return "true" if value else "false"
        case bytes():
            return value.hex()
        case _:
            return str(value)
