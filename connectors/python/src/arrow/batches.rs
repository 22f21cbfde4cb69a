//! Cuts messages into record batches, and works out the columns that all of them need.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;

use arrow_array::builder::{
    ArrayBuilder, BinaryBuilder, Int64Builder, MapBuilder, MapFieldNames, StringBuilder, TimestampNanosecondBuilder,
};
use arrow_array::{ArrayRef, RecordBatch, new_null_array};
use arrow_schema::{Field, Schema, SchemaRef};
use pyo3::prelude::*;
use tickspool_client::{Message, Value};
use tickspool_wire::DecimalText;

use super::column::{Column, Misfit};
use crate::errors::{DataError, PropertyTypeError, Raised, Result};
use crate::message::arrival_ns;

const BATCH_ROWS_MAX: usize = 1 << 16;
/// A batch ends with the message that takes it to this size.
const BATCH_BYTES_MAX: usize = 16 << 20;
/// Each row has a place in every column, so names without end would take memory without end.
const PROPERTY_COLUMNS_MAX: usize = 1024;
const OWN_COLUMNS: [&str; 3] = ["sequence", "arrival", "payload"];
/// What `exposeSequence` adds to each delivery. The table's own columns say the same.
const STAMPS: [&[u8]; 4] = [b"tickspool.epoch", b"tickspool.sequence", b"tickspool.arrival", b"tickspool.previous"];

/// How the properties are laid out.
#[derive(FromPyObject, Clone)]
pub(crate) struct Layout {
    /// Only these, if it is given.
    columns: Option<Vec<String>>,
    /// As one map of strings, beside the GUID, in place of a column each.
    as_map: bool,
}

pub(super) struct Batches {
    wanted: Option<Vec<String>>,
    sequences: Int64Builder,
    arrivals: TimestampNanosecondBuilder,
    payloads: BinaryBuilder,
    bytes: usize,
    map: Option<(BinaryBuilder, MapBuilder<StringBuilder, StringBuilder>)>,
    /// In the order in which they first came.
    columns: Vec<(Vec<u8>, Column)>,
    index_of: HashMap<Vec<u8>, usize>,
}

impl Batches {
    pub(super) fn new(Layout { columns: wanted, as_map }: Layout) -> Self {
        let names = MapFieldNames { entry: "entries".into(), key: "key".into(), value: "value".into() };
        let map = MapBuilder::new(Some(names), StringBuilder::new(), StringBuilder::new());
        let (sequences, payloads, bytes, columns, index_of) = Default::default();
        let (arrivals, map) =
            (TimestampNanosecondBuilder::new().with_timezone("UTC"), as_map.then(|| (BinaryBuilder::new(), map)));
        Self { wanted, sequences, arrivals, payloads, bytes, map, columns, index_of }
    }

    pub(super) fn rows(&self) -> usize {
        self.sequences.len()
    }

    pub(super) fn is_full(&self) -> bool {
        self.sequences.len() >= BATCH_ROWS_MAX || self.bytes >= BATCH_BYTES_MAX
    }

    #[inline]
    pub(super) fn add(&mut self, message: &Message) -> Result<()> {
        let (row, sequence, properties) =
            (self.sequences.len(), message.position().unwrap_or_default().sequence, message.properties());
        self.sequences.append_value(sequence as i64);
        self.arrivals.append_value(arrival_ns(message) as i64);
        self.payloads.append_value(message.payload());
        self.bytes += message.payload().len() + properties.area_len();
        for (place, (name, value)) in properties.iter().enumerate() {
            // Most messages have the properties of the one before, in the same order.
            let index = match self.columns.get(place) {
                Some((known, _)) if known == name => place,
                _ if !self.is_wanted(name) => continue,
                _ if let Some((_, map)) = &mut self.map => {
                    map.keys().append_value(String::from_utf8_lossy(name));
                    append_text(map.values(), value);
                    continue;
                }
                _ => self.column_for(name, value)?,
            };
            self.columns[index].1.set(row, value).map_err(|misfit| explain(misfit, name, Some(sequence)))?;
        }
        if let Some((guids, map)) = &mut self.map {
            guids.append_value(message.guid().0);
            map.append(true).expect("each key has a value");
        }
        Ok(())
    }

    fn is_wanted(&self, name: &[u8]) -> bool {
        self.wanted.as_ref().map_or(!STAMPS.contains(&name), |wanted| wanted.iter().any(|it| it.as_bytes() == name))
    }

