//! Evaluates an expression's tree. `None` stands for every error, since each of them means "no match".

use std::cmp::Ordering;

use tickspool_wire::Properties;

use super::operand::Operand;
use super::syntax::{Node, NodeIndex, Operator};

pub(super) fn is_true(nodes: &[Node], properties: &Properties<'_>) -> bool {
    Evaluation { nodes, properties }.boolean((nodes.len() - 1) as NodeIndex) == Some(true)
}

struct Evaluation<'a> {
    nodes: &'a [Node],
    properties: &'a Properties<'a>,
}

impl<'a> Evaluation<'a> {
    fn operand(&self, index: NodeIndex) -> Option<Operand<'a>> {
        Some(match self.nodes[index as usize] {
            Node::Integer(integer) => Operand::Integer(integer),
            Node::String(ref text) => Operand::String(text),
            Node::Boolean(boolean) => Operand::Boolean(boolean),
            Node::Property(ref name) => self.property(name)?,
            Node::Exists(ref name) => Operand::Boolean(self.property(name).is_some()),
            Node::Not(operand) => Operand::Boolean(!self.boolean(operand)?),
            Node::Negate(operand) => Operand::Integer(self.integer(operand)?.wrapping_neg()),
            Node::Is(operand, wanted) => Operand::Boolean(self.boolean(operand)? == wanted),
            Node::Binary(operator, left, right) => self.binary(operator, left, right)?,
            Node::In(operand, ref set) => Operand::Boolean(set.contains(self.operand(operand)?)?),
        })
    }

    fn binary(&self, operator: Operator, left: NodeIndex, right: NodeIndex) -> Option<Operand<'a>> {
        let compare = |holds: fn(Ordering) -> bool| match (self.operand(left)?, self.operand(right)?) {
            (Operand::Integer(left), Operand::Integer(right)) => Some(Operand::Boolean(holds(left.cmp(&right)))),
            (Operand::String(left), Operand::String(right)) => Some(Operand::Boolean(holds(left.cmp(right)))),
            _ => None,
        };
        let compute =
            |apply: fn(i64, i64) -> Option<i64>| apply(self.integer(left)?, self.integer(right)?).map(Operand::Integer);
        match operator {
            Operator::Or => Some(Operand::Boolean(self.boolean(left)? || self.boolean(right)?)),
            Operator::And => Some(Operand::Boolean(self.boolean(left)? && self.boolean(right)?)),
            Operator::Equal => compare(Ordering::is_eq),
            Operator::NotEqual => compare(Ordering::is_ne),
            Operator::Less => compare(Ordering::is_lt),
            Operator::LessOrEqual => compare(Ordering::is_le),
            Operator::Greater => compare(Ordering::is_gt),
            Operator::GreaterOrEqual => compare(Ordering::is_ge),
            Operator::Add => compute(i64::checked_add),
            Operator::Subtract => compute(i64::checked_sub),
            Operator::Multiply => compute(i64::checked_mul),
            Operator::Divide => compute(i64::checked_div),
            Operator::Remainder => compute(i64::checked_rem),
        }
    }

    fn boolean(&self, index: NodeIndex) -> Option<bool> {
        match self.operand(index)? {
            Operand::Boolean(boolean) => Some(boolean),
            _ => None,
        }
    }

    fn integer(&self, index: NodeIndex) -> Option<i64> {
        match self.operand(index)? {
            Operand::Integer(integer) => Some(integer),
            _ => None,
        }
    }

    fn property(&self, name: &str) -> Option<Operand<'a>> {
        Operand::of(self.properties.get(name)?)
    }
}
