//! What a check finds, and how that is shown.

use std::fmt::Write;

use console::{Style, Term};
use serde::Serialize;

/// The columns before a finding's text.
const MARGIN: usize = 20;
const WIDTH_MAX: usize = 120;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Unknown,
    Warn,
    Fail,
}

#[derive(Serialize)]
pub(super) struct Finding {
    check: &'static str,
    status: Status,
    found: String,
    fix: Option<String>,
}

/// A check, by the name that scripts know it by.
#[derive(Clone, Copy)]
pub(super) struct Check(pub(super) &'static str);

impl Check {
    pub(super) fn ok(self, found: impl Into<String>) -> Finding {
        Finding { check: self.0, status: Status::Ok, found: found.into(), fix: None }
    }

    /// The host does not say.
    pub(super) fn unknown(self, found: impl Into<String>) -> Finding {
        Finding { status: Status::Unknown, ..self.ok(found) }
    }

    /// The broker runs, but worse than it could.
    pub(super) fn warn(self, found: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { status: Status::Warn, fix: Some(fix.into()), ..self.ok(found) }
    }

    /// The broker does not start.
    pub(super) fn fail(self, found: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { status: Status::Fail, ..self.warn(found, fix) }
    }
}

pub(super) struct Report(pub(super) Vec<Finding>);

impl Report {
    pub(super) fn failed_checks(&self) -> Vec<&'static str> {
        self.with(Status::Fail).map(|finding| finding.check).collect()
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::json!({ "can_start": self.failed_checks().is_empty(), "findings": self.0 }).to_string()
    }

    /// On a terminal it has colours, and wraps. Elsewhere each finding and each fix is one line.
    pub(super) fn to_text(&self) -> String {
        let columns = Term::stdout().size_checked().map(|(_, columns)| usize::from(columns));
        let wrap = |text: &str| match columns {
            Some(columns) => textwrap::wrap(text, wrapping(columns)).join(&format!("\n{:MARGIN$}", "")),
            None => text.to_owned(),
        };
        let mut text = String::new();
        for Finding { check, status, found, fix } in &self.0 {
            let (label, style) = match status {
                Status::Ok => ("ok", Style::new().green()),
                Status::Unknown => ("?", Style::new().dim()),
                Status::Warn => ("warn", Style::new().yellow().bold()),
                Status::Fail => ("FAIL", Style::new().red().bold()),
            };
            let _ = writeln!(text, "{:<6}{check:<14}{}", style.apply_to(label), wrap(found));
            if let Some(fix) = fix {
                let _ = writeln!(text, "{:>18}  {}", style.apply_to("fix"), wrap(fix));
            }
        }
        let [ok, unknown, warn, fail] =
            [Status::Ok, Status::Unknown, Status::Warn, Status::Fail].map(|status| self.with(status).count());
        let verdict = if fail == 0 { "The broker can run here. " } else { "" };
        format!("{text}\n{verdict}{ok} ok, {warn} to improve, {fail} failed, {unknown} unknown.")
    }

    fn with(&self, status: Status) -> impl Iterator<Item = &Finding> {
        self.0.iter().filter(move |finding| finding.status == status)
    }
}

/// Paths and flags stay whole, so that they can be copied.
fn wrapping(columns: usize) -> textwrap::Options<'static> {
    let width = columns.clamp(2 * MARGIN, WIDTH_MAX) - MARGIN;
    textwrap::Options::new(width).break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation)
}
