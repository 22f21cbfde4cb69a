//! A compiled expression.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tickspool_wire::{Properties, Value};

use super::guard::Guard;
use super::operand::Kind;
use super::syntax::{ExpressionError, Node, SCORE_MAX, TEXT_BYTES_MAX};
use super::{evaluate, parse};
use crate::key::Key;

/// A compiled expression. Two are equal when their texts are.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Expression(Option<Arc<Program>>);

#[derive(Debug)]
struct Program {
    text: Box<str>,
    /// Operands come before their operators, so the root is last.
    nodes: Vec<Node>,
    guard: Option<Guard>,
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
        let score = nodes.iter().filter(|node| node.literal().is_none()).count();
        if score > SCORE_MAX {
            return Err(ExpressionError::TooComplex(score));
        }
        if !nodes.iter().any(|node| node.property().is_some()) {
            return Err(ExpressionError::NoProperty);
        }
        Ok(Self(Some(Arc::new(Program { text: text.into(), guard: Guard::of(&nodes), nodes }))))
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

    /// The property that must equal one of some literals for the expression to match, if there is one. Among several
    /// this is the one that looks the most selective.
    pub(crate) fn guard_property(&self) -> Option<&str> {
        Some(&self.0.as_ref()?.guard.as_ref()?.property)
    }

    /// The keys among which the property `name` must be for the expression to match, if it says.
    pub(crate) fn keys_for(&self, name: &str) -> Option<Vec<Box<[u8]>>> {
        let (kind, mut keys) =
            self.guard_property().filter(|&guarded| guarded == name).and_then(|_| self.guard_values())?;
        if kind == Kind::String {
            // A decimal property also equals the string literal that is its text.
            let decimals = keys.iter().filter_map(|text| str::from_utf8(text).ok()?.parse().ok());
            keys.extend(Vec::from_iter(decimals.map(|it| (*Key::from(Value::Decimal(it))).into())));
        }
        Some(keys)
    }

    /// Whether the result depends on no property but this one.
    pub(crate) fn reads_only(&self, property: &str) -> bool {
        self.0.iter().flat_map(|program| &program.nodes).filter_map(Node::property).all(|name| name == property)
    }

    /// The kind of the values that the guard's property may have, and their keys, each once.
    pub(super) fn guard_values(&self) -> Option<(Kind, Vec<Box<[u8]>>)> {
        let (program, mut keys) = (self.0.as_ref()?, Vec::new());
        let guard = program.guard.as_ref()?;
        guard.for_each_value(&program.nodes, |key| keys.push(key.into()));
        keys.sort_unstable();
        keys.dedup();
        Some((guard.kind, keys))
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
