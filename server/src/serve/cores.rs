//! A list of CPUs, written as the kernel writes them: `2,3` or `2-5`.

use std::str::FromStr;

/// The kernel's own limit on CPU numbers.
const CPU_NUMBERS: usize = 8192;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Cores(pub(super) Vec<usize>);

impl FromStr for Cores {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |text: &str| text.trim().parse().ok().filter(|&core| core < CPU_NUMBERS);
        let mut cores = Vec::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let range = number(first).zip(number(last)).filter(|(first, last)| first <= last);
            let (first, last) = range.ok_or(format!("{part:?} is not a CPU or a range of them; write 2,3 or 2-5"))?;
            for core in first..=last {
                if cores.contains(&core) {
                    return Err(format!("CPU {core} is given twice, and each shard needs its own"));
                }
                cores.push(core);
            }
        }
        Ok(Self(cores))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_ranges_mix() {
        assert_eq!("7, 2-4,0".parse(), Ok(Cores(vec![7, 2, 3, 4, 0])));
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "2,", "3-2", "1,1", "0-3,2", "a", "-1", "0-99999999999"] {
            assert!(text.parse::<Cores>().is_err(), "{text:?}");
        }
    }
}
