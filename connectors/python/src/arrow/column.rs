//! One property as a column.

use std::sync::Arc;

use arrow_array::builder::{
    ArrayBuilder, BinaryBuilder, BooleanBuilder, Decimal128Builder, Int64Builder, StringBuilder,
};
use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Int64Type};
use arrow_array::{ArrayRef, Decimal128Array};
use arrow_schema::DataType;
use tickspool_client::Value;

/// The most digits that a column of decimals has.
const PRECISION: u8 = 38;

/// It has a value or a null for each row up to the last that had the property.
pub(super) enum Column {
    Flags(BooleanBuilder),
    Integers(Int64Builder),
    /// Integers and decimals are both numbers, as in a filter, so a column that has both holds decimals. They have as many
    /// places as the longest.
    Decimals(Decimal128Builder, u32),
    Text(StringBuilder),
    Bytes(BinaryBuilder),
}

/// Why a value does not fit its column.
pub(super) enum Misfit {
    OtherType { before: &'static str, now: &'static str },
    TooManyDigits,
}

impl Column {
    pub(super) fn for_value(value: Value<'_>) -> Self {
        match value {
            Value::Bool(_) => Self::Flags(BooleanBuilder::with_capacity(0)),
            Value::Short(_) | Value::Int32(_) | Value::Int64(_) => Self::Integers(Int64Builder::with_capacity(0)),
            Value::Decimal(_) => Self::Decimals(Decimal128Builder::with_capacity(0), 0),
            _ if value.as_str().is_some() => Self::Text(StringBuilder::with_capacity(0, 0)),
            _ => Self::Bytes(BinaryBuilder::with_capacity(0, 0)),
        }
    }

    pub(super) fn emptied(&self) -> Self {
        match self {
            Self::Flags(_) => Self::Flags(BooleanBuilder::new()),
            Self::Integers(_) => Self::Integers(Int64Builder::new()),
            Self::Decimals(_, places) => Self::Decimals(Decimal128Builder::new(), *places),
            Self::Text(_) => Self::Text(StringBuilder::new()),
            Self::Bytes(_) => Self::Bytes(BinaryBuilder::new()),
        }
    }

    fn type_name(&self) -> &'static str {
        match self {
            Self::Flags(_) => "a bool",
            Self::Integers(_) | Self::Decimals(..) => "a number",
            Self::Text(_) => "a string",
            Self::Bytes(_) => "bytes",
        }
    }

    pub(super) fn data_type(&self) -> DataType {
        match self {
            Self::Flags(_) => DataType::Boolean,
            Self::Integers(_) => DataType::Int64,
            Self::Decimals(_, places) => DataType::Decimal128(PRECISION, *places as i8),
            Self::Text(_) => DataType::Utf8,
            Self::Bytes(_) => DataType::Binary,
        }
    }

    /// Adds nulls until it has this many rows.
    #[inline]
    fn pad(&mut self, rows: usize) {
        macro_rules! pad {
            ($builder:expr) => {
                if $builder.len() < rows {
                    $builder.append_nulls(rows - $builder.len());
                }
            };
        }
        match self {
            Self::Flags(builder) => pad!(builder),
            Self::Integers(builder) => pad!(builder),
            Self::Decimals(builder, _) => pad!(builder),
            Self::Text(builder) => pad!(builder),
            Self::Bytes(builder) => pad!(builder),
        }
    }

    #[inline]
    pub(super) fn set(&mut self, row: usize, value: Value<'_>) -> Result<(), Misfit> {
        self.pad(row);
        match (&mut *self, value) {
            (Self::Flags(builder), Value::Bool(flag)) => builder.append_value(flag),
            (Self::Integers(builder), Value::Short(_) | Value::Int32(_) | Value::Int64(_)) => {
                builder.append_option(value.as_i64())
            }
            (Self::Decimals(builder, places), Value::Short(_) | Value::Int32(_) | Value::Int64(_)) => {
                builder.append_option(value.as_i64().map(|integer| shifted(integer.into(), *places)).transpose()?);
            }
            (Self::Decimals(builder, places), Value::Decimal(decimal)) if decimal.scale() <= *places => {
                builder.append_value(shifted(decimal.mantissa(), *places - decimal.scale())?);
            }
            (Self::Integers(_) | Self::Decimals(..), Value::Decimal(decimal)) => {
                let mut builder = Decimal128Builder::with_capacity(row);
                builder.extend(&with_places(&self.finish(row), decimal.scale())?);
                builder.append_value(decimal.mantissa());
                *self = Self::Decimals(builder, decimal.scale());
            }
            (Self::Text(builder), _) if let Some(text) = value.as_str() => builder.append_value(text),
            (Self::Bytes(builder), Value::Char(byte)) => builder.append_value([byte as u8]),
            (Self::Bytes(builder), Value::Binary(bytes) | Value::String(bytes)) if value.as_str().is_none() => {
                builder.append_value(bytes);
            }
            _ => return Err(Misfit::OtherType { before: self.type_name(), now: Self::for_value(value).type_name() }),
        }
        Ok(())
    }

    /// Takes this many rows, and keeps its type for the next.
    pub(super) fn finish(&mut self, rows: usize) -> ArrayRef {
        self.pad(rows);
        let data_type = self.data_type();
        match self {
            Self::Flags(builder) => Arc::new(builder.finish()),
            Self::Integers(builder) => Arc::new(builder.finish()),
            Self::Decimals(builder, _) => Arc::new(builder.finish().with_data_type(data_type)),
            Self::Text(builder) => Arc::new(builder.finish()),
            Self::Bytes(builder) => Arc::new(builder.finish()),
        }
    }

    /// Gives rows that were taken earlier the type that the column has come to.
    pub(super) fn conform(&self, earlier: &ArrayRef) -> Result<ArrayRef, Misfit> {
        match self {
            Self::Decimals(_, places) if *earlier.data_type() != self.data_type() => {
                Ok(Arc::new(with_places(earlier, *places)?.with_data_type(self.data_type())))
            }
            _ => Ok(Arc::clone(earlier)),
        }
    }
}

/// `numbers` are integers, or decimals with no more places than this.
fn with_places(numbers: &ArrayRef, places: u32) -> Result<Decimal128Array, Misfit> {
    match numbers.as_primitive_opt::<Decimal128Type>() {
        Some(decimals) => decimals.try_unary(|digits| shifted(digits, places - decimals.scale() as u32)),
        None => numbers.as_primitive::<Int64Type>().try_unary(|integer| shifted(integer.into(), places)),
    }
}

#[inline]
fn shifted(digits: i128, places: u32) -> Result<i128, Misfit> {
    const LIMIT: u128 = 10u128.pow(PRECISION as u32);
    let shifted = if places == 0 { Some(digits) } else { digits.checked_mul(10i128.pow(places)) };
    shifted.filter(|shifted| shifted.unsigned_abs() < LIMIT).ok_or(Misfit::TooManyDigits)
}
