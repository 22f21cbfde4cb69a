//! Freezes a store, writes it out a slice at a time while the live one moves on, and reads it back.
//!
//! A slice is a row of frames, as an entry is. No frame is large, however large the store. `docs/format.md` gives
//! their layouts.

use std::iter::once;
use std::rc::Rc;
use std::sync::Arc;

use bytes::{BufMut, Bytes, BytesMut};

use super::archive::{ARCHIVE, EXTENTS};
use super::frames::{Step, put_list, step};
use super::history::{HISTORY_PARTS, restore_format_1_guids};
use super::last_values::{FrozenValues, VALUES, VALUES_SINCE};
use super::queue::{Letter, Queue, Usage};
use super::runs::{FORMAT_1_RUNS, PACKED_RUNS};
use super::{DomainShare, Store};
use crate::catalog::CatalogRecord;
use crate::id::{DomainId, Epoch, OwnerId, PartitionId, QueueId, Sequence, Timestamp};
use crate::key_slot::KeySlots;
use crate::record::codec::{Decoder, Encode, Malformed, framed, frames};
use crate::record::{Failure, Redrive, Structure};

/// A slice ends with the frame that takes it past this size.
const SLICE_BYTES_TARGET: usize = 64 << 10;

const TIME: u32 = 101;
const RETIRED: u32 = 102;
const DOMAIN: u32 = 103;
const CATALOG_DOMAIN: u32 = 104;
const CATALOG_QUEUES: u32 = 105;
const CATALOG_LAST_IDS: u32 = 106;
pub(crate) const QUEUE: u32 = 107;
const EPOCHS: u32 = 108;
const PENDING: u32 = 109;
const ATTEMPTS: u32 = 110;
const OUTBOX: u32 = 112;
const LETTERS_RECEIVED: u32 = 113;
const HISTORY_ROOM: u32 = 116;
const KEPT: u32 = 117;
const REDRIVE: u32 = 122;
const REDRIVE_RECEIVED: u32 = 123;
const CATALOG_SETTING: u32 = 130;
const KEY_OWNERS: u32 = 140;

/// A store as it was at one point in its log.
pub struct Checkpoint {
    steps: Box<dyn Iterator<Item = Step>>,
    written: BytesMut,
}

impl Checkpoint {
    /// The next slice for [`Store::restore`], until the whole store has been given.
    pub fn next_slice(&mut self) -> Option<Bytes> {
        while self.written.len() < SLICE_BYTES_TARGET
            && let Some(step) = self.steps.next()
        {
            step(&mut self.written);
        }
        let ends = frames(&self.written).flatten().map(|(span, ..)| span.end);
        let end = ends.reduce(|end, next| if end < SLICE_BYTES_TARGET { next } else { end })?;
        Some(self.written.split_to(end).freeze())
    }
}

impl Store {
    /// Freezes the store, for the price of a reference to each queue and each chunk of last values.
    pub fn freeze(&self) -> Checkpoint {
        let (time, retired, catalog) = (self.time, self.retired.clone(), Rc::clone(&self.catalog));
        let domains: Vec<_> =
            self.domains.values().map(|share| (Arc::clone(&share.domain), share.history_bytes)).collect();
        let head = step(move |out| {
            framed(out, TIME, |out| out.put_u64_le(time.0));
            put_list(out, (RETIRED, &[]), retired, |out, ids| {
                out.put_range(&(Sequence(ids.start.0)..Sequence(ids.end.0)))
            });
            for (domain, history_bytes) in domains {
                framed(out, DOMAIN, |out| out.put_domain(&domain));
                put_list(out, (HISTORY_ROOM, &domain.id.0.to_le_bytes()), history_bytes, BytesMut::put_u64_le);
            }
            for (id, listing) in &catalog.domains {
                framed(out, CATALOG_DOMAIN, |out| out.put_domain(&listing.domain));
                put_list(out, (CATALOG_QUEUES, &id.0.to_le_bytes()), &listing.queues, |out, (name, &address)| {
                    out.put_text(name);
                    out.put_address(address);
                });
            }
            catalog.settings().for_each(|setting| framed(out, CATALOG_SETTING, |out| out.put_json(&setting)));
            put_list(out, (CATALOG_LAST_IDS, &[]), &catalog.partitions, |out, (partition, load)| {
                out.put_u16_le(partition.0);
                out.put_u64_le(load.last_queue.0);
            });
        });

        let values_of = |queue: &Queue| self.last_values.get(&queue.id).map(|values| values.freeze());
        let queues: Vec<_> = self.queues.values().map(|queue| (Rc::clone(queue), values_of(queue))).collect();
        let steps = once(head).chain(queues.into_iter().flat_map(queue_steps));
        Checkpoint { steps: Box::new(steps), written: BytesMut::new() }
    }

