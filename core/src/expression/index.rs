//! Finds the few expressions among many that a message can match, by the values that their guards ask for.

use rustc_hash::FxHashMap;
use tickspool_wire::{DecimalText, Properties, Value};

use super::compiled::Expression;
use super::operand::{Kind, Operand};

/// Maps the values that guards ask for to the items that were inserted with those guards.
#[derive(Debug)]
pub(crate) struct ExpressionIndex<T> {
    properties: FxHashMap<Box<[u8]>, Values<T>>,
}

/// For each kind, the items under each key. No list is empty.
type Values<T> = [FxHashMap<Box<[u8]>, Vec<T>>; 3];

impl<T> Default for ExpressionIndex<T> {
    fn default() -> Self {
        Self { properties: FxHashMap::default() }
    }
}

impl<T: Copy + PartialEq> ExpressionIndex<T> {
    /// Adds `item` under the guard of `expression`. Returns false, and adds nothing, if it has no guard.
    pub(crate) fn insert(&mut self, expression: &Expression, item: T) -> bool {
        let Some((property, (kind, keys))) = expression.guard_property().zip(expression.guard_values()) else {
            return false;
        };
        let values = self.properties.entry(property.as_bytes().into()).or_default();
        for key in keys {
            values[kind as usize].entry(key).or_insert_with(|| Vec::with_capacity(1)).push(item);
        }
        true
    }

    /// Undoes one [`insert`](Self::insert), which must have had the same arguments.
    pub(crate) fn remove(&mut self, expression: &Expression, item: T) {
        let Some((property, (kind, keys))) = expression.guard_property().zip(expression.guard_values()) else { return };
        let Some(values) = self.properties.get_mut(property.as_bytes()) else { return };
        for key in keys {
            let lists = &mut values[kind as usize];
            if let Some(items) = lists.get_mut(&key)
                && let Some(position) = items.iter().position(|&other| other == item)
            {
                items.remove(position);
                if items.is_empty() {
                    lists.remove(&key);
                }
            }
        }
        values.iter_mut().for_each(|lists| lists.shrink_to(4 * lists.len()));
        if values.iter().all(FxHashMap::is_empty) {
            self.properties.remove(property.as_bytes());
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.properties.is_empty()
    }

    /// Calls `visit` once for each insertion whose guard holds for a message with these properties. The caller still has
    /// to evaluate the expression. This allocates nothing, and its cost does not grow with the other insertions.
    #[inline]
    pub(crate) fn candidates(&self, properties: &Properties<'_>, mut visit: impl FnMut(T)) {
        let mut unseen = self.properties.len();
        let mut properties = properties.iter();
        while unseen > 0
            && let Some((name, value)) = properties.next()
        {
            let Some(values) = self.properties.get(name) else { continue };
            unseen -= 1;
            let mut offer = |operand: Operand<'_>| {
                values[operand.kind() as usize]
                    .get(&*operand.key())
                    .into_iter()
                    .flatten()
                    .for_each(|&item| visit(item));
            };
            Operand::of(value).into_iter().for_each(&mut offer);
            // A decimal property also equals the string literal that is its text.
            if let Value::Decimal(decimal) = value
                && !values[Kind::String as usize].is_empty()
            {
                offer(Operand::String(&DecimalText::new(decimal)));
            }
        }
    }
}
