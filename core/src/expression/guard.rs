//! Finds an expression's guard: a property that must have one of some literal values for the expression to match.

use super::operand::{Kind, Operand};
use super::syntax::{Node, NodeIndex, Operator};

#[derive(Debug)]
pub(super) struct Guard {
    pub(super) property: Box<str>,
    /// The kind of all the literals. A decimal property is looked up as a number and as a string, and must be found once.
    pub(super) kind: Kind,
    /// The property must pass one of these.
    tests: Vec<Test>,
}

#[derive(Clone, Copy, Debug)]
enum Test {
    /// The property equals the literal at this node, or is in its list.
    Literals(NodeIndex),
    Is(bool),
}

impl Guard {
    /// The guard that looks the most selective, if the expression has any.
    pub(super) fn of(nodes: &[Node]) -> Option<Self> {
        let guards = guards(nodes, (nodes.len() - 1) as NodeIndex);
        guards.into_iter().rev().max_by_key(|guard| guard.selectivity(nodes))
    }

    /// Calls `visit` with the key of each value that passes. A value that is written twice comes twice.
    pub(super) fn for_each_value(&self, nodes: &[Node], mut visit: impl FnMut(&[u8])) {
        for &test in &self.tests {
            let operand = match test {
                Test::Is(boolean) => Operand::Boolean(boolean),
                Test::Literals(index) => match &nodes[index as usize] {
                    Node::In(_, set) => {
                        set.keys.iter().for_each(|key| visit(key));
                        continue;
                    }
                    node => node.literal().expect("a test names a list or a literal"),
                },
            };
            visit(&operand.key());
        }
    }

    /// Nothing is known of the messages yet. But a property with many values, such as a symbol, is usually a string, and
    /// is usually compared with more or longer literals than one with few values, such as a side.
    fn selectivity(&self, nodes: &[Node]) -> (Kind, usize) {
        let mut bytes = 0;
        self.for_each_value(nodes, |key| bytes += key.len());
        (self.kind, bytes)
    }
}

/// The guards that hold whenever the node at `index` is true, at most one for each property.
fn guards(nodes: &[Node], index: NodeIndex) -> Vec<Guard> {
    let on = |operand: NodeIndex, kind, test| match &nodes[operand as usize] {
        Node::Property(name) => vec![Guard { property: name.clone(), kind, tests: vec![test] }],
        _ => Vec::new(),
    };
    let on_literal = |operand: NodeIndex, literal: NodeIndex| {
        Some(on(operand, nodes[literal as usize].literal()?.kind(), Test::Literals(literal)))
    };
    match nodes[index as usize] {
        Node::Property(_) => on(index, Kind::Boolean, Test::Is(true)),
        Node::Is(operand, true) => guards(nodes, operand),
        Node::Is(operand, false) | Node::Not(operand) => on(operand, Kind::Boolean, Test::Is(false)),
        Node::In(operand, ref set) => on(operand, set.kind, Test::Literals(index)),
        Node::Binary(Operator::Equal, left, right) => {
            on_literal(left, right).or_else(|| on_literal(right, left)).unwrap_or_default()
        }
        Node::Binary(Operator::And, left, right) => {
            let (mut left, mut right) = (guards(nodes, left), guards(nodes, right));
            right.retain(|guard| left.iter().all(|known| known.property != guard.property));
            left.append(&mut right);
            left
        }
        Node::Binary(Operator::Or, left, right) => {
            let (mut left, right) = (guards(nodes, left), guards(nodes, right));
            left.retain_mut(|guard| {
                let other = right.iter().find(|other| other.property == guard.property && other.kind == guard.kind);
                other.map(|other| guard.tests.extend(&other.tests)).is_some()
            });
            left
        }
        _ => Vec::new(),
    }
}
