//! A block of runs in a few bytes each, of which any one can be read without the others.
//!
//! The runs are the rows of a table. Each column has a base, which is its lowest value, and each cell holds its distance
//! from that in as few bits as the column needs. A column whose values are all the same takes none.
//!
//! ```text
//! | 7 bases, a word each | 7 widths and the row count, a byte each | the rows, back to back, from the lowest bit |
//! ```

use std::rc::Rc;

use bytes::{BufMut, BytesMut};

use super::run::{Run, Sizes};
use crate::id::{Place, Sequence, Timestamp};
use crate::record::batch::{HEADER_BYTES, MESSAGE_HEADER_BYTES};
use crate::record::codec::{Decoder, Malformed};

pub(super) const BLOCK_RUNS_MAX: usize = 64;

const COLUMNS: usize = 7;
const HEADER_WORDS: usize = COLUMNS + 1;
/// The most that a block takes for its header and its last, partly filled word, and the most that it takes for a row.
pub(super) const BLOCK_BYTES_MAX: u64 = 8 * (HEADER_WORDS as u64 + 1);
pub(super) const ROW_BYTES_MAX: u64 = 33;

const BAD_BLOCK: Malformed = Malformed("a block of the index that contradicts itself");

/// The first sequence less the row's number, the arrival, the place, the count of messages, how many of them are gone,
/// the size of each, and 0. If the sizes differ, the last two are their sum, and the number of their list from 1.
type Row = [u64; COLUMNS];

#[derive(Clone, Debug)]
pub(super) struct PackedRuns {
    words: Rc<[u64]>,
    size_lists: Option<Rc<[Rc<[u32]>]>>,
}

