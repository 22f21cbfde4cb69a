"""A Spark Structured Streaming source for Tickspool queues: `spark.readStream.format("tickspool")`.

Spark finds it by two names: a package that starts with `pyspark_`, and a class `DefaultSource` in that package.
"""

from pyspark.sql.datasource import DataSource, DataSourceStreamReader
from pyspark.sql.types import StructType

from ._errors import TickspoolError
from ._options import Options
from ._reader import Reader
from ._rows import SCHEMA

__all__ = ["DefaultSource", "TickspoolError"]


class DefaultSource(DataSource):
    """One app's view of one queue, as a stream."""

    @classmethod
    def name(cls) -> str:
        return "tickspool"

    def schema(self) -> StructType:
        # Spark calls this from `load()`, which is where a user looks for a wrong option.
        Options.parse(self.options)
        return SCHEMA

    def streamReader(self, schema: StructType) -> DataSourceStreamReader:
        if schema != SCHEMA:
            raise TickspoolError("the tickspool source has a fixed schema: remove the call to schema()")
        return Reader(Options.parse(self.options))
