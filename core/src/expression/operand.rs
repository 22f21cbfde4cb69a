//! The values that an expression works on, and sets of literal ones.

use rustc_hash::FxHashSet;
use tickspool_wire::{Decimal, Value};

use crate::key::Key;

#[derive(Clone, Copy)]
pub(super) enum Operand<'a> {
    Integer(i64),
    Decimal(Decimal),
    String(&'a [u8]),
    Boolean(bool),
}

/// The types that can be compared among themselves, in the order of how many values a property usually has of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Boolean,
    Number,
    String,
}

impl<'a> Operand<'a> {
    /// A property's value, unless it is binary, which expressions cannot read.
    #[inline]
    pub(super) fn of(value: Value<'a>) -> Option<Self> {
        Some(match value {
            Value::Bool(boolean) => Self::Boolean(boolean),
            Value::String(text) => Self::String(text),
            Value::Decimal(decimal) => Self::Decimal(decimal),
            other => Self::Integer(other.as_i64()?),
        })
    }

    #[inline]
    pub(super) fn kind(self) -> Kind {
        match self {
            Self::Integer(_) | Self::Decimal(_) => Kind::Number,
            Self::String(_) => Kind::String,
            Self::Boolean(_) => Kind::Boolean,
        }
    }

    /// The value of an integer or a decimal.
    pub(super) fn number(self) -> Option<Decimal> {
        match self {
            Self::Integer(integer) => Some(integer.into()),
            Self::Decimal(decimal) => Some(decimal),
            _ => None,
        }
    }

    /// Two operands of one kind are equal exactly when their keys are.
    #[inline]
    pub(super) fn key(self) -> Key<'a> {
        Key::from(match self {
            Self::Integer(integer) => Value::Int64(integer),
            Self::Decimal(decimal) => Value::Decimal(decimal),
            Self::String(text) => Value::String(text),
            Self::Boolean(boolean) => Value::Bool(boolean),
        })
    }
}

/// The literals of an `in` list, which are all of one kind.
#[derive(Debug)]
pub(super) struct LiteralSet {
    pub(super) kind: Kind,
    pub(super) keys: FxHashSet<Box<[u8]>>,
}

impl LiteralSet {
    /// Whether `operand` is in the set, or `None` if it is of another kind.
    #[inline]
    pub(super) fn contains(&self, operand: Operand<'_>) -> Option<bool> {
        (operand.kind() == self.kind).then(|| self.keys.contains(&*operand.key()))
    }
}
