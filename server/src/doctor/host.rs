//! Reads what the kernel says in `/proc` and `/sys`. Any of it may be missing.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use tickspool_bench::Cores;

pub(super) type Cpus = BTreeSet<usize>;

pub(super) struct Host {
    root: PathBuf,
}

impl Host {
    pub(super) fn at(root: PathBuf) -> Self {
        Self { root }
    }

    pub(super) fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path)
    }

    pub(super) fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(String::from_utf8_lossy(&std::fs::read(self.path(path)).ok()?).trim().to_owned())
    }

    /// What follows `name` on the first line that begins with it.
    pub(super) fn field(&self, path: &str, name: &str) -> Option<String> {
        self.text(path)?.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
    }

    /// The CPUs that a file lists, which are none if it is missing.
    pub(super) fn cpus(&self, path: impl AsRef<Path>) -> Cpus {
        parse_cpus(&self.text(path).unwrap_or_default())
    }

    /// The numbers of a folder's entries that are named like `node0` or `state3`, in order.
    pub(super) fn numbered(&self, folder: impl AsRef<Path>, prefix: &str) -> BTreeSet<usize> {
        let entries = self.path(folder).read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()).collect()
    }
}

pub(super) fn parse_cpus(text: &str) -> Cpus {
    text.parse::<Cores>().iter().flat_map(Cores::as_slice).copied().collect()
}

/// Lists CPUs as the kernel and `--cores` take them: `2-5,8`.
pub(super) fn list(cpus: &Cpus) -> String {
    join(cpus, ",").parse::<Cores>().map(|cores| cores.to_string()).unwrap_or_default()
}

/// Names CPUs for use in a sentence: `CPU 2` or `CPUs 2-5`.
pub(super) fn name(cpus: &Cpus) -> String {
    format!("CPU{} {}", if cpus.len() == 1 { "" } else { "s" }, list(cpus))
}

pub(super) fn join(items: impl IntoIterator<Item: Display>, separator: &str) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(separator)
}
