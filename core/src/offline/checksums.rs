//! Shows which parts of damaged bytes are still as they were written.
//!
//! A producer's CRC covers one message's data. Only the batch's checksum covers the GUIDs, formats and sequences, and
//! only the entry's covers the confirms beside them, and one damaged message fails both. But the CRC of a whole
//! follows from the CRCs of its parts. With the producer's CRC standing in for the damaged data, both checksums can be
//! worked out as they were, and they then prove everything else at their full strength.

use tickspool_wire::{crc32c, crc32c_append, crc32c_combine};

use crate::record::batch::{Batch, HEADER_BYTES, Message, message_at};
use crate::record::codec::{Malformed, frames};

/// A batch's checksum covers what follows its kind, its length and the checksum itself.
const CHECKED_FROM: usize = 12;
/// No real id or sequence comes near this, and sums below it cannot overflow.
const NUMBER_MAX: u64 = 1 << 62;
/// CRC-32C, reflected.
const POLYNOMIAL: u32 = 0x82f6_3b78;

pub(super) const CHANGED: Malformed = Malformed("a batch that was intact when it was last read, and is not now");

pub(super) fn is_intact(message: &Message<'_>) -> bool {
    crc32c(message.data) == message.crc
}

/// The CRC-32C that a log entry had when it was written, provided that any damage lies within messages' data.
pub fn checksum_as_posted(entry: &[u8]) -> Option<u32> {
    frames(entry).try_fold(0, |checksum, frame| {
        let record = &entry[frame.ok()?.0];
        Some(match Batch::parse(record) {
            Ok(_) => append_as_posted(checksum, record, 0),
            Err(_) => crc32c_append(checksum, record),
        })
    })
}

fn append_as_posted(mut checksum: u32, batch: &[u8], mut summed: usize) -> u32 {
    let mut offset = HEADER_BYTES;
    while let Some((message, next)) = message_at(batch, offset) {
        if !is_intact(&message) {
            checksum = crc32c_append(checksum, &batch[summed..next - message.data.len()]);
            checksum = crc32c_combine(checksum, message.crc, message.data.len());
            summed = next;
        }
        offset = next;
    }
    crc32c_append(checksum, &batch[summed..])
}

/// What looks like a batch at the start of some bytes.
#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    pub(super) batch: Batch<'a>,
    pub(super) bytes: &'a [u8],
}

impl<'a> Candidate<'a> {
    pub(super) fn at(bytes: &'a [u8]) -> Option<Self> {
        let (span, ..) = frames(bytes).next()?.ok()?;
        let bytes = &bytes[span];
        let batch = Batch::parse(bytes).ok()?;
        let stamp = batch.stamp();
        let is_possible = [stamp.queue.0, stamp.first.0].iter().all(|number| (1..NUMBER_MAX).contains(number));
        (is_possible && !batch.sequences().is_empty()).then_some(Self { batch, bytes })
    }

    /// The batch in `bytes`, which was proven when they were first read.
    pub(super) fn reread(bytes: &'a [u8]) -> Result<Batch<'a>, Malformed> {
        Ok(Self::at(bytes).filter(Self::is_proven).ok_or(CHANGED)?.batch)
    }

    /// Whether all of it is as it was written, except the data of messages that fail their own CRC.
    pub(super) fn is_proven(&self) -> bool {
        self.bytes[CHECKED_FROM - 4..CHECKED_FROM] == append_as_posted(0, self.bytes, CHECKED_FROM).to_le_bytes()
    }
}

/// Corrects `bytes`, if changing one of them gives them `checksum`. Returns whether it did.
///
/// This is no proof: other damage to 64 KiB passes for one changed byte about once in 256 times.
pub fn repair_one_byte(bytes: &mut [u8], checksum: u32) -> bool {
    // The difference is the CRC of the error alone. Run backward, it shrinks to one byte where that error lies.
    let mut difference = crc32c(bytes) ^ checksum;
    for byte in bytes.iter_mut().rev() {
        for _ in 0..8 {
            difference = if difference >> 31 == 1 { (difference ^ POLYNOMIAL) << 1 | 1 } else { difference << 1 };
        }
        if let Ok(error) = u8::try_from(difference) {
            *byte ^= error;
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use bytes::BytesMut;
    use proptest::prelude::*;
    use tickspool_wire::{Format, Guid};

    use super::*;
    use crate::id::{Epoch, QueueId, Sequence, Timestamp};
    use crate::record::batch::{BatchWriter, MESSAGE_HEADER_BYTES, Stamp};
    use crate::record::{Change, NewChange};

    const DATA_BYTES: usize = 10;

    /// A batch of three messages, and then another record.
    fn entry() -> Vec<u8> {
        let mut out = BytesMut::new();
        let mut writer = BatchWriter::new(&mut out);
        for number in 1..=3 {
            let data = &[number; DATA_BYTES];
            writer.push(&Message { guid: Guid([number; 16]), format: Format::PLAIN, crc: crc32c(data), data });
        }
        let (queue, first, epoch, arrival) = (QueueId(1), Sequence(1), Epoch(2), Timestamp(3));
        writer.finish(Stamp { queue, first, epoch, arrival, producer: [0; 6], remembered_ms: 0 }, true);
        NewChange::encode(&Change::Expire(first), queue, &mut out);
        out.into()
    }

    #[test]
    fn a_changed_byte_is_forgiven_within_a_messages_data_and_nowhere_else() {
        let (written, message_bytes) = (entry(), MESSAGE_HEADER_BYTES + DATA_BYTES);
        let batch_end = HEADER_BYTES + 3 * message_bytes;
        for (offset, error) in (0..written.len()).flat_map(|offset| (1..=255).map(move |error| (offset, error))) {
            let mut bytes = written.clone();
            bytes[offset] ^= error;
            let is_data = (HEADER_BYTES..batch_end).contains(&offset)
                && (offset - HEADER_BYTES) % message_bytes >= MESSAGE_HEADER_BYTES;
            assert_eq!(checksum_as_posted(&bytes) == Some(crc32c(&written)), is_data, "at {offset}");
            let is_proven = Candidate::at(&bytes).is_some_and(|candidate| candidate.is_proven());
            assert_eq!(is_proven, is_data || offset >= batch_end, "at {offset}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn one_changed_byte_is_repaired(
            written in prop::collection::vec(any::<u8>(), 1..2000),
            at: prop::sample::Index,
            error in 1..=255u8,
        ) {
            let mut bytes = written.clone();
            *at.get_mut(&mut bytes) ^= error;
            prop_assert!(repair_one_byte(&mut bytes, crc32c(&written)));
            prop_assert_eq!(bytes, written);
        }
    }
}
