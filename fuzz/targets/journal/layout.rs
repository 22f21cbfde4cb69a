//! Finds a journal's headers and sets their checksums right, from the layouts in `docs/format.md`.

use std::collections::BTreeMap;

use tickspool_journal::{BLOCK_BYTES, FakeDisk, FileName};
use tickspool_wire::crc32c;

const FRAME_BYTES: usize = 88;
const ENTRY_BYTES: usize = 40;

/// Where the headers of a sound journal are.
#[derive(Default)]
pub struct Layout {
    all: Vec<(FileName, u64)>,
    envelopes: Vec<FileName>,
    /// By kind and number, which is the order in which they name each other. Each has its first checksum.
    frames: BTreeMap<(u32, u64), (FileName, usize, u32)>,
}

impl Layout {
    pub fn of(disk: &FakeDisk) -> Self {
        let mut layout = Self::default();
        for (file, size) in disk.files() {
            if !disk.contents(file, 0..4).starts_with(b"TSPL") {
                continue;
            }
            layout.envelopes.push(file);
            layout.all.push((file, 0));
            let bytes = disk.contents(file, 0..size);
            for at in (0..bytes.len()).step_by(BLOCK_BYTES as usize).filter(|&at| bytes[at..].starts_with(b"TSFR")) {
                let frame = &bytes[at..];
                layout.frames.insert((word(frame, 32), word(frame, 24).into()), (file, at, word(frame, 4)));
                let headers = entries(frame).into_iter().map(|(entry, _)| entry).chain([0]);
                layout.all.extend(headers.map(|header| (file, (at + header) as u64)));
            }
        }
        layout
    }

    pub fn header(&self, choice: u8) -> (FileName, u64) {
        self.all[usize::from(choice) % self.all.len()]
    }

    pub fn seal(&self, disk: &mut FakeDisk) {
        let read = |(file, size)| self.envelopes.contains(&file).then(|| (file, disk.contents(file, 0..size).to_vec()));
        let mut files = BTreeMap::from_iter(disk.files().into_iter().filter_map(read));
        for bytes in files.values_mut().filter(|bytes| bytes.len() >= 24) {
            if let Some(checksum) = bytes.get(12..word(bytes, 12) as usize).map(crc32c) {
                set_word(bytes, 8, checksum);
            }
        }
        let mut renamed = BTreeMap::new();
        for &(file, at, old) in self.frames.values() {
            if let Some(frame) =
                files.get_mut(&file).and_then(|it| it.get_mut(at..)).filter(|it| it.len() >= FRAME_BYTES)
            {
                seal_frame(frame, at, &renamed);
                renamed.insert(old, word(frame, 4));
            }
        }
        files.iter().for_each(|(&file, bytes)| disk.overwrite(file, 0, bytes));
    }
}

fn seal_frame(frame: &mut [u8], at: usize, renamed: &BTreeMap<u32, u32>) {
    let salt = frame[16..24].to_vec();
    let salted = |offset: usize, bytes: &[u8]| crc32c(&[&salt, &(offset as u64).to_le_bytes()[..], bytes].concat());
    let mut checksums = Vec::new();
    for (entry, end) in entries(frame) {
        if let Some(checksum) = frame.get(entry + ENTRY_BYTES..end).map(crc32c) {
            set_word(frame, entry + 12, checksum);
        }
        let checksum = salted(at + entry, &frame[entry + 4..entry + ENTRY_BYTES]);
        set_word(frame, entry, checksum);
        checksums.extend(checksum.to_le_bytes());
    }
    if let Some(&previous) = renamed.get(&word(frame, 44)) {
        set_word(frame, 44, previous);
    }
    set_word(frame, 48, crc32c(&checksums));
    let checksum = salted(at, &frame[8..FRAME_BYTES]);
    set_word(frame, 4, checksum);
}

/// Where each entry of a frame starts, and where it says that it ends.
fn entries(frame: &[u8]) -> Vec<(usize, usize)> {
    let (mut entries, mut at) = (Vec::new(), FRAME_BYTES);
    while at < word(frame, 40) as usize && at + ENTRY_BYTES <= frame.len() && entries.len() < 64 {
        let end = at + ENTRY_BYTES + word(frame, at + 8) as usize;
        entries.push((at, end));
        at = end;
    }
    entries
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*bytes[at..].first_chunk().unwrap())
}

fn set_word(bytes: &mut [u8], at: usize, value: u32) {
    bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
}
