"""A Spark source for Tickspool queues and feeds: `spark.readStream.format("tickspool")`, and `spark.read` alike.

Spark finds it by two names: a package that starts with `pyspark_`, and a class `DefaultSource` in that package.
"""

from pyspark.sql.datasource import DataSource, DataSourceReader, DataSourceStreamReader
from pyspark.sql.types import StructType

from ._errors import TickspoolError
from ._options import Options
from ._reader import BatchReader, StreamReader
from ._rows import SCHEMA

__all__ = ["DefaultSource", "TickspoolError"]


class DefaultSource(DataSource):
    """A feed, or one app's view of a queue."""

    @classmethod
    def name(cls) -> str:
        return "tickspool"

    def schema(self) -> StructType:
        # Spark calls this from `load()`, which is where a user looks for a wrong option.
        Options.parse(self.options)
        return SCHEMA

    def reader(self, schema: StructType) -> DataSourceReader:
        return BatchReader(self._checked(schema))

    def streamReader(self, schema: StructType) -> DataSourceStreamReader:
        return StreamReader(self._checked(schema))

    def _checked(self, schema: StructType) -> Options:
        if schema != SCHEMA:
            raise TickspoolError("the tickspool source has a fixed schema: remove the call to schema()")
        return Options.parse(self.options)
