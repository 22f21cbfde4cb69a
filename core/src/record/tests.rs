//! The records' bytes, which every later release must read.

use proptest::prelude::*;
use tickspool_wire::{Format, Guid};

use super::batch::{BatchWriter, Message, Stamp};
use super::*;
use crate::domain::built_in_domain;
use crate::id::PartitionId;
use crate::id::{Epoch, Place, Timestamp};
use crate::request::{BatchAddress, ExtentBounds};
use crate::store::{Store, StoreLimits};

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn only_record(bytes: &[u8]) -> Record<'_> {
    let [(span, record)] = records(bytes).map(Result::unwrap).collect::<Vec<_>>().try_into().ok().unwrap();
    assert_eq!(span, 0..bytes.len());
    record
}

fn domain() -> Arc<Domain> {
    let settings = built_in_domain("local.priority").unwrap();
    Arc::new(Domain { id: DomainId(2), revision: 3, name: "d".to_owned(), settings })
}

const MESSAGE: Message<'_> = Message { guid: Guid([0xaa; 16]), format: Format::PLAIN, crc: 0x0403_0201, data: b"hi" };
const STAMP: Stamp = Stamp {
    queue: QueueId(7),
    first: Sequence(1),
    epoch: Epoch(4),
    arrival: Timestamp(5),
    producer: [0xbb; 6],
    remembered_ms: 6,
};

fn put(out: &mut BytesMut) {
    let mut writer = BatchWriter::new(out);
    writer.push(&MESSAGE);
    writer.finish(STAMP, true);
}

#[test]
fn a_put_has_its_golden_bytes_and_notices_any_flipped_bit() {
    let mut out = BytesMut::new();
    put(&mut out);
    let checked = "0100 bbbbbbbbbbbb 0700000000000000 0100000000000000 0400000000000000 0500000000000000 06000000 \
        aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa 02000000 01020304 00 6869";
    let checksum = hex(&tickspool_wire::crc32c(&out[12..]).to_le_bytes());
    assert_eq!(hex(&out), format!("01000000 53000000 {checksum} {checked}").replace(' ', ""));
    let batch = Batch::verify(&out).unwrap();
    assert_eq!((batch.stamp(), Vec::from_iter(batch.messages())), (STAMP, vec![MESSAGE]));
    for bit in 0..out.len() * 8 {
        let mut damaged = out.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(Batch::verify(&damaged).is_err(), "bit {bit}");
    }
}

#[test]
fn changes_have_their_golden_bytes() {
    let (ranges, source) =
        (vec![Sequence(1)..Sequence(3)], QueueAddress { partition: PartitionId(1), queue: QueueId(2) });
    let dead_letter = Change::DeadLetter { app: 1, sequence: Sequence(2), number: 3, failure: Failure::Rejected };
    let progress = Change::Progress { producer: 1, progress: Progress { number: 2, digest: 3 } };
    let slots = KeySlots::from_iter(KeySlots::ALL.iter().filter(|slot| [0, 9, 1023].contains(&slot.index())));
    let owner_body = format!("0100 0500000000000000 0102 {} 80", "00".repeat(125));
    for (change, head, body) in [
        (Change::KeyOwner(1, OwnerId(5), slots.into()), "1e000000 9a000000", &*owner_body),
        (Change::Confirm(1, ranges.clone()), "02000000 22000000", "0100 0100000000000000 0300000000000000"),
        (Change::Attempt(1, ranges), "03000000 22000000", "0100 0100000000000000 0300000000000000"),
        (Change::Expire(Sequence(9)), "04000000 18000000", "0900000000000000"),
        (dead_letter, "08000000 23000000", "0100 0200000000000000 0300000000000000 02"),
        (Change::Trim(Sequence(9)), "15000000 18000000", "0900000000000000"),
        (Change::DropValues, "16000000 10000000", ""),
        (Change::LetterSent, "09000000 10000000", ""),
        (Change::Keep, "0f000000 10000000", ""),
        (progress, "10000000 28000000", "0100000000000000 0200000000000000 0300000000000000"),
        (Change::LetterReceived { source, number: 3 }, "0a000000 22000000", "0100 0200000000000000 0300000000000000"),
    ] {
        let mut out = BytesMut::new();
        change.encode(QueueId(7), &mut out);
        assert_eq!(hex(&out), format!("{head} 0700000000000000 {body}").replace(' ', ""));
        assert!(matches!(only_record(&out), Record::Change(QueueId(7), read) if read == change));
    }
}

