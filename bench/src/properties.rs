//! The properties of a run's messages, and which of those messages the consumers' filter lets through.

use tickspool_client::Value;
use tickspool_wire::{Properties, PropertyStyle, write_properties};

use crate::Error;

/// A message's properties are gathered on the stack.
const NAMES_MAX: usize = 16;
/// The filter is tried on each combination of values before the run.
const COMBINATIONS_MAX: usize = 10_000_000;
const KEYS_MAX: usize = 1_000_000;

#[derive(Debug, Clone)]
struct Property {
    name: String,
    values: Values,
}

#[derive(Debug, Clone)]
enum Values {
    Keys(Vec<String>),
    Given(Vec<Value<'static>>),
}

impl Values {
    #[inline]
    fn len(&self) -> usize {
        match self {
            Self::Keys(keys) => keys.len(),
            Self::Given(values) => values.len(),
        }
    }

    #[inline]
    fn get(&self, index: usize) -> Value<'_> {
        match self {
            Self::Keys(keys) => keys[index].as_str().into(),
            Self::Given(values) => values[index],
        }
    }
}

#[derive(Debug, Clone)]
struct Filter {
    expression: String,
    /// For each combination of values.
    matches: Vec<bool>,
}

/// The properties of each message. Each stream's messages go through every combination of the values in turn. By
/// default there are none.
#[derive(Debug, Clone, Default)]
pub struct PropertyPlan {
    properties: Vec<Property>,
    filter: Option<Filter>,
}

impl PropertyPlan {
    /// `keys` is the name of a property and how many strings it takes: `K0`, `K1` and so on. A name that is `given`
    /// more than once takes each of its values.
    pub fn new(keys: Option<(&str, usize)>, given: &[(&str, Value<'static>)]) -> Result<Self, Error> {
        let mut properties = Vec::new();
        if let Some((name, count)) = keys {
            if !(1..=KEYS_MAX).contains(&count) {
                return Err(Error::Invalid("the number of keys must lie between 1 and 1,000,000"));
            }
            let keys = (0..count).map(|key| format!("K{key}")).collect();
            properties.push(Property { name: name.into(), values: Values::Keys(keys) });
        }
        for &(name, value) in given {
            match properties.iter_mut().find(|property| property.name == name).map(|property| &mut property.values) {
                Some(Values::Keys(_)) => return Err(Error::Invalid("a property has the name of the one for the keys")),
                Some(Values::Given(values)) => values.push(value),
                None => properties.push(Property { name: name.into(), values: Values::Given(vec![value]) }),
            }
        }
        let plan = Self { properties, filter: None };
        if plan.properties.len() > NAMES_MAX {
            return Err(Error::Invalid("a message may have 16 properties at most, its key included"));
        } else if plan.combinations() > COMBINATIONS_MAX {
            return Err(Error::Invalid("the keys and the properties' values may have 10,000,000 combinations at most"));
        }
        plan.encode(0, &mut Vec::new())?;
        Ok(plan)
    }

    /// Has every consumer subscribe with `expression`. `is_match` says what it means, and so which messages are awaited.
    pub fn filtered(self, expression: &str, is_match: impl Fn(&Properties<'_>) -> bool) -> Result<Self, Error> {
        let mut area = Vec::new();
        let evaluate = |turn| self.encode(turn as u64, &mut area).map(|properties| is_match(&properties));
        let matches = (0..self.combinations()).map(evaluate).collect::<Result<Vec<_>, _>>()?;
        if !matches.contains(&true) {
            return Err(Error::Invalid(
                "the subscription matches none of the messages; they have only what --property gives, and with --keys \
                 the strings \"K0\", \"K1\" and so on",
            ));
        }
        Ok(Self { filter: Some(Filter { expression: expression.into(), matches }), ..self })
    }

    /// The names of each message's properties.
    pub(crate) fn names(&self) -> Vec<&str> {
        self.properties.iter().map(|property| &*property.name).collect()
    }

    /// The name of the property that is the key, and the number of keys.
    pub(crate) fn keys(&self) -> Option<(&str, usize)> {
        let first = self.properties.first().filter(|first| matches!(first.values, Values::Keys(_)))?;
        Some((&first.name, first.values.len()))
    }

    /// The filter's text.
    pub(crate) fn expression(&self) -> Option<&str> {
        self.filter.as_ref().map(|filter| &*filter.expression)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.properties.is_empty()
    }

    /// About how many bytes the properties add to a message.
    pub(crate) fn encoded_bytes(&self) -> usize {
        self.encode(0, &mut Vec::new()).map_or(0, |properties| properties.area_len())
    }

    /// Whether the filter lets through the message of this turn. The turn is asked for only if there is a filter.
    #[inline]
    pub(crate) fn is_wanted(&self, turn: impl FnOnce() -> u64) -> bool {
        self.filter.as_ref().is_none_or(|Filter { matches, .. }| matches[(turn() % matches.len() as u64) as usize])
    }

    /// Lends out the properties of the message of this turn.
    ///
    /// The turn is read as a number with a digit for each property. A property's value is chosen by the sum of the
    /// digits up to its own, so every combination still comes once, and no value stays for long.
    #[inline]
    pub(crate) fn with<T>(&self, turn: u64, work: impl FnOnce(&[(&str, Value<'_>)]) -> T) -> T {
        let (mut pairs, mut rest, mut sum) = ([("", Value::Bool(false)); NAMES_MAX], turn, 0);
        for (pair, Property { name, values }) in pairs.iter_mut().zip(&self.properties) {
            let count = values.len() as u64;
            (sum, rest) = (sum + rest % count, rest / count);
            *pair = (name, values.get((sum % count) as usize));
        }
        work(&pairs[..self.properties.len()])
    }

    fn combinations(&self) -> usize {
        self.properties.iter().map(|property| property.values.len()).fold(1, usize::saturating_mul)
    }

    fn encode<'a>(&self, turn: u64, area: &'a mut Vec<u8>) -> Result<Properties<'a>, Error> {
        area.clear();
        let style = self.with(turn, |pairs| write_properties(area, PropertyStyle::New, pairs.iter().copied()));
        style.and_then(|style| Properties::parse(area, style)).map_err(Error::Properties)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_combination_of_values_comes_once_in_each_cycle() {
        let given =
            [("side", "buy".into()), ("lot", Value::Int64(1)), ("side", "sell".into()), ("lot", Value::Int64(2))];
        let plan = PropertyPlan::new(Some(("sym", 6)), &given).unwrap();
        let shown = |turn| plan.with(turn, |pairs| format!("{pairs:?}"));
        assert_eq!(BTreeSet::from_iter((0..24).map(shown)).len(), 24);
        assert!((0..24).all(|turn| shown(turn) == shown(turn + 24)));
        assert_eq!(plan.names(), ["sym", "side", "lot"]);
    }
}
