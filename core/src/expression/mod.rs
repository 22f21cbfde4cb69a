//! The subscription language: compiled once, then evaluated on a message's properties where they lie.

mod evaluate;
mod lex;
mod parse;
mod syntax;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tickspool_wire::Properties;

pub use self::syntax::ExpressionError;
use self::syntax::{Node, SCORE_MAX, TEXT_BYTES_MAX};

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
