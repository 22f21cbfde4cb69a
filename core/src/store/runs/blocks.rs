//! The older runs of a long backlog, in blocks that are packed except while they are being changed.

use std::collections::VecDeque;
use std::rc::Rc;

use super::packed::{BLOCK_BYTES_MAX, BLOCK_RUNS_MAX, PackedRuns, ROW_BYTES_MAX};
use super::run::Run;
use crate::id::Sequence;
use crate::record::codec::FRAME_HEADER_BYTES;
use crate::store::chunks::{Chunks, Slot};

/// Consumers confirm at a few places in a backlog, and this many blocks stay unpacked for them.
const UNPACKED_BLOCKS_MAX: usize = 16;
/// A block's frame in a checkpoint begins with its header and the queue's id.
const FRAME_BYTES: u64 = FRAME_HEADER_BYTES as u64 + 8;
/// The most that a checkpoint takes for a block, and for each run in it, beside lists of sizes.
pub(super) const fn checkpoint_bytes_max(runs: usize) -> u64 {
    runs.div_ceil(BLOCK_RUNS_MAX) as u64 * (FRAME_BYTES + BLOCK_BYTES_MAX) + runs as u64 * ROW_BYTES_MAX
}

#[derive(Clone, Debug, Default)]
pub(super) struct Blocks {
    /// Each has from 1 to [`BLOCK_RUNS_MAX`] runs.
    blocks: Chunks<Block, 64>,
    /// The ends of the blocks that are unpacked, in the order in which they became so.
    unpacked: VecDeque<Sequence>,
    /// The sum of [`Block::checkpoint_bytes`].
    checkpoint_bytes: u64,
}

#[derive(Clone, Debug)]
struct Block {
    /// Its runs end by here, and those of the next block begin no sooner.
    end: Sequence,
    form: Form,
}

#[derive(Clone, Debug)]
enum Form {
    Packed(PackedRuns),
    Unpacked(Rc<VecDeque<Run>>),
}

impl Block {
    fn of(packed: PackedRuns) -> Self {
        Self { end: packed.get(packed.len() - 1).end(), form: Form::Packed(packed) }
    }

    fn len(&self) -> usize {
        match &self.form {
            Form::Packed(packed) => packed.len(),
            Form::Unpacked(runs) => runs.len(),
        }
    }

    fn get(&self, index: usize) -> Run {
        match &self.form {
            Form::Packed(packed) => packed.get(index),
            Form::Unpacked(runs) => runs[index].clone(),
        }
    }

    fn runs_from(&self, index: usize) -> impl Iterator<Item = Run> {
        (index..self.len()).map(|index| self.get(index))
    }

    /// The last run that begins at or before `sequence`, or else the first.
    fn index_near(&self, sequence: Sequence) -> usize {
        let begun = match &self.form {
            Form::Packed(packed) => packed.count_begun_by(sequence),
            Form::Unpacked(runs) => runs.partition_point(|run| run.first <= sequence),
        };
        begun.saturating_sub(1)
    }

    fn checkpoint_bytes(&self) -> u64 {
        match &self.form {
            Form::Packed(packed) => FRAME_BYTES + packed.table_bytes(),
            Form::Unpacked(_) => checkpoint_bytes_max(BLOCK_RUNS_MAX),
        }
    }
}

impl Blocks {
    pub(super) fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// At most what they add to a checkpoint, beside lists of sizes.
    pub(super) fn checkpoint_bytes(&self) -> u64 {
        self.checkpoint_bytes
    }

    pub(super) fn first(&self) -> Option<Run> {
        self.blocks.first().map(|block| block.get(0))
    }

    pub(super) fn get(&self, sequence: Sequence) -> Option<Run> {
        let block = self.blocks.get(self.slot_of(sequence))?;
        Some(block.get(block.index_near(sequence))).filter(|run| run.sequences().contains(&sequence))
    }

