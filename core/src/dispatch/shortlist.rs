//! Narrows a router's list of expressions to those that one message may match, and keeps their order.

use std::collections::BTreeMap;

use slab::Slab;
use tickspool_wire::Properties;

use crate::expression::{Expression, ExpressionIndex};

/// Evaluating fewer expressions than this takes no longer than a look-up does.
const INDEXED_MIN: usize = 4;

#[derive(Default)]
pub(super) struct Shortlist {
    /// Its items are keys of `guarded`, which outlast a change of the list, so that only the difference is indexed.
    index: ExpressionIndex<usize>,
    /// Each expression in the index, and its position in the list.
    guarded: Slab<(Expression, usize)>,
    /// The positions of the other expressions, which every message may match, in rising order.
    unguarded: Vec<usize>,
    /// The positions that the index gave for the last message, in rising order.
    found: Vec<usize>,
}

impl Shortlist {
    /// Replaces the list. No two of its expressions have the same text.
    pub(super) fn replace<'a>(&mut self, expressions: impl ExactSizeIterator<Item = &'a Expression>) {
        let is_indexed = expressions.len() >= INDEXED_MIN;
        let mut wanted = BTreeMap::new();
        self.unguarded.clear();
        for (position, expression) in expressions.enumerate() {
            if is_indexed && expression.guard_property().is_some() {
                wanted.insert(expression.text(), (expression, position));
            } else {
                self.unguarded.push(position);
            }
        }
        self.guarded.retain(|key, (expression, position)| {
            let kept = wanted.remove(expression.text());
            match kept {
                Some((_, new_position)) => *position = new_position,
                None => self.index.remove(expression, key),
            }
            kept.is_some()
        });
        for (expression, position) in wanted.into_values() {
            self.index.insert(expression, self.guarded.insert((expression.clone(), position)));
        }
        self.found.clear();
        self.found.reserve(self.guarded.len());
    }

    /// Makes [`positions`](Self::positions) those for a message with these properties.
    #[inline]
    pub(super) fn narrow(&mut self, properties: &Properties<'_>) {
        if !self.index.is_empty() {
            self.found.clear();
            self.index.candidates(properties, |key| self.found.push(self.guarded[key].1));
            self.found.sort_unstable();
        }
    }

    /// The positions of the expressions that the last message may match, in rising order.
    #[inline]
    pub(super) fn positions(&self) -> impl Iterator<Item = usize> {
        let (mut unguarded, mut found) = (&self.unguarded[..], &self.found[..]);
        std::iter::from_fn(move || {
            let is_found_next = found.first().is_some_and(|next| unguarded.first().is_none_or(|other| next < other));
            if is_found_next { found.split_off_first() } else { unguarded.split_off_first() }.copied()
        })
    }
}
