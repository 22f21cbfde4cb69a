//! One file of the fake disk: what a read sees, and what a power cut would leave.

use std::collections::BTreeMap;
use std::mem;

use bytes::Bytes;
use fastrand::Rng;

pub(super) const BLOCK: usize = crate::BLOCK_BYTES as usize;
pub(super) const ZERO_BLOCK: Bytes = Bytes::from_static(&[0; BLOCK]);
const SECTOR: usize = 512;

/// Blocks are kept by offset. A block that is absent holds zeros, so large files are cheap.
#[derive(Clone, Debug, Default)]
pub(super) struct File {
    pub(super) size: u64,
    durable_size: u64,
    durable: BTreeMap<u64, Bytes>,
    /// Written, visible to reads, and not flushed.
    cached: BTreeMap<u64, Bytes>,
}

impl File {
    fn block(&self, offset: u64) -> Bytes {
        self.cached.get(&offset).or(self.durable.get(&offset)).cloned().unwrap_or(ZERO_BLOCK)
    }

    pub(super) fn read(&self, offset: u64, length: usize) -> Bytes {
        let mut data = vec![0; length.min(self.size.saturating_sub(offset) as usize)];
        let range = offset..offset + data.len() as u64;
        for (at, block) in self.durable.range(range.clone()).chain(self.cached.range(range)) {
            let target = &mut data[(at - offset) as usize..];
            let length = target.len().min(BLOCK);
            target[..length].copy_from_slice(&block[..length]);
        }
        data.into()
    }

    /// Flushes nothing but these blocks, which is the least that a synced write promises.
    pub(super) fn write_durably(&mut self, blocks: Vec<(u64, Bytes)>) {
        for (offset, block) in blocks {
            self.cached.remove(&offset);
            self.durable.insert(offset, block);
        }
    }

    pub(super) fn write_to_cache(&mut self, blocks: Vec<(u64, Bytes)>) {
        self.cached.extend(blocks);
    }

    pub(super) fn write_in_part(&mut self, blocks: Vec<(u64, Bytes)>, rng: &mut Rng) {
        let torn = self.tear(blocks, rng);
        self.write_to_cache(torn);
    }

    pub(super) fn sync(&mut self) {
        self.durable.extend(mem::take(&mut self.cached));
        self.durable_size = self.size;
    }

    pub(super) fn lose_power(&mut self, rng: &mut Rng) {
        let cached = mem::take(&mut self.cached).into_iter().collect();
        self.write_in_part(cached, rng);
        if rng.bool() {
            self.size = self.durable_size;
        }
        self.sync();
    }

    /// Mixes new blocks with what the file holds, sector by sector.
    fn tear(&self, blocks: Vec<(u64, Bytes)>, rng: &mut Rng) -> Vec<(u64, Bytes)> {
        let sectors = blocks.len() * BLOCK / SECTOR;
        let (pattern, cut) = (rng.u8(..7), rng.usize(..=sectors));
        let mut lands = |sector: usize| match pattern {
            0 => false,
            1 | 2 => true,
            3 => sector < cut,
            4 => sector >= cut,
            5 => sector != cut,
            _ => rng.bool(),
        };
        let mix = |(number, (offset, new)): (usize, (u64, Bytes))| {
            let mut block = self.block(offset).to_vec();
            for (sector, (old, new)) in block.chunks_mut(SECTOR).zip(new.chunks(SECTOR)).enumerate() {
                if lands(number * BLOCK / SECTOR + sector) {
                    old.copy_from_slice(new);
                }
            }
            (offset, block.into())
        };
        blocks.into_iter().enumerate().map(mix).collect()
    }

    /// Changes bytes at any offset, in the cache and on the medium alike.
    pub(super) fn overwrite(&mut self, mut offset: u64, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let skip = offset as usize % BLOCK;
            let (now, later) = bytes.split_at(bytes.len().min(BLOCK - skip));
            let mut block = self.block(offset - skip as u64).to_vec();
            block[skip..skip + now.len()].copy_from_slice(now);
            self.write_durably(vec![(offset - skip as u64, block.into())]);
            (offset, bytes) = (offset + now.len() as u64, later);
        }
    }

    pub(super) fn truncate(&mut self, size: u64) {
        self.overwrite(size, &ZERO_BLOCK[..(size.next_multiple_of(BLOCK as u64) - size) as usize]);
        self.size = size;
        self.sync();
        self.durable.split_off(&size);
    }
}
