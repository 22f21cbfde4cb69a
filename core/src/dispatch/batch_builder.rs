//! Decides the fate of each posted message: a duplicate, unwanted, refused, or stored.

use std::ops::Range;

use tickspool_wire::{AckCause, Progress, Step};

use super::config::Space;
use super::quota::Headroom;
use crate::domain::App;
use crate::id::Sequence;
use crate::record::batch::{BatchWriter, Message};
use crate::record::{AppSlot, Change, NewChange};
use crate::store::Deduplicator;
use crate::store::queue::extend;

/// Builds one batch out of the messages that a queue accepts.
pub(super) struct BatchBuilder<'out, 'store> {
    first: Sequence,
    writer: BatchWriter<'out>,
    history: Deduplicator<'store>,
    headroom: Headroom,
    space: Space,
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
}

impl<'out, 'store> BatchBuilder<'out, 'store> {
    pub(super) fn new(
        first: Sequence,
        writer: BatchWriter<'out>,
        apps: &'store [App],
        history: Deduplicator<'store>,
        headroom: Headroom,
        space: Space,
    ) -> Self {
        let is_selective = apps.is_empty() || apps.iter().any(|app| !app.subscriptions.is_empty());
        let (selective_apps, declining, changes) = (is_selective.then_some(apps), Vec::new(), BatchChanges::default());
        Self { first, writer, history, headroom, space, selective_apps, declining, changes }
    }

    /// A message that no app wants is a success, and is not stored.
    #[inline]
    pub(super) fn offer(&mut self, message: &Message<'_>, step: Option<&Step>) -> Result<(), AckCause> {
        self.history.check_new(message.guid, step)?;
        if self.is_wanted(message) {
            self.headroom.check(message.data.len())?;
            self.space?;
            self.history.check_room(message.guid)?;
            self.store(message);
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
        self.headroom.check(message.data.len())?;
        self.space?;
        self.declining.clear();
        self.declining.extend((0..app_count).filter(|&other| other != app));
        self.store(message);
        Ok(())
    }

    pub(super) fn finish(self) -> (BatchWriter<'out>, BatchChanges) {
        (self.writer, self.changes)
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

    #[inline]
    fn store(&mut self, message: &Message<'_>) {
        for &app in &self.declining {
            if self.changes.declined.len() <= app {
                self.changes.declined.resize_with(app + 1, Vec::new);
            }
            extend(&mut self.changes.declined[app], self.first + self.writer.count());
        }
        self.headroom.take(message.data.len());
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
