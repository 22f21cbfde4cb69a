//! The subscription language: compiled once, then evaluated on a message's properties where they lie.

mod evaluate;
mod lex;
mod parse;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tickspool_wire::Properties;

const TEXT_BYTES_MAX: usize = 4096;
/// Each operator, mention of a property and `exists` scores one. This bounds the work for each message.
const SCORE_MAX: usize = 256;
const NESTING_MAX: usize = 64;

/// A compiled expression. Two are equal when their texts are.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Expression(Option<Arc<Program>>);

#[derive(Debug)]
struct Program {
    text: Box<str>,
    /// Operands come before their operators, so the root is last.
    nodes: Vec<Node>,
}

type NodeIndex = u16;

#[derive(Debug)]
enum Node {
    Integer(i64),
    String(Box<[u8]>),
    Boolean(bool),
    Property(Box<str>),
    Exists(Box<str>),
    Not(NodeIndex),
    Negate(NodeIndex),
    /// A comparison with a boolean literal: true when the operand is that boolean.
    Is(NodeIndex, bool),
    Binary(Operator, NodeIndex, NodeIndex),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Operator {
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

impl Expression {
    /// Compiles `text`. An empty one matches every message.
    ///
    /// # Errors
    /// The text breaks the grammar or a limit.
    pub fn compile(text: &str) -> Result<Self, ExpressionError> {
        if text.is_empty() {
            return Ok(Self(None));
        }
        if text.len() > TEXT_BYTES_MAX {
            return Err(ExpressionError::TooLong(text.len()));
        }
        let nodes = parse::parse(text)?;
        let score = nodes.iter().filter(|node| !matches!(node, Node::Integer(_) | Node::String(_) | Node::Boolean(_)));
        let score = score.count();
        if score > SCORE_MAX {
            return Err(ExpressionError::TooComplex(score));
        }
        if !nodes.iter().any(|node| matches!(node, Node::Property(_) | Node::Exists(_))) {
            return Err(ExpressionError::NoProperty);
        }
        Ok(Self(Some(Arc::new(Program { text: text.into(), nodes }))))
    }

    /// The text that it was compiled from.
    pub fn text(&self) -> &str {
        self.0.as_ref().map_or("", |program| &program.text)
    }

    /// Whether it is the empty expression.
    pub fn matches_everything(&self) -> bool {
        self.0.is_none()
    }

    /// Whether a message with these properties matches. Any error in the evaluation means that it does not.
    pub fn matches(&self, properties: &Properties<'_>) -> bool {
        self.0.as_ref().is_none_or(|program| evaluate::is_true(&program.nodes, properties))
    }
}

impl PartialEq for Expression {
    fn eq(&self, other: &Self) -> bool {
        self.text() == other.text()
    }
}

impl TryFrom<String> for Expression {
    type Error = ExpressionError;

    fn try_from(text: String) -> Result<Self, ExpressionError> {
        Self::compile(&text)
    }
}

impl From<Expression> for String {
    fn from(expression: Expression) -> Self {
        expression.text().to_owned()
    }
}