#[test]
fn structures_have_their_golden_bytes() {
    let limits = r#"{"messages":4294967296,"bytes":1099511627776,"messages_watermark":0.8,"bytes_watermark":0.8}"#;
    let json = format!(
        r#"{{"mode":"priority","apps":[{{"name":"__default","subscriptions":[]}}],"durability":"quorum",
        "queue_limits":{limits},"domain_limits":{limits},"ttl_seconds":0,"attempts_max":0,"deduplication_ms":300000,
        "producers_max":0,"consumers_max":0,"queues_max":0,"idle_seconds_max":0,"confirm_timeout_ms":0,
        "redelivery_delay_ms":1000,"dead_letter_queue":null,"expose_sequence":false,"retention":null,"key":null,
        "keeps_last_values":false,"orders_by_key":false}}"#
    )
    .replace(char::is_whitespace, "");
    let settings = format!(
        "02000000 0300000000000000 01000000 64 {}{}",
        hex(&(json.len() as u32).to_le_bytes()),
        hex(json.as_bytes())
    );
    let (id, name) = (DomainId(2), || "q".to_owned());
    let address = QueueAddress { partition: PartitionId(1), queue: QueueId(7) };
    for (structure, kind, body) in [
        (Structure::Settings(domain()), 5, &*settings),
        (Structure::Create { queue: QueueId(7), domain: id, name: name() }, 6, "0700000000000000 02000000 01000000 71"),
        (Structure::Retire(QueueId(7)), 7, "0700000000000000"),
        (Structure::HistoryRoom { domain: id, bytes: 9 }, 14, "02000000 0900000000000000"),
        (Structure::Catalog(CatalogRecord::Define(domain())), 11, &settings),
        (
            Structure::Catalog(CatalogRecord::Assign { domain: id, name: name(), address }),
            12,
            "02000000 01000000 71 0100 0700000000000000",
        ),
        (Structure::Catalog(CatalogRecord::Release { domain: id, name: name() }), 13, "02000000 01000000 71"),
    ] {
        let mut out = BytesMut::new();
        structure.encode(&mut out);
        assert_eq!((&out[..4], hex(&out[8..])), (&[kind, 0, 0, 0][..], body.replace(' ', "")));
        assert!(matches!(only_record(&out), Record::Structure(read) if read == structure));
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn an_entry_that_is_cut_short_is_an_error_unless_it_ends_between_records(cut in 0..1000usize) {
        let mut entry = BytesMut::new();
        Structure::Settings(domain()).encode(&mut entry);
        Structure::Create { queue: QueueId(7), domain: DomainId(2), name: "q".to_owned() }.encode(&mut entry);
        put(&mut entry);
        Change::Confirm(0, [Sequence(1)..Sequence(2), Sequence(5)..Sequence(6)]).encode(QueueId(7), &mut entry);
        let cut = cut % entry.len();
        let is_boundary = records(&entry).any(|record| record.unwrap().0.start == cut);
        let mut store = Store::new(StoreLimits { cache_bytes_max: 0, history_bytes_max: 1 << 20 });
        prop_assert_eq!(store.apply(&entry[..cut], Timestamp(0), Place(1)).is_ok(), is_boundary);
    }
}

#[test]
fn an_extent_gives_its_queues_batches_and_none_that_was_replaced_or_copied_for_an_app() {
    let batch = |queue, first, epoch| {
        let mut out = BytesMut::new();
        let mut writer = BatchWriter::new(&mut out);
        (0..2).for_each(|_| writer.push(&MESSAGE));
        writer.finish(Stamp { queue: QueueId(queue), first: Sequence(first), epoch: Epoch(epoch), ..STAMP }, true);
        out.to_vec()
    };
    let extract = |end, records: &[Vec<u8>]| {
        let extent = Some(ExtentBounds { end: Sequence(end), first_entry_bytes: 0 });
        let address = BatchAddress { queue: QueueId(7), first: Sequence(1), place: Place(1), length: 0, extent };
        address.extract(&records.concat().into()).ok().map(|batches| batches.to_vec())
    };
    let log = [batch(7, 1, 4), batch(8, 3, 4), batch(7, 3, 4), batch(7, 5, 4), batch(7, 3, 6)];
    assert_eq!(extract(5, &log), Some([batch(7, 1, 4), batch(7, 3, 6)].concat()));
    let copies = [batch(7, 1, 4), batch(7, 3, 4), batch(7, 2, 4), batch(7, 40, 4), batch(7, 5, 4)];
    assert_eq!(extract(7, &copies), Some([batch(7, 1, 4), batch(7, 3, 4), batch(7, 5, 4)].concat()));
    assert_eq!([extract(7, &log), extract(7, &[batch(7, 1, 4), batch(7, 5, 4)])], [None, None]);
}
