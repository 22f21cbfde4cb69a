//! Evaluates an expression's tree. `None` stands for every error, since each of them means "no match".

use std::cmp::Ordering;

use tickspool_wire::{Decimal, DecimalText, Properties, parse_decimal};

use super::arithmetic;
use super::operand::{Kind, LiteralSet, Operand};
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
            Node::Decimal(decimal) => Operand::Decimal(decimal),
            Node::String(ref text) => Operand::String(text),
            Node::Boolean(boolean) => Operand::Boolean(boolean),
            Node::Property(ref name) => self.property(name)?,
            Node::Exists(ref name) => Operand::Boolean(self.property(name).is_some()),
            Node::AsDecimal(ref name) => Operand::Decimal(match self.property(name)? {
                Operand::String(text) => parse_decimal(text)?,
                other => other.number()?,
            }),
            Node::StartsWith(text, prefix) => Operand::Boolean(self.starts_with(text, prefix)?),
            Node::Not(operand) => Operand::Boolean(!self.boolean(operand)?),
            Node::Negate(operand) => match self.operand(operand)? {
                Operand::Integer(integer) => Operand::Integer(integer.wrapping_neg()),
                other => Operand::Decimal(-other.number()?),
            },
            Node::Is(operand, wanted) => Operand::Boolean(self.boolean(operand)? == wanted),
            Node::Binary(operator, left, right) => self.binary(operator, left, right)?,
            Node::In(operand, ref set) => Operand::Boolean(self.is_in(operand, set)?),
        })
    }

    fn binary(&self, operator: Operator, left: NodeIndex, right: NodeIndex) -> Option<Operand<'a>> {
        let compare = |holds: fn(Ordering) -> bool| Some(Operand::Boolean(holds(self.order(operator, left, right)?)));
        let compute = |on_integers: fn(i64, i64) -> Option<i64>,
                       on_decimals: fn(Decimal, Decimal) -> Option<Decimal>| {
            match (self.operand(left)?, self.operand(right)?) {
                (Operand::Integer(left), Operand::Integer(right)) => on_integers(left, right).map(Operand::Integer),
                (left, right) => on_decimals(left.number()?, right.number()?).map(Operand::Decimal),
            }
        };
        match operator {
            Operator::Or => Some(Operand::Boolean(self.boolean(left)? || self.boolean(right)?)),
            Operator::And => Some(Operand::Boolean(self.boolean(left)? && self.boolean(right)?)),
            Operator::Equal => compare(Ordering::is_eq),
            Operator::NotEqual => compare(Ordering::is_ne),
            Operator::Less => compare(Ordering::is_lt),
            Operator::LessOrEqual => compare(Ordering::is_le),
            Operator::Greater => compare(Ordering::is_gt),
            Operator::GreaterOrEqual => compare(Ordering::is_ge),
            Operator::Add => compute(i64::checked_add, arithmetic::add),
            Operator::Subtract => compute(i64::checked_sub, arithmetic::subtract),
            Operator::Multiply => compute(i64::checked_mul, arithmetic::multiply),
            Operator::Divide => compute(i64::checked_div, arithmetic::divide),
            Operator::Remainder => compute(i64::checked_rem, arithmetic::remainder),
        }
    }

    #[inline]
    fn order(&self, operator: Operator, left: NodeIndex, right: NodeIndex) -> Option<Ordering> {
        match (self.operand(left)?, self.operand(right)?) {
            (Operand::Integer(left), Operand::Integer(right)) => Some(left.cmp(&right)),
            (Operand::String(left), Operand::String(right)) => Some(left.cmp(right)),
            (Operand::Decimal(decimal), Operand::String(_)) => self.order_with_literal(operator, left, decimal, right),
            (Operand::String(_), Operand::Decimal(decimal)) => {
                self.order_with_literal(operator, right, decimal, left).map(Ordering::reverse)
            }
            (left, right) => Some(left.number()?.cmp(&right.number()?)),
        }
    }

    /// A stock SDK sees a decimal property as a string, so its user may well compare it with a string literal. That
    /// compares the texts, except that a literal which spells a number is ordered by value: 99.5 is below "100".
    fn order_with_literal(
        &self,
        operator: Operator,
        property: NodeIndex,
        decimal: Decimal,
        literal: NodeIndex,
    ) -> Option<Ordering> {
        let Node::String(literal) = &self.nodes[literal as usize] else { return None };
        let text = self.text_of(property, decimal)?;
        let number = parse_decimal(literal).filter(|_| !matches!(operator, Operator::Equal | Operator::NotEqual));
        Some(number.map_or_else(|| (*text).cmp(literal), |number| decimal.cmp(&number)))
    }

    fn is_in(&self, operand: NodeIndex, set: &LiteralSet) -> Option<bool> {
        match self.operand(operand)? {
            Operand::Decimal(decimal) if set.kind == Kind::String => {
                set.contains(Operand::String(&self.text_of(operand, decimal)?))
            }
            other => set.contains(other),
        }
    }

    fn starts_with(&self, text: NodeIndex, prefix: NodeIndex) -> Option<bool> {
        let Operand::String(prefix) = self.operand(prefix)? else { return None };
        match self.operand(text)? {
            Operand::String(text) => Some(text.starts_with(prefix)),
            Operand::Decimal(decimal) => Some(self.text_of(text, decimal)?.starts_with(prefix)),
            _ => None,
        }
    }

    /// The text of the decimal that the node at `index` gave. Only a property has one; a computed number has none.
    fn text_of(&self, index: NodeIndex, decimal: Decimal) -> Option<DecimalText> {
        matches!(self.nodes[index as usize], Node::Property(_)).then(|| DecimalText::new(decimal))
    }

    fn boolean(&self, index: NodeIndex) -> Option<bool> {
        match self.operand(index)? {
            Operand::Boolean(boolean) => Some(boolean),
            _ => None,
        }
    }

    fn property(&self, name: &str) -> Option<Operand<'a>> {
        Operand::of(self.properties.get(name)?)
    }
}
