//! A queue's index: a run for each stored batch, in order of sequence.
//!
//! The newest runs lie in a plain ring, which is all that a queue has while its consumers keep up. Older ones are packed,
//! so a backlog of lone messages takes a few bytes for each.

mod blocks;
mod packed;
mod run;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use bytes::BufMut;

use self::blocks::{Blocks, checkpoint_bytes_max};
use self::packed::{BLOCK_RUNS_MAX, PackedRuns};
pub(crate) use self::run::{Run, Sizes};
use super::frames::{Step, step};
use crate::id::{Place, QueueId, Sequence, Timestamp};
use crate::record::codec::{Decoder, Malformed, framed};

pub(super) const FORMAT_1_RUNS: u32 = 111;
pub(super) const PACKED_RUNS: u32 = 128;

#[derive(Clone, Debug, Default)]
pub(crate) struct Runs {
    newest: VecDeque<Run>,
    older: Option<Box<Blocks>>,
    /// The sum of [`Run::listed_sizes`].
    listed_sizes: u64,
}

impl Runs {
    pub(crate) fn is_empty(&self) -> bool {
        self.newest.is_empty() && self.older.is_none()
    }

    /// At most what they add to a checkpoint.
    pub(crate) fn checkpoint_bytes(&self) -> u64 {
        let older = self.older.as_ref().map_or(0, |older| older.checkpoint_bytes());
        older + checkpoint_bytes_max(self.newest.len()) + 4 * self.listed_sizes
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<Run> {
        self.older.as_ref().map_or_else(|| self.newest.front().cloned(), |older| older.first())
    }

    /// The run that holds `sequence`.
    #[inline]
    pub(crate) fn get(&self, sequence: Sequence) -> Option<Run> {
        match &self.older {
            Some(older) if self.is_older(sequence) => older.get(sequence),
            _ => index_of(&self.newest, sequence).map(|index| self.newest[index].clone()),
        }
    }

    /// The runs that hold `sequence` or a later one.
    pub(crate) fn iter_from(&self, sequence: Sequence) -> impl Iterator<Item = Run> {
        let newest = self.newest.range(self.newest.partition_point(|run| run.end() <= sequence)..);
        self.older.iter().flat_map(move |older| older.iter_from(sequence)).chain(newest.cloned())
    }

    /// The first run for which `is_before` is false. It must be true of all runs up to some point, and of none after.
    pub(crate) fn seek(&self, is_before: impl Fn(&Run) -> bool) -> Option<Run> {
        let older = self.older.as_ref().and_then(|older| older.seek(&is_before));
        older.or_else(|| self.newest.get(self.newest.partition_point(&is_before)).cloned())
    }

    /// Adds a run that follows all others. With `awaits_place`, [`set_place`](Self::set_place) is to come for it, and
    /// packing waits for that.
    #[inline]
    pub(crate) fn push(&mut self, run: Run, awaits_place: bool) {
        self.listed_sizes += run.listed_sizes();
        self.newest.push_back(run);
        if !awaits_place && self.newest.len() > BLOCK_RUNS_MAX {
            self.pack_oldest(BLOCK_RUNS_MAX);
        }
    }

    /// Returns whether there is a run for the batch that begins at `first`. Runs get their places in order.
    #[inline]
    pub(crate) fn set_place(&mut self, first: Sequence, place: Place) -> bool {
        let has_run = self.update(first, |run| run.place = place).is_some();
        while self.newest.get(BLOCK_RUNS_MAX).is_some_and(|run| run.first <= first) {
            self.pack_oldest(BLOCK_RUNS_MAX);
        }
        has_run
    }

    /// Changes the run that holds `sequence`, and removes it if that leaves none of its messages live.
    #[inline]
    pub(crate) fn update<T>(&mut self, sequence: Sequence, change: impl FnOnce(&mut Run) -> T) -> Option<T> {
        let (outcome, removed_sizes) = self.edit(sequence, |runs, index| {
            let outcome = change(&mut runs[index]);
            let removed = if runs[index].live == 0 { runs.remove(index) } else { None };
            (outcome, removed.map_or(0, |run| run.listed_sizes()))
        })?;
        self.listed_sizes -= removed_sizes;
        Some(outcome)
    }

    /// Puts `parts` in the place of the run that holds `sequence`. They must lie within it, in order.
    pub(crate) fn replace(&mut self, sequence: Sequence, parts: Vec<Run>) {
        let added_sizes = parts.iter().map(Run::listed_sizes).sum::<u64>();
        let removed = self.edit(sequence, |runs, index| {
            let removed = runs.remove(index);
            (index..).zip(parts).for_each(|(index, part)| runs.insert(index, part));
            removed
        });
        if let Some(run) = removed.flatten() {
            self.listed_sizes = self.listed_sizes + added_sizes - run.listed_sizes();
        }
        while self.newest.get(BLOCK_RUNS_MAX).is_some_and(|run| run.place != Place(0)) {
            self.pack_oldest(BLOCK_RUNS_MAX);
        }
    }

    pub(super) fn into_steps(self, queue: QueueId) -> impl Iterator<Item = Step> {
        let newest = Vec::from(self.newest);
        let newest = Vec::from_iter(newest.chunks(BLOCK_RUNS_MAX).map(|runs| PackedRuns::of(runs.iter())));
        self.older.into_iter().flat_map(|older| older.into_packed()).chain(newest).map(move |packed| {
            step(move |out| {
                framed(out, PACKED_RUNS, |out| {
                    out.put_u64_le(queue.0);
                    packed.encode(out);
                });
            })
        })
    }

    pub(super) fn restore(&mut self, kind: u32, from: &mut Decoder<'_>) -> Result<(), Malformed> {
        if kind == FORMAT_1_RUNS {
            from.until_end(format_1_run)?.into_iter().for_each(|run| self.push(run, false));
            return Ok(());
        }
        let packed = PackedRuns::decode(from)?;
        if self.iter_from(packed.get(0).first).next().is_some() {
            return Err(Malformed("blocks of the index that are out of order"));
        }
        if packed.len() < BLOCK_RUNS_MAX {
            (0..packed.len()).for_each(|index| self.push(packed.get(index), false));
            return Ok(());
        }
        if !self.newest.is_empty() {
            self.pack_oldest(self.newest.len());
        }
        self.listed_sizes += packed.listed_sizes();
        self.older.get_or_insert_default().push(packed);
        Ok(())
    }

    #[inline]
    fn is_older(&self, sequence: Sequence) -> bool {
        self.newest.front().is_none_or(|run| sequence < run.first)
    }

    /// Lends `change` the run that holds `sequence`, as an index into some runs around it.
    #[inline]
    fn edit<T>(&mut self, sequence: Sequence, change: impl FnOnce(&mut VecDeque<Run>, usize) -> T) -> Option<T> {
        let change = |runs: &mut VecDeque<Run>| index_of(runs, sequence).map(|index| change(runs, index));
        if self.older.is_none() || !self.is_older(sequence) {
            return change(&mut self.newest);
        }
        let outcome = self.older.as_mut()?.edit(sequence, change);
        self.older.take_if(|older| older.is_empty());
        outcome?
    }

    fn pack_oldest(&mut self, count: usize) {
        self.older.get_or_insert_default().push(PackedRuns::of(self.newest.range(..count)));
        self.newest.drain(..count);
        // One turn can bring thousands of runs, and the ring must not stay that large.
        if self.newest.len() <= BLOCK_RUNS_MAX {
            self.newest.shrink_to(2 * BLOCK_RUNS_MAX);
        }
    }
}

#[inline]
fn index_of(runs: &VecDeque<Run>, sequence: Sequence) -> Option<usize> {
    let index = runs.partition_point(|run| run.end() <= sequence);
    runs.get(index).filter(|run| run.first <= sequence).map(|_| index)
}

fn format_1_run(from: &mut Decoder<'_>) -> Result<Run, Malformed> {
    let (first, arrival, place) = (Sequence(from.u64()?), Timestamp(from.u64()?), Place(from.u64()?));
    let (count, live) = (from.u16()?, from.u16()?);
    let sizes = match from.u32()? {
        // No message is empty, so zero is free to say that each has its own size.
        0 => {
            let (sizes, _) = from.bytes(4 * usize::from(count))?.as_chunks();
            Sizes::Each(sizes.iter().copied().map(u32::from_le_bytes).collect())
        }
        size => Sizes::Same(size),
    };
    if !(1..=count).contains(&live) {
        return Err(Malformed("a run of which no message, or more than all, are live"));
    }
    Ok(Run { place, live, ..Run::new(first, arrival, count, sizes) })
}