impl PackedRuns {
    /// Packs from 1 to [`BLOCK_RUNS_MAX`] runs.
    pub(super) fn of<'a>(runs: impl Iterator<Item = &'a Run>) -> Self {
        let (mut rows, mut len, mut size_lists) = ([Row::default(); BLOCK_RUNS_MAX], 0, Vec::new());
        for run in runs {
            let (size, list) = match &run.sizes {
                Sizes::Same(size) => (u64::from(*size), 0),
                Sizes::Each(sizes) => {
                    size_lists.push(Rc::clone(sizes));
                    (u64::from(run.length) - header_bytes(run.count.into()), size_lists.len() as u64)
                }
            };
            // Less its row's number, the sequence is the same all through a backlog of lone messages.
            let (first, gone) = (run.first.0.wrapping_sub(len as u64), run.count - run.live);
            rows[len] = [first, run.arrival.0, run.place.0, run.count.into(), gone.into(), size, list];
            len += 1;
        }
        let (mut bases, mut highest) = (rows[0], rows[0]);
        for row in &rows[..len] {
            for column in 0..COLUMNS {
                bases[column] = bases[column].min(row[column]);
                highest[column] = highest[column].max(row[column]);
            }
        }
        let mut widths = [len as u8; COLUMNS + 1];
        for column in 0..COLUMNS {
            widths[column] = (u64::BITS - (highest[column] - bases[column]).leading_zeros()) as u8;
        }

        let mut words: Rc<[u64]> = std::iter::repeat_n(0, word_count(widths)).collect();
        let (header, cells) = Rc::get_mut(&mut words).expect("it is new").split_at_mut(HEADER_WORDS);
        header[..COLUMNS].copy_from_slice(&bases);
        header[COLUMNS] = u64::from_le_bytes(widths);
        let mut bit = 0;
        for row in &rows[..len] {
            for column in 0..COLUMNS {
                write_bits(cells, bit, row[column] - bases[column]);
                bit += usize::from(widths[column]);
            }
        }
        Self { words, size_lists: (!size_lists.is_empty()).then(|| size_lists.into()) }
    }

    pub(super) fn len(&self) -> usize {
        self.widths()[COLUMNS].into()
    }

    pub(super) fn get(&self, index: usize) -> Run {
        let [first, arrival, place, count, gone, size, list] = self.row(index);
        let (sizes, data_bytes) = match (&self.size_lists, list as usize) {
            (Some(lists), list @ 1..) => (Sizes::Each(Rc::clone(&lists[list - 1])), size),
            _ => (Sizes::Same(size as u32), size * count),
        };
        Run {
            first: Sequence(first.wrapping_add(index as u64)),
            arrival: Timestamp(arrival),
            place: Place(place),
            length: (header_bytes(count) + data_bytes) as u32,
            count: count as u16,
            live: (count - gone) as u16,
            sizes,
        }
    }

    /// How many of the runs begin at or before `sequence`.
    pub(super) fn count_begun_by(&self, sequence: Sequence) -> usize {
        let (widths, cells) = (self.widths(), &self.words[HEADER_WORDS..]);
        let (row_bits, mut low, mut high) = (row_bits(widths), 0, self.len());
        while low < high {
            let middle = (low + high) / 2;
            let first = self.words[0].wrapping_add(read_bits(cells, middle * row_bits, widths[0]));
            if first.wrapping_add(middle as u64) <= sequence.0 { low = middle + 1 } else { high = middle }
        }
        low
    }

    /// What [`encode`](Self::encode) writes, beside the lists of sizes.
    pub(super) fn table_bytes(&self) -> u64 {
        8 * self.words.len() as u64
    }

    pub(super) fn listed_sizes(&self) -> u64 {
        self.lists().map(|sizes| sizes.len() as u64).sum()
    }

    pub(super) fn encode(&self, out: &mut BytesMut) {
        self.words.iter().for_each(|&word| out.put_u64_le(word));
        self.lists().flatten().for_each(|&size| out.put_u32_le(size));
    }

    pub(super) fn decode(from: &mut Decoder<'_>) -> Result<Self, Malformed> {
        let (bases, widths) = (from.bytes(8 * COLUMNS)?, from.array::<{ COLUMNS + 1 }>()?);
        if widths.iter().any(|&width| width > 64) || !(1..=BLOCK_RUNS_MAX).contains(&widths[COLUMNS].into()) {
            return Err(BAD_BLOCK);
        }
        let cells = from.bytes(8 * (word_count(widths) - HEADER_WORDS))?;
        let words = bases.as_chunks().0.iter().chain([&widths]).chain(cells.as_chunks().0);
        let mut packed = Self { words: words.copied().map(u64::from_le_bytes).collect(), size_lists: None };
        let (mut size_lists, mut end) = (Vec::<Rc<[u32]>>::new(), 0);
        for index in 0..packed.len() {
            let [first, _, _, count, gone, size, list] = packed.row(index);
            let first = first.wrapping_add(index as u64);
            if first < end || gone >= count || count > u16::MAX.into() || size > u32::MAX.into() {
                return Err(BAD_BLOCK);
            }
            end = first.checked_add(count).ok_or(BAD_BLOCK)?;
            if header_bytes(count) + if list == 0 { size * count } else { size } > u32::MAX.into() {
                return Err(BAD_BLOCK);
            }
            if list > 0 {
                let sizes = from.bytes(4 * count as usize)?.as_chunks().0.iter().copied().map(u32::from_le_bytes);
                size_lists.push(sizes.clone().collect());
                if list != size_lists.len() as u64 || sizes.map(u64::from).sum::<u64>() != size {
                    return Err(BAD_BLOCK);
                }
            }
        }
        packed.size_lists = (!size_lists.is_empty()).then(|| size_lists.into());
        Ok(packed)
    }

    fn lists(&self) -> impl Iterator<Item = &[u32]> {
        self.size_lists.iter().flat_map(|lists| lists.iter()).map(|sizes| &**sizes)
    }

    /// The row count follows them.
    #[inline]
    fn widths(&self) -> [u8; COLUMNS + 1] {
        self.words[COLUMNS].to_le_bytes()
    }

    #[inline]
    fn row(&self, index: usize) -> Row {
        let (widths, (bases, cells)) = (self.widths(), self.words.split_at(HEADER_WORDS));
        let (mut row, mut bit) = (Row::default(), index * row_bits(widths));
        for column in 0..COLUMNS {
            row[column] = bases[column].wrapping_add(read_bits(cells, bit, widths[column]));
            bit += usize::from(widths[column]);
        }
        row
    }
}

/// What a batch of `count` messages takes beside their properties and payloads.
fn header_bytes(count: u64) -> u64 {
    HEADER_BYTES as u64 + MESSAGE_HEADER_BYTES as u64 * count
}

#[inline]
fn row_bits(widths: [u8; COLUMNS + 1]) -> usize {
    widths[..COLUMNS].iter().map(|&width| usize::from(width)).sum()
}

fn word_count(widths: [u8; COLUMNS + 1]) -> usize {
    HEADER_WORDS + (row_bits(widths) * usize::from(widths[COLUMNS])).div_ceil(64)
}

/// The bits that `value` takes must still be zero.
#[inline]
fn write_bits(words: &mut [u64], bit: usize, value: u64) {
    if value != 0 {
        let shifted = u128::from(value) << (bit % 64);
        words[bit / 64] |= shifted as u64;
        if let overflow @ 1.. = (shifted >> 64) as u64 {
            words[bit / 64 + 1] |= overflow;
        }
    }
}

#[inline]
fn read_bits(words: &[u64], bit: usize, width: u8) -> u64 {
    if width == 0 {
        return 0;
    }
    let pair = u128::from(words[bit / 64]) | u128::from(words.get(bit / 64 + 1).copied().unwrap_or(0)) << 64;
    (pair >> (bit % 64)) as u64 & u64::MAX >> (64 - width)
}
