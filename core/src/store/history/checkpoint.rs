//! A queue's history as parts of a checkpoint. `docs/format.md` gives their layouts.

use std::ops::RangeInclusive;
use std::rc::Rc;

use bytes::{BufMut, BytesMut};
use tickspool_wire::{Guid, Progress};

use super::producer::{Floor, Producer};
use super::span::{Serial, Span};
use super::{History, Key};
use crate::id::QueueId;
use crate::record::codec::{Decoder, Malformed};
use crate::store::frames::{ITEMS_PER_FRAME, Step, put_list, step};

/// Format 1 listed each GUID of a producer, and the other GUIDs of all queues together. These are only read.
const FORMAT_1_PRODUCER_GUIDS: u32 = 114;
const FORMAT_1_OTHER_GUIDS: u32 = 115;
const KEYS: u32 = 118;
const PRODUCERS: u32 = 119;
const SPANS: u32 = 120;
const PROGRESSES: u32 = 121;

/// The kinds of part that [`History::restore`] reads.
pub(crate) const HISTORY_PARTS: RangeInclusive<u32> = KEYS..=PROGRESSES;

const BAD_SPAN: Malformed = Malformed("a range of GUIDs that is out of order");

impl History {
    /// Writes the history a bucket at a time. Each producer comes with its oldest span, and its others follow.
    pub(crate) fn into_steps(self, queue: QueueId) -> impl Iterator<Item = Step> {
        let id = queue.0.to_le_bytes();
        let keys = self.keys.into_buckets().map(move |bucket| {
            step(move |out| {
                put_list(out, (KEYS, &id), &bucket.items, |out, key| {
                    out.put_slice(&key.guid.0);
                    out.put_slice(&key.expiry);
                });
            })
        });
        let producers = self.producers.into_buckets().flat_map(move |bucket| {
            let long = Vec::from_iter(bucket.items.iter().filter(|it| it.older_len() > 0).cloned());
            let heads = step(move |out| put_list(out, (PRODUCERS, &id), &bucket.items, put_producer));
            std::iter::once(heads).chain(long.into_iter().flat_map(move |producer| later_spans(id, &producer)))
        });
        let progresses = self.progresses.into_buckets().map(move |bucket| {
            step(move |out| {
                put_list(out, (PROGRESSES, &id), &bucket.items, |out, &(producer, progress)| {
                    [producer, progress.number, progress.digest].into_iter().for_each(|field| out.put_u64_le(field));
                });
            })
        });
        keys.chain(producers).chain(progresses)
    }

    /// Adds a part of one of [`HISTORY_PARTS`].
    pub(crate) fn restore(&mut self, kind: u32, from: &mut Decoder<'_>) -> Result<(), Malformed> {
        match kind {
            KEYS => {
                let keys = from.until_end(|from| Ok(Key { guid: Guid(from.array()?), expiry: from.array()? }))?;
                keys.into_iter().for_each(|key| self.add_key(key));
            }
            PRODUCERS => {
                let producer = |from: &mut Decoder<'_>| {
                    Ok((from.array()?, Floor { tick: from.u64()?, expiry_ms: from.u64()? }, span(from)?))
                };
                for (id, floor, span) in from.until_end(producer)? {
                    let slot = self.find_producer(id).unwrap_or_else(|| self.add_producer(id, span));
                    self.producers.get_mut(slot).raise_floor(floor);
                }
            }
            SPANS => {
                let slot = self.find_producer(from.array()?).ok_or(BAD_SPAN)?;
                for span in from.until_end(span)? {
                    if span.first() <= self.producers.get(slot).newest.last() {
                        return Err(BAD_SPAN);
                    }
                    self.change_producer(slot, |producer| producer.push(span));
                }
            }
            _ => {
                let progress =
                    |from: &mut Decoder<'_>| Ok((from.u64()?, Progress { number: from.u64()?, digest: from.u64()? }));
                from.until_end(progress)?.into_iter().for_each(|(producer, it)| self.set_progress(producer, it));
            }
        }
        Ok(())
    }
}

fn put_producer(out: &mut BytesMut, producer: &Producer) {
    out.put_slice(&producer.id);
    out.put_u64_le(producer.floor.tick);
    out.put_u64_le(producer.floor.expiry_ms);
    put_span(out, producer.oldest());
}

fn later_spans(queue: [u8; 8], producer: &Producer) -> impl Iterator<Item = Step> + use<> {
    let (head, mut spans) = (Rc::<[u8]>::from([&queue[..], &producer.id].concat()), producer.spans().skip(1));
    std::iter::from_fn(move || {
        let (head, frame) = (Rc::clone(&head), Vec::from_iter(spans.by_ref().take(ITEMS_PER_FRAME)));
        (!frame.is_empty()).then(|| step(move |out| put_list(out, (SPANS, &head), frame, put_span)))
    })
}

fn put_span(out: &mut BytesMut, span: Span) {
    out.put_u64_le(span.tick);
    out.put_u32_le(span.counter);
    out.put_u32_le(span.count);
    out.put_u64_le(span.expiry_ms);
}

fn span(from: &mut Decoder<'_>) -> Result<Span, Malformed> {
    let span = Span { tick: from.u64()?, counter: from.u32()?, count: from.u32()?, expiry_ms: from.u64()? };
    if span.is_valid() { Ok(span) } else { Err(BAD_SPAN) }
}

/// Adds a part in which format 1 kept GUIDs. Returns false if `kind` is not such a part.
/// `update` applies a change to the history of a queue.
pub(crate) fn restore_format_1_guids(
    kind: u32,
    from: &mut Decoder<'_>,
    mut update: impl FnMut(QueueId, &dyn Fn(&mut History)),
) -> Result<bool, Malformed> {
    match kind {
        FORMAT_1_PRODUCER_GUIDS => {
            let (queue, id) = (QueueId(from.u64()?), from.array()?);
            let guids = from.until_end(|from| from.array().map(u128::from_le_bytes))?;
            update(queue, &|history| {
                let mut slot = history.find_producer(id);
                // From the top: the tick in 56 bits, the version and counter in 24, and the expiry in 48.
                for &bits in &guids {
                    let serial = Serial { tick: (bits >> 72) as u64, counter: (bits >> 48) as u32 & 0xff_ffff };
                    history.add_serial(id, &mut slot, serial, bits as u64 & 0xffff_ffff_ffff);
                }
            });
        }
        FORMAT_1_OTHER_GUIDS => {
            let key = |from: &mut Decoder<'_>| Ok((QueueId(from.u64()?), Key::new(Guid(from.array()?), from.u64()?)));
            for (queue, key) in from.until_end(key)? {
                update(queue, &|history| history.add_key(key));
            }
        }
        _ => return Ok(false),
    }
    Ok(true)
}
