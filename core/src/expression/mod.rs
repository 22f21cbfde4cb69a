//! The subscription language: compiled once, then evaluated on a message's properties where they lie.

mod arithmetic;
mod compiled;
mod evaluate;
mod guard;
mod index;
mod lex;
mod operand;
mod parse;
mod syntax;
#[cfg(test)]
mod tests;

pub use self::compiled::Expression;
pub(crate) use self::index::ExpressionIndex;
pub use self::syntax::{ExpressionError, TEXT_BYTES_MAX as EXPRESSION_BYTES_MAX};
