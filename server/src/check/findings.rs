//! What `tickspool check` has to say, a line for each finding.

use std::fmt::{Display, Write};
use std::path::Path;

use tickspool_wire::printable;

#[derive(Default)]
pub(super) struct Findings {
    pub(super) text: String,
    pub(super) errors: usize,
    pub(super) warnings: usize,
}

impl Findings {
    pub(super) fn ok(&mut self, path: &Path, text: impl Display) {
        self.add("ok", path, text);
    }

    pub(super) fn warn(&mut self, path: &Path, text: impl Display) {
        self.warnings += 1;
        self.add("warning", path, text);
    }

    pub(super) fn error(&mut self, path: &Path, text: impl Display) {
        self.errors += 1;
        self.add("error", path, text);
    }

    fn add(&mut self, verdict: &str, path: &Path, text: impl Display) {
        let _ = writeln!(self.text, "{}", printable(format!("{verdict:<9}{}: {text}", path.display())));
    }
}