    fn column_for(&mut self, name: &[u8], value: Value<'_>) -> Result<usize> {
        if let Some(&index) = self.index_of.get(name) {
            return Ok(index);
        }
        if self.columns.len() == PROPERTY_COLUMNS_MAX {
            let text = format!(
                "the messages have over {PROPERTY_COLUMNS_MAX} properties among them; give columns=, or as_map=True"
            );
            return Err(Raised::new::<DataError>(text));
        }
        self.index_of.insert(name.to_vec(), self.columns.len());
        self.columns.push((name.to_vec(), Column::for_value(value)));
        Ok(self.columns.len() - 1)
    }

    /// Takes the rows so far, in the columns that there are so far.
    pub(super) fn take(&mut self) -> RecordBatch {
        let rows = self.sequences.len();
        let own: [ArrayRef; 3] =
            [Arc::new(self.sequences.finish()), Arc::new(self.arrivals.finish()), Arc::new(self.payloads.finish())];
        let mut named = Vec::from_iter(OWN_COLUMNS.map(String::from).into_iter().zip(own));
        if let Some((guids, map)) = &mut self.map {
            named.extend([
                ("guid".into(), Arc::new(guids.finish()) as ArrayRef),
                ("properties".into(), Arc::new(map.finish())),
            ]);
        }
        named.extend(self.columns.iter_mut().map(|(name, column)| (column_name(name), column.finish(rows))));
        // The next batch is likely to be as large, and growing it step by step would copy it again and again.
        self.payloads = BinaryBuilder::with_capacity(rows, std::mem::take(&mut self.bytes).min(BATCH_BYTES_MAX));
        let fields = named.iter().map(|(name, array)| Field::new(name, array.data_type().clone(), true));
        let schema = Arc::new(Schema::new(Vec::from_iter(fields)));
        RecordBatch::try_new(schema, named.into_iter().map(|(_, array)| array).collect())
            .expect("the columns are as long")
    }

    /// Gives a batch the columns of a later one, whose schema this is.
    pub(super) fn conform(&self, batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
        let own_count = schema.fields().len() - self.columns.len();
        let mut arrays = batch.columns()[..own_count].to_vec();
        for (index, (name, column)) in (own_count..).zip(&self.columns) {
            arrays.push(match batch.columns().get(index) {
                Some(earlier) => column.conform(earlier).map_err(|misfit| explain(misfit, name, None))?,
                None => new_null_array(&column.data_type(), batch.num_rows()),
            });
        }
        Ok(RecordBatch::try_new(Arc::clone(schema), arrays).expect("each column has been given its type"))
    }

    /// One with no rows, whose columns begin as these are.
    pub(super) fn with_same_columns(&self) -> Self {
        let columns = self.columns.iter().map(|(name, column)| (name.clone(), column.emptied())).collect();
        let layout = Layout { columns: self.wanted.clone(), as_map: self.map.is_some() };
        Self { columns, index_of: self.index_of.clone(), ..Self::new(layout) }
    }
}

/// A property may have the name of one of the table's own columns, or the name that such a property is given.
fn column_name(property: &[u8]) -> String {
    let name = String::from_utf8_lossy(property).replace('\0', "\u{fffd}");
    if OWN_COLUMNS.contains(&name.trim_start_matches("properties.")) { format!("properties.{name}") } else { name }
}

fn append_text(values: &mut StringBuilder, value: Value<'_>) {
    let written = match value {
        Value::Bool(flag) => write!(values, "{flag}"),
        Value::Char(byte) => write!(values, "{:02x}", byte as u8),
        Value::Short(_) | Value::Int32(_) | Value::Int64(_) => write!(values, "{}", value.as_i64().unwrap_or_default()),
        Value::Decimal(decimal) => values.write_str(DecimalText::new(decimal).as_str()),
        Value::String(bytes) => values.write_str(&String::from_utf8_lossy(bytes)),
        Value::Binary(bytes) => values.write_str(&hex::encode(bytes)),
    };
    written.expect("a builder takes any text");
    values.append_value("");
}

fn explain(misfit: Misfit, name: &[u8], sequence: Option<u64>) -> Raised {
    let (name, place) =
        (String::from_utf8_lossy(name), sequence.map(|it| format!(" in message {it}")).unwrap_or_default());
    let what = match misfit {
        Misfit::OtherType { before, now } => format!("is {now}{place}, and was {before} before"),
        Misfit::TooManyDigits => format!("needs more than 38 digits{place}, with the places of its other values"),
    };
    let advice = "read the two ranges apart, leave it out with columns=, or give as_map=True";
    Raised::new::<PropertyTypeError>(format!("the property {name:?} {what}; {advice}"))
}