    /// The runs that hold `sequence` or a later one.
    pub(super) fn iter_from(&self, sequence: Sequence) -> impl Iterator<Item = Run> {
        let blocks = self.blocks.iter_from(self.slot_of(sequence));
        blocks
            .flat_map(move |block| block.runs_from(block.index_near(sequence)))
            .filter(move |run| run.end() > sequence)
    }

    /// The first run for which `is_before` is false. It must be true of all runs up to some point, and of none after.
    pub(super) fn seek(&self, is_before: impl Fn(&Run) -> bool) -> Option<Run> {
        let block = self.blocks.get(self.blocks.seek(|block| is_before(&block.get(block.len() - 1))))?;
        block.runs_from(0).find(|run| !is_before(run))
    }

    /// Adds runs that follow all others.
    pub(super) fn push(&mut self, packed: PackedRuns) {
        let block = Block::of(packed);
        self.checkpoint_bytes += block.checkpoint_bytes();
        self.blocks.push(block);
    }

    /// Lends `change` the runs of the block that `sequence` belongs in, if there is one. It must keep them in order, and
    /// add no sequence.
    pub(super) fn edit<T>(&mut self, sequence: Sequence, change: impl FnOnce(&mut VecDeque<Run>) -> T) -> Option<T> {
        let slot = self.slot_of(sequence);
        let block = self.blocks.get_mut(slot)?;
        if let Form::Packed(_) = block.form {
            self.checkpoint_bytes -= block.checkpoint_bytes();
            block.form = Form::Unpacked(Rc::new(block.runs_from(0).collect()));
            self.checkpoint_bytes += block.checkpoint_bytes();
            self.unpacked.push_back(block.end);
        }
        let Block { end, form: Form::Unpacked(runs) } = block else { unreachable!("it has just been unpacked") };
        let (end, outcome) = (*end, change(Rc::make_mut(runs)));
        if runs.is_empty() || runs.len() > BLOCK_RUNS_MAX {
            self.pack(end);
        } else if self.unpacked.len() > UNPACKED_BLOCKS_MAX {
            self.pack(self.unpacked[0]);
        }
        Some(outcome)
    }

    /// Every block, packed. It shares their memory.
    pub(super) fn into_packed(self) -> impl Iterator<Item = PackedRuns> {
        let packed = |block: &Block| match &block.form {
            Form::Packed(packed) => packed.clone(),
            Form::Unpacked(runs) => PackedRuns::of(runs.iter()),
        };
        self.blocks.into_chunks().flat_map(move |chunk| (0..chunk.len()).map(move |index| packed(&chunk[index])))
    }

    fn slot_of(&self, sequence: Sequence) -> Slot {
        self.blocks.seek(|block| block.end <= sequence)
    }

    /// Replaces the unpacked block that ends at `end` with as many packed ones as its runs need.
    fn pack(&mut self, end: Sequence) {
        let mut runs = Vec::from_iter(self.remove(end).runs_from(0));
        // A few old messages that outlive their neighbours must not keep a block each.
        let previous = self.blocks.before(self.blocks.seek(|block| block.end < end));
        if let Some(previous) = previous.filter(|it| !runs.is_empty() && it.len() + runs.len() <= BLOCK_RUNS_MAX) {
            runs.splice(..0, self.remove(previous.end).runs_from(0));
        }
        for runs in runs.chunks(BLOCK_RUNS_MAX) {
            let block = Block::of(PackedRuns::of(runs.iter()));
            self.checkpoint_bytes += block.checkpoint_bytes();
            self.blocks.insert(self.slot_of(block.end), block);
        }
    }

    fn remove(&mut self, end: Sequence) -> Block {
        let block = self.blocks.remove(self.blocks.seek(|block| block.end < end)).expect("a block ends there");
        self.checkpoint_bytes -= block.checkpoint_bytes();
        self.unpacked.retain(|&unpacked| unpacked != end);
        block
    }
}