    /// At most what a checkpoint would take now. It looks at every queue.
    pub fn checkpoint_bytes(&self) -> u64 {
        let settings = |domain: &crate::domain::Domain| {
            let apps = domain.settings.apps.iter();
            let texts = apps.flat_map(|app| once(&*app.name).chain(app.subscriptions.iter().map(|it| it.text())));
            4096 + texts.map(|text| 32 + 2 * text.len()).sum::<usize>()
        };
        let queue = |queue: &Rc<Queue>| {
            let apps = queue
                .apps
                .iter()
                .map(|app| 40 + 17 * app.pending.len() + 18 * app.attempts.len() + 154 * app.key_owners.len());
            let letters = queue.outbox.front().map_or(0, |letter| 32 + letter.app.len()) * queue.outbox.len();
            let marks = 17 * queue.epochs.len() + 19 * queue.letters_received.len();
            let large = queue.runs.checkpoint_bytes() + queue.history.size().checkpoint_bytes();
            let sent = queue.redrive.iter().map(|it| 48 + it.origin_uri.len() + it.app.len() + 16 * it.letters.len());
            let redrives = sent.chain(queue.redrives_received.values().map(|(_, refused)| 40 + 16 * refused.len()));
            let large = large + queue.archive.as_ref().map_or(0, |archive| archive.checkpoint_bytes());
            350 + apps.chain(redrives).sum::<usize>() + letters + marks + large as usize
        };
        let listings = self.catalog.domains.values().map(|it| settings(&it.domain) + 80 * it.queues.len());
        let domains = self.domains.values().map(|share| settings(&share.domain));
        let rest = listings.chain(domains).chain(self.queues.values().map(queue)).sum::<usize>();
        let values = self.last_values_bytes();
        (1024 + 17 * self.retired.len() + self.catalog.settings_bytes() + rest) as u64 + values + values / 256
    }

    /// Adds the next slice of a checkpoint to a store that began empty.
    ///
    /// # Errors
    /// The slice holds something that this build cannot read. The store is then of no further use.
    pub fn restore(&mut self, slice: &[u8]) -> Result<(), Malformed> {
        frames(slice).try_for_each(|frame| {
            let (_, kind, mut body) = frame?;
            self.restore_frame(kind, &mut body)
        })
    }

    fn restore_frame(&mut self, kind: u32, from: &mut Decoder<'_>) -> Result<(), Malformed> {
        match kind {
            TIME => self.time = Timestamp(from.u64()?),
            RETIRED => {
                let ranges = from.until_end(Decoder::range)?;
                self.retired.extend(ranges.into_iter().map(|ids| QueueId(ids.start.0)..QueueId(ids.end.0)));
            }
            DOMAIN => self.restructure(Structure::Settings(from.domain()?)),
            CATALOG_DOMAIN => self.restructure(Structure::Catalog(CatalogRecord::Define(from.domain()?))),
            CATALOG_SETTING => self.restructure(Structure::Catalog(CatalogRecord::Set(from.json()?))),
            CATALOG_QUEUES => {
                let domain = DomainId(from.u32()?);
                for (name, address) in from.until_end(|from| Ok((from.text()?, from.address()?)))? {
                    self.restructure(Structure::Catalog(CatalogRecord::Assign { domain, name, address }));
                }
            }
            CATALOG_LAST_IDS => {
                for (partition, last) in from.until_end(|from| Ok((PartitionId(from.u16()?), QueueId(from.u64()?))))? {
                    Rc::make_mut(&mut self.catalog).partitions.entry(partition).or_default().last_queue = last;
                }
            }
            QUEUE => {
                let (id, domain, name) = (QueueId(from.u64()?), DomainId(from.u32()?), from.text()?);
                let DomainShare { domain, usage, .. } = self.domains.get_mut(&domain).ok_or(OUT_OF_PLACE)?;
                let mut queue = Queue::new(id, name, Arc::clone(domain));
                queue.next = Sequence(from.u64()?);
                queue.usage = Usage { messages: from.u64()?, bytes: from.u64()? };
                queue.last_letter = from.u64()?;
                *usage += queue.usage;
                self.queues.insert(id, Rc::new(queue));
                self.reset_last_values(id);
            }
            VALUES_SINCE | VALUES => {
                let mut outcome = Err(OUT_OF_PLACE);
                self.update_last_values(QueueId(from.u64()?), |values, name| {
                    outcome = values.restore(kind, from, name)
                });
                outcome?;
            }
            HISTORY_ROOM => {
                self.restructure(Structure::HistoryRoom { domain: DomainId(from.u32()?), bytes: from.u64()? })
            }
            _ if restore_format_1_guids(kind, from, |id, add| self.update(id, |queue, _| add(&mut queue.history)))? => {
            }
            _ => {
                let mut outcome = Err(OUT_OF_PLACE);
                self.update(QueueId(from.u64()?), |queue, _| outcome = restore_part(queue, kind, from));
                outcome?;
            }
        }
        Ok(())
    }
}

const OUT_OF_PLACE: Malformed = Malformed("a part of a checkpoint without the part that it belongs to");

