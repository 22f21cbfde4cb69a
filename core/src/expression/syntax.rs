//! An expression's tree, its limits, and the errors in its text.

use tickspool_wire::Decimal;

use super::operand::{LiteralSet, Operand};

/// The longest expression. This leaves room for an `in` list of 10,000 option symbols, which have 21 characters each.
pub const TEXT_BYTES_MAX: usize = 256 << 10;
/// Each operator, function and mention of a property scores one, and so does a whole `in` list.
/// This bounds the work for each message.
pub(super) const SCORE_MAX: usize = 256;
pub(super) const NESTING_MAX: usize = 64;

pub(super) type NodeIndex = u32;

#[derive(Debug)]
pub(super) enum Node {
    Integer(i64),
    Decimal(Decimal),
    String(Box<[u8]>),
    Boolean(bool),
    Property(Box<str>),
    Exists(Box<str>),
    /// `decimal(name)`.
    AsDecimal(Box<str>),
    /// `starts_with(text, prefix)`.
    StartsWith(NodeIndex, NodeIndex),
    Not(NodeIndex),
    Negate(NodeIndex),
    /// A comparison with a boolean literal: true when the operand is that boolean.
    Is(NodeIndex, bool),
    Binary(Operator, NodeIndex, NodeIndex),
    In(NodeIndex, Box<LiteralSet>),
}

impl Node {
    pub(super) fn literal(&self) -> Option<Operand<'_>> {
        match *self {
            Self::Integer(integer) => Some(Operand::Integer(integer)),
            Self::Decimal(decimal) => Some(Operand::Decimal(decimal)),
            Self::String(ref text) => Some(Operand::String(text)),
            Self::Boolean(boolean) => Some(Operand::Boolean(boolean)),
            _ => None,
        }
    }

    /// The name of the property that this node reads.
    pub(super) fn property(&self) -> Option<&str> {
        match self {
            Self::Property(name) | Self::Exists(name) | Self::AsDecimal(name) => Some(name),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operator {
    Or,
    And,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

/// Why an expression does not compile. Positions count bytes from 1.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExpressionError {
    /// It is too long.
    #[error("the expression has {0} bytes, and the limit is {TEXT_BYTES_MAX}")]
    TooLong(usize),
    /// It does not follow the grammar.
    #[error("syntax error at position {position}: {cause}")]
    Syntax {
        /// Where.
        position: usize,
        /// What was expected there.
        cause: &'static str,
    },
    /// It has too many parentheses or unary operators within each other.
    #[error("at position {0} the expression is nested more than {NESTING_MAX} levels deep")]
    TooDeep(usize),
    /// It has too many operators and properties.
    #[error("the expression has {0} operators and mentions of properties, and the limit is {SCORE_MAX}")]
    TooComplex(usize),
    /// Its result could not depend on the message.
    #[error("the expression names no property")]
    NoProperty,
}
