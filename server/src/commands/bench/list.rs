//! A flag's value that may be a list, such as `--rate 10k,100k,1M`.

use std::fmt::Display;
use std::str::FromStr;

const VALUES_MAX: usize = 32;

/// One value or more, from the lowest to the highest.
#[derive(Debug, Clone)]
pub(super) struct List<T>(pub(super) Vec<T>);

impl<T: FromStr<Err: Display> + Ord> FromStr for List<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let words = Vec::from_iter(text.split(',').map(str::trim));
        if words.len() > VALUES_MAX {
            return Err(format!("a list may have {VALUES_MAX} values at most"));
        } else if words.len() > 1 && words.contains(&"") {
            return Err("a list needs a value on each side of a comma".into());
        } else if words[1..].iter().any(|word| word.starts_with('0') && word.len() == 3 && word.parse::<u16>().is_ok())
        {
            return Err("a comma separates the values of a list, so write a number without one".into());
        }
        let parse = |word: &&str| {
            word.parse()
                .map_err(|cause| if words.len() > 1 { format!("{word:?}: {cause}") } else { format!("{cause}") })
        };
        let mut values = words.iter().map(parse).collect::<Result<Vec<T>, _>>()?;
        values.sort();
        if values.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err("the list has the same value twice".into());
        }
        Ok(Self(values))
    }
}