fn queue_steps((queue, values): (Rc<Queue>, Option<FrozenValues>)) -> impl Iterator<Item = Step> {
    // The log knows only that an in-memory queue exists, and a checkpoint must say no more than the log.
    let queue = match queue.settings().is_journaled() {
        true => queue,
        false => Rc::new(Queue::new(queue.id, queue.name.clone(), Arc::clone(&queue.domain))),
    };
    let runs = queue.runs.clone().into_steps(queue.id);
    let history = queue.history.clone().into_steps(queue.id);
    let queue_id = queue.id;
    let archive = queue.archive.clone().into_iter().flat_map(move |archive| archive.into_steps(queue_id));
    let values = values.filter(|_| queue.settings().is_journaled());
    let values = values.into_iter().flat_map(move |values| values.into_steps(queue_id));
    once(step(move |out| put_queue(out, &queue))).chain(runs).chain(history).chain(archive).chain(values)
}

fn put_queue(out: &mut BytesMut, queue: &Queue) {
    let id = queue.id.0.to_le_bytes();
    framed(out, QUEUE, |out| {
        out.put_slice(&id);
        out.put_u32_le(queue.domain.id.0);
        out.put_text(&queue.name);
        for field in [queue.next.0, queue.usage.messages, queue.usage.bytes, queue.last_letter] {
            out.put_u64_le(field);
        }
    });
    if queue.is_kept {
        framed(out, KEPT, |out| out.put_slice(&id));
    }
    put_list(out, (EPOCHS, &id), &queue.epochs, |out, (first, epoch)| {
        out.put_u64_le(first.0);
        out.put_u64_le(epoch.0);
    });
    for (slot, app) in (0u16..).zip(&queue.apps) {
        let head = [&id[..], &slot.to_le_bytes()].concat();
        put_list(out, (PENDING, &head), app.pending.iter(), |out, range| out.put_range(range));
        put_list(out, (ATTEMPTS, &head), app.attempts.iter(), |out, (range, &count)| {
            out.put_range(range);
            out.put_u8(count);
        });
        put_list(out, (KEY_OWNERS, &head), &app.key_owners, |out, (owner, slots)| {
            out.put_u64_le(owner.0);
            slots.encode(out);
        });
    }
    put_list(out, (OUTBOX, &id), &queue.outbox, |out, letter| {
        out.put_u64_le(letter.number);
        out.put_u64_le(letter.sequence.0);
        out.put_text(&letter.app);
        out.put_slice(&[letter.attempts, letter.failure as u8]);
    });
    put_list(out, (LETTERS_RECEIVED, &id), &queue.letters_received, |out, (&source, &number)| {
        out.put_address(source);
        out.put_u64_le(number);
    });
    put_list(out, (REDRIVE, &id), &queue.redrive, |out, redrive| redrive.encode(out));
    for (&source, (number, refused)) in &queue.redrives_received {
        framed(out, REDRIVE_RECEIVED, |out| {
            out.put_slice(&id);
            out.put_address(source);
            out.put_u64_le(*number);
            refused.iter().for_each(|range| out.put_range(range));
        });
    }
}

fn restore_part(queue: &mut Queue, kind: u32, from: &mut Decoder<'_>) -> Result<(), Malformed> {
    match kind {
        EPOCHS => queue.epochs.extend(from.until_end(|from| Ok((Sequence(from.u64()?), Epoch(from.u64()?))))?),
        PENDING => {
            let app = queue.apps.get_mut(usize::from(from.u16()?)).ok_or(OUT_OF_PLACE)?;
            app.pending.extend(from.until_end(Decoder::range)?);
        }
        ATTEMPTS => {
            let app = queue.apps.get_mut(usize::from(from.u16()?)).ok_or(OUT_OF_PLACE)?;
            app.attempts.extend(from.until_end(|from| Ok((from.range()?, from.u8()?)))?);
        }
        KEY_OWNERS => {
            let app = queue.apps.get_mut(usize::from(from.u16()?)).ok_or(OUT_OF_PLACE)?;
            let owner = |from: &mut Decoder<'_>| Ok((OwnerId(from.u64()?), KeySlots::from_bytes(from.array()?)));
            app.key_owners.extend(from.until_end(owner)?);
        }
        FORMAT_1_RUNS | PACKED_RUNS => queue.runs.restore(kind, from)?,
        OUTBOX => {
            let letter = |from: &mut Decoder<'_>| {
                let (number, sequence, app) = (from.u64()?, Sequence(from.u64()?), from.text()?);
                Ok(Letter { number, sequence, app, attempts: from.u8()?, failure: Failure::decode(from)? })
            };
            from.until_end(letter)?.into_iter().for_each(|letter| queue.post_letter(letter));
        }
        LETTERS_RECEIVED => queue.letters_received.extend(from.until_end(|from| Ok((from.address()?, from.u64()?)))?),
        REDRIVE => queue.redrive = Some(Redrive::decode(from)?),
        REDRIVE_RECEIVED => {
            drop(queue.redrives_received.insert(from.address()?, (from.u64()?, from.until_end(Decoder::range)?)))
        }
        KEPT => queue.is_kept = true,
        ARCHIVE | EXTENTS => queue.archive.as_mut().ok_or(OUT_OF_PLACE)?.restore(kind, from)?,
        _ if HISTORY_PARTS.contains(&kind) => queue.history.restore(kind, from)?,
        _ => return Err(Malformed("a part of a checkpoint of an unknown kind")),
    }
    Ok(())
}
