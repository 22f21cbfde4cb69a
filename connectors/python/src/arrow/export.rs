//! Rows that any Arrow library can take, through the C stream interface.
//!
//! A stream must name its columns first, and a property may appear, or gain decimal places, in the last message. So a
//! replay reads its whole range before it returns. It keeps the beginning, and a stream reads the rest once more.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::{RecordBatch, RecordBatchIterator};
use arrow_schema::{ArrowError, SchemaRef};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tickspool_client::{Position, Start, Until};
use tokio::sync::oneshot;

use super::batches::{Batches, Layout};
use super::range::{Range, RangeReader, Step};
use crate::call::Call;
use crate::config::Settings;
use crate::errors::{ClosedError, DataError, Raised, Result};
use crate::message::Message;
use crate::reading::Reading;

/// Rows for `pyarrow.table`, `pandas.DataFrame.from_arrow`, `polars.DataFrame` or DuckDB. It can be read any number of times.
#[pyclass(module = "tickspool", frozen)]
pub(crate) struct Table {
    schema: SchemaRef,
    kept: Vec<RecordBatch>,
    rows: usize,
    /// What follows the kept rows, and the columns to read it into.
    rest: Option<(Range, Batches)>,
}

impl Table {
    fn new(mut kept: Vec<RecordBatch>, mut batches: Batches, rows: usize, rest: Option<Range>) -> Result<Self> {
        let last = batches.take();
        let schema = last.schema();
        kept.extend((rest.is_none() && last.num_rows() > 0).then_some(last));
        let kept = kept.into_iter().map(|batch| batches.conform(&batch, &schema)).collect::<Result<_>>()?;
        Ok(Self { schema, kept, rows, rest: rest.map(|range| (range, batches.with_same_columns())) })
    }
}

#[pymethods]
impl Table {
    /// The interface lets a producer ignore the schema that is asked for.
    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Py<PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        drop(requested_schema);
        let rest = self.rest.as_ref().map(|(range, batches)| Rest {
            range: Some(range.clone()),
            reader: None,
            batches: batches.with_same_columns(),
            schema: Arc::clone(&self.schema),
            python_thread: thread::current().id(),
        });
        let batches = self.kept.clone().into_iter().map(Ok).chain(rest.into_iter().flatten());
        let reader = RecordBatchIterator::new(batches, Arc::clone(&self.schema));
        PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(reader)), c"arrow_array_stream")
    }

    fn __len__(&self) -> usize {
        self.rows
    }

    /// The names of its columns.
    #[getter]
    fn columns(&self) -> Vec<&String> {
        self.schema.fields().iter().map(|field| field.name()).collect()
    }

    fn __repr__(&self) -> String {
        format!("Table(rows={}, columns={:?})", self.rows, self.columns())
    }
}

#[pyfunction]
pub(crate) fn table(messages: Vec<Bound<'_, Message>>, layout: Layout) -> Result<Table> {
    let (mut batches, mut kept) = (Batches::new(layout), Vec::new());
    for message in &messages {
        batches.add(&message.get().message)?;
        kept.extend(batches.is_full().then(|| batches.take()));
    }
    Table::new(kept, batches, messages.len(), None)
}

#[pyfunction]
pub(crate) fn replay(settings: &Settings, reading: Reading, layout: Layout, kept_bytes_max: usize) -> Call {
    // A snapshot cannot be taken up in the middle, and the broker bounds its size.
    let kept_bytes_max = if reading.start() == Some(Start::LastValues) { usize::MAX } else { kept_bytes_max };
    let range = Range {
        config: settings.config.clone(),
        timeout: settings.timeout,
        options: reading.options(),
        uri: reading.uri,
    };
    Call::new(async move {
        let (answer, answered) = oneshot::channel();
        tokio::task::spawn_blocking(move || {
            let table = scan(range, layout, kept_bytes_max, || answer.is_closed());
            let _ = answer.send(table);
        });
        answered.await.map_err(|_| ClosedError::new_err("the replay's thread has failed"))?
    })
}

fn scan(range: Range, layout: Layout, kept_bytes_max: usize, is_cancelled: impl Fn() -> bool) -> Result<Table> {
    let (mut reader, mut batches) = (RangeReader::open(range.clone())?, Batches::new(layout));
    let (mut kept, mut kept_bytes, mut rows) = (Vec::new(), 0, 0);
    let (mut last_kept, mut last) = (Position::default(), Position::default());
    loop {
        match reader.step()? {
            Step::Message(message) => {
                batches.add(&message)?;
                (rows, last) = (rows + 1, message.position().unwrap_or_default());
                if !batches.is_full() {
                    continue;
                }
                let batch = batches.take();
                if kept.is_empty() || kept_bytes < kept_bytes_max {
                    (kept_bytes, last_kept) = (kept_bytes + batch.get_array_memory_size(), last);
                    kept.push(batch);
                }
            }
            Step::Restart => (_, kept, rows) = (batches.take(), Vec::new(), 0),
            Step::Pause => {}
            Step::End => break reader.close(),
        }
        if is_cancelled() {
            return Err(Raised::new::<ClosedError>("the replay was cancelled"));
        }
    }
    let is_whole = kept.iter().map(RecordBatch::num_rows).sum::<usize>() + batches.rows() == rows;
    let options = range.options.clone().start(Start::After(last_kept)).until(Until::Sequence(last.sequence));
    Table::new(kept, batches, rows, (!is_whole).then_some(Range { options, ..range }))
}

/// The rows that a table has not kept, read as they are asked for.
struct Rest {
    /// It is taken when the reader is opened.
    range: Option<Range>,
    reader: Option<RangeReader>,
    batches: Batches,
    schema: SchemaRef,
    /// Only this thread may take the GIL, which another could wait for without end.
    python_thread: ThreadId,
}

impl Rest {
    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        if let Some(range) = self.range.take() {
            self.reader = Some(RangeReader::open(range)?);
        }
        while let Some(reader) = self.reader.as_mut().filter(|_| !self.batches.is_full()) {
            match reader.step()? {
                Step::Message(message) => self.batches.add(&message)?,
                Step::End => self.reader.take().into_iter().for_each(RangeReader::close),
                Step::Pause | Step::Restart => self.check_signals()?,
            }
        }
        self.check_signals()?;
        let batch = self.batches.take();
        if batch.schema() != self.schema {
            return Err(Raised::new::<DataError>("the feed no longer has the messages that it had"));
        }
        Ok((batch.num_rows() > 0).then_some(batch))
    }

    fn check_signals(&self) -> PyResult<()> {
        if thread::current().id() == self.python_thread { Python::attach(|py| py.check_signals()) } else { Ok(()) }
    }
}

impl Iterator for Rest {
    type Item = std::result::Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_batch().map_err(|error| ArrowError::ExternalError(error.describe().into())).transpose()
    }
}
