//! Decides the fate of each posted message: a duplicate, unwanted, refused, or stored.

use std::ops::Range;

use tickspool_wire::{AckCause, Progress, Step};

use super::config::Space;
use super::key_gate::KeyGate;
use super::quota::Headroom;
use crate::domain::{App, Mode, Settings};
use crate::id::Sequence;
use crate::record::batch::{BatchWriter, Message};
use crate::record::{AppSlot, Change, NewChange};
use crate::store::Deduplicator;
use crate::store::queue::{Usage, extend};

/// Builds one batch out of the messages that a queue accepts.
pub(super) struct BatchBuilder<'out, 'store> {
    first: Sequence,
    writer: BatchWriter<'out>,
    history: Deduplicator<'store>,
    headroom: Headroom,
    space: Space,
    keys: Option<KeyGate<'store>>,
    /// Whether apps have to confirm messages, which count against the quota until then.
    has_backlog: bool,
    /// A replay or a snapshot has a use for a message that no app wants.
    keeps_unwanted: bool,
    /// `None` if every app takes every message.
    selective_apps: Option<&'store [App]>,
    /// The apps that declined the message last asked about.
    declining: Vec<usize>,
    changes: BatchChanges,
}

/// What changes in a queue together with a batch.
#[derive(Default)]
pub(super) struct BatchChanges {
    /// For each app, the messages that its subscriptions decline. They count as confirmed.
    declined: Vec<Vec<Range<Sequence>>>,
    /// Where each named producer has come to.
    progress: Vec<(u64, Progress)>,
    /// How many messages lack the domain's key.
    pub(super) keyless: u64,
}

impl<'out, 'store> BatchBuilder<'out, 'store> {
    pub(super) fn new(
        first: Sequence,
        writer: BatchWriter<'out>,
        settings: &'store Settings,
        history: Deduplicator<'store>,
        keys: Option<KeyGate<'store>>,
        headroom: Headroom,
        space: Space,
    ) -> Self {
        let (apps, has_backlog) = (&settings.apps[..], settings.mode != Mode::Broadcast);
        let keeps_unwanted = has_backlog && settings.is_feed();
        let is_selective = apps.is_empty() || apps.iter().any(|app| !app.subscriptions.is_empty());
        let (selective_apps, declining, changes) = (is_selective.then_some(apps), Vec::new(), BatchChanges::default());
        Self {
            first,
            writer,
            history,
            headroom,
            space,
            keys,
            has_backlog,
            keeps_unwanted,
            selective_apps,
            declining,
            changes,
        }
    }

    /// A message that no app wants is a success, and is stored only if the queue is a feed too.
    #[inline(always)]
    pub(super) fn offer(&mut self, message: &Message<'_>, step: Option<&Step>) -> Result<(), AckCause> {
        self.history.check_new(message.guid, step)?;
        let is_wanted = self.is_wanted(message);
        if is_wanted || self.keeps_unwanted {
            let cost = self.check(message, is_wanted && self.has_backlog)?;
            self.history.check_room(message.guid)?;
            self.store(message, cost);
        } else if step.is_some() {
            // The step alone goes in the log.
            self.space?;
        }
        step.into_iter().for_each(|step| self.take_step(step));
        Ok(())
    }

    /// Stores a message for one of `app_count` apps alone, even if the queue has had its GUID before.
    #[cold]
    pub(super) fn offer_to(&mut self, app: usize, app_count: usize, message: &Message<'_>) -> Result<(), AckCause> {
        let cost = self.check(message, true)?;
        self.declining.clear();
        self.declining.extend((0..app_count).filter(|&other| other != app));
        self.store(message, cost);
        Ok(())
    }

    pub(super) fn finish(self) -> (BatchWriter<'out>, BatchChanges) {
        (self.writer, BatchChanges { keyless: self.keys.map_or(0, |keys| keys.keyless), ..self.changes })
    }

    /// Returns what the message would cost against the quota.
    #[inline(always)]
    fn check(&mut self, message: &Message<'_>, is_pending: bool) -> Result<Usage, AckCause> {
        let mut cost = self.keys.as_mut().map_or(Ok(Usage::default()), |keys| keys.check(message))?;
        if is_pending {
            cost += Usage { messages: 1, bytes: message.data.len() as u64 };
        }
        self.headroom.check(cost)?;
        self.space.map(|()| cost)
    }

    #[inline]
    fn is_wanted(&mut self, message: &Message<'_>) -> bool {
        let Some(apps) = self.selective_apps else { return true };
        let properties = message.properties();
        let wants =
            |app: &App| app.subscriptions.is_empty() || app.subscriptions.iter().any(|it| it.matches(&properties));
        self.declining.clear();
        self.declining.extend((0..apps.len()).filter(|&slot| !wants(&apps[slot])));
        self.declining.len() < apps.len()
    }

    #[inline(always)]
    fn store(&mut self, message: &Message<'_>, cost: Usage) {
        for &app in &self.declining {
            if self.changes.declined.len() <= app {
                self.changes.declined.resize_with(app + 1, Vec::new);
            }
            extend(&mut self.changes.declined[app], self.first + self.writer.count());
        }
        self.headroom.take(cost);
        self.keys.iter_mut().for_each(KeyGate::take);
        self.history.remember(message.guid);
        self.writer.push(message);
    }

    fn take_step(&mut self, step: &Step) {
        self.history.take_step(step);
        self.changes.progress.pop_if(|&mut (producer, _)| producer == step.producer);
        self.changes.progress.push((step.producer, step.reaches));
    }
}

impl BatchChanges {
    pub(super) fn has_progress(&self) -> bool {
        !self.progress.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = NewChange<'_>> {
        let declined = self.declined.iter().enumerate().filter(|(_, ranges)| !ranges.is_empty());
        let confirms = declined.map(|(app, ranges)| Change::Confirm(app as AppSlot, &ranges[..]));
        confirms.chain(self.progress.iter().map(|&(producer, progress)| Change::Progress { producer, progress }))
    }
}
