//! What an operator has been told of domains, aliases and users, and what must hold because of that.
//!
//! A command whose outcome was never learnt may or may not have taken effect, so each name has a set of possible values.

use std::collections::{BTreeMap, BTreeSet};

use tickspool_core::DomainFile;
use tickspool_wire::Guid;

/// The values that one setting may have now.
#[derive(Debug)]
pub(crate) struct Possible<T> {
    now: Vec<T>,
    /// Files that were edited, which take effect at their node's next start.
    edited: Vec<T>,
}

impl<T: PartialEq + std::fmt::Debug> Possible<T> {
    pub(crate) fn new(values: impl IntoIterator<Item = T>) -> Self {
        Self { now: values.into_iter().collect(), edited: Vec::new() }
    }

    /// A command has set it, or may have.
    pub(crate) fn set(&mut self, value: T, is_certain: bool) {
        self.now.retain(|_| !is_certain);
        self.now.push(value);
    }

    /// A command has changed it in a way that depends on what it was, or may have.
    pub(crate) fn change(&mut self, changed: impl Fn(&T) -> T, is_certain: bool) {
        let next = Vec::from_iter(self.now.iter().map(changed));
        self.now.retain(|_| !is_certain);
        for value in next {
            if !self.now.contains(&value) {
                self.now.push(value);
            }
        }
    }

    pub(crate) fn edit(&mut self, value: T) {
        self.edited.push(value);
    }

    pub(crate) fn may_be(&self, holds: impl Fn(&T) -> bool) -> bool {
        self.now.iter().chain(&self.edited).any(holds)
    }

    pub(crate) fn check(&self, name: &str, found: &T) {
        assert!(
            self.may_be(|value| value == found),
            "no command or edit made {name} {found:?}; it should be one of {self:?}"
        );
    }
}

/// `None` for a name that is not in use.
pub(crate) type PossibleFile = Possible<Option<DomainFile>>;

/// A command that said that it would drop messages, or was told that it may.
#[derive(Debug)]
struct Consented {
    domain: &'static str,
    /// Or every app.
    app: Option<String>,
    /// It covers what was posted until then.
    until: u64,
}

/// The messages that an operator has posted and nobody consumes. None may go without a command that said it would.
#[derive(Default)]
pub(crate) struct Backlogs {
    /// Each ACKed message, with when it was posted.
    acked: BTreeMap<[u8; 16], u64>,
    /// Those that a peek has shown in a domain, for an app.
    seen: BTreeSet<(&'static str, &'static str, [u8; 16])>,
    consented: Vec<Consented>,
}

impl Backlogs {
    pub(crate) fn acked(&mut self, guid: Guid, posted_at: u64) {
        self.acked.insert(guid.0, posted_at);
    }

    pub(crate) fn seen(&mut self, domain: &'static str, app: &'static str, guids: impl Iterator<Item = Guid>) {
        self.seen.extend(guids.filter(|guid| self.acked.contains_key(&guid.0)).map(|guid| (domain, app, guid.0)));
    }

    pub(crate) fn consent(&mut self, domain: &'static str, app: Option<String>, until: u64) {
        self.consented.push(Consented { domain, app, until });
    }

    /// `held` is every message by domain and app, at the end. Returns how many had to be there.
    pub(crate) fn check(&self, held: &BTreeSet<(&'static str, &'static str, [u8; 16])>) -> u64 {
        let consents = |guid| self.consented.iter().filter(move |it| it.until >= self.acked[guid]);
        let mut owed = 0;
        for message @ (domain, app, guid) in &self.seen {
            if !consents(guid).any(|it| it.domain == *domain && it.app.as_ref().is_none_or(|dropped| dropped == app)) {
                assert!(
                    held.contains(message),
                    "the app {app} of {domain} has lost {}, and no command said so",
                    Guid(*guid)
                );
                owed += 1;
            }
        }
        for guid in self.acked.keys().filter(|&guid| consents(guid).next().is_none()) {
            assert!(held.iter().any(|(.., held)| held == guid), "{} was ACKed, and no name leads to it", Guid(*guid));
            owed += 1;
        }
        owed
    }
}
