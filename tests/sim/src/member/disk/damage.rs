//! Harm done to a directory from outside, and its undoing. A disk has one such harm at a time.

use bytes::Bytes;
use tickspool_journal::{FileName, Location};

use super::Disk;
use crate::env::Env;
use crate::tally::Count;

const SECTOR_BYTES: u64 = 512;

#[derive(Clone)]
pub(super) enum Damage {
    /// `sector` is as the flip left it. If it differs, it has been written since.
    Flip { location: Location, bit: u8, sector: Bytes },
    /// The file ends at `location`, or is gone.
    Cut { location: Location, contents: Bytes },
}

impl Disk {
    /// Flips a bit that was last written no later than `before`.
    pub(crate) fn flip_bit(&mut self, before: u64, env: &mut Env) {
        let (old, new) = self.writes.split_at(self.writes.partition_point(|write| write.at <= before));
        let Some(write) = env.rng.choice(old).filter(|_| self.damage.is_none()) else { return };
        // Headers come first, and are few among the bytes.
        let end = if env.rng.bool() { write.range.end.min(write.range.start + 256) } else { write.range.end };
        let location = Location { file: write.file, offset: env.rng.u64(write.range.start..end) };
        let is_rewritten = new.iter().any(|it| it.file == location.file && it.range.contains(&location.offset));
        if let (Some(_), false) = (self.sector(location), is_rewritten) {
            let bit = env.rng.u8(..8);
            env.say(format_args!("partition {}: bit {bit} flips in {location}", self.partition));
            env.tally.note(Count::FlippedBits);
            self.fake.flip_bit(location.file, location.offset, bit);
            self.damage = self.sector(location).map(|sector| Damage::Flip { location, bit, sector });
        }
    }

    /// Cuts a segment's file short, or removes it. No process may be running.
    pub(crate) fn cut_file(&mut self, env: &mut Env) {
        let mut files = self.fake.files();
        files.retain(|&(file, size)| matches!(file, FileName::Segment(_)) && size > 0);
        let Some((file, size)) = env.rng.choice(files).filter(|_| self.damage.is_none()) else { return };
        let location = Location { file, offset: if env.rng.bool() { 0 } else { env.rng.u64(..size) } };
        env.say(format_args!("partition {}: all is lost from {location}", self.partition));
        env.tally.note(Count::CutFiles);
        self.damage = Some(Damage::Cut { location, contents: self.fake.contents(file, 0..size) });
        if location.offset == 0 { self.fake.remove(file) } else { self.fake.truncate(file, location.offset) }
    }

    /// A recovery checks every file that it needs. So if one was cut, it was a spare, and may be in new use by now.
    pub(crate) fn has_recovered(&mut self) {
        self.damage.take_if(|damage| matches!(damage, Damage::Cut { .. }));
    }

    /// Where the damage starts.
    pub(crate) fn damage(&self) -> Option<Location> {
        self.damage.as_ref().map(|(Damage::Flip { location, .. } | Damage::Cut { location, .. })| *location)
    }

    /// Undoes the damage, as an operator with a good copy would, so that the run can go on.
    pub(crate) fn repair(&mut self, env: &Env) {
        let location = match self.damage.take() {
            Some(Damage::Flip { location, bit, sector }) if self.sector(location).as_ref() == Some(&sector) => {
                self.fake.flip_bit(location.file, location.offset, bit);
                location
            }
            Some(Damage::Cut { location, contents }) => {
                self.fake.truncate(location.file, contents.len() as u64);
                self.fake.overwrite(location.file, 0, &contents);
                location
            }
            _ => return,
        };
        env.say(format_args!("partition {}: {location} is repaired", self.partition));
    }

    /// Fills the rest of the log's last segment from the same file of another journal. Those bytes are undefined: a
    /// recycled segment holds old payloads there, and a payload can be anything, even a journal.
    pub(crate) fn take_leftovers(&mut self, donor: &Self, env: &mut Env) {
        let Some(file) = self.log_head else { return };
        let (start, end) = (self.uses[&file].end, self.size(file).min(donor.size(file)));
        if start < end {
            env.tally.note(Count::Leftovers);
            self.fake.overwrite(file, start, &donor.fake.contents(file, start..end));
        }
    }

    fn size(&self, file: FileName) -> u64 {
        self.fake.files().into_iter().find(|&(name, _)| name == file).map_or(0, |(_, size)| size)
    }

    fn sector(&self, Location { file, offset }: Location) -> Option<Bytes> {
        let start = offset - offset % SECTOR_BYTES;
        (offset < self.size(file)).then(|| self.fake.contents(file, start..start + SECTOR_BYTES))
    }
}
