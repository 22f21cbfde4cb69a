//! What a broker does with a data directory that is damaged, or that a later release wrote.

use tickspool_tests::{Broker, Data, Dialect, Domain, QUEUE, Role, Setup, Want};
use tickspool_wire::{EventType, crc32c};

use crate::assert_mentions;
use crate::sample::{self, ORDERS};

pub(crate) fn text(number: u32) -> String {
    format!("message number {number:03}")
}

/// A stopped broker with one partition, whose queue holds 100 messages in batches of 10.
pub(crate) fn stopped_with_messages() -> Broker {
    let mut broker = Setup::with(Domain::priority()).small_journal("24MiB").start();
    let mut producer = broker.producer(QUEUE);
    (0..10).for_each(|batch| producer.post_all((batch * 10..batch * 10 + 10).map(text)));
    broker.stop();
    broker
}

/// Checks that `cause` names the file, and an offset at most two blocks before the damage.
#[track_caller]
fn assert_locates(cause: &str, (file, offset): &(String, u64)) {
    assert_mentions(cause, &Vec::from_iter(file.split('/').chain(["tickspool salvage"])));
    let digits = cause.split_once("offset ").and_then(|(_, rest)| rest.split(|it: char| !it.is_ascii_digit()).next());
    let named: u64 = digits.and_then(|digits| digits.parse().ok()).unwrap_or_else(|| panic!("no offset in {cause}"));
    assert!((named..named + 8192).contains(offset), "the damage is at {offset}: {cause}");
}

#[test]
fn a_changed_payload_byte_stops_the_start_by_file_and_offset_and_salvage_keeps_all_the_others() {
    // The last message counts too: a clean stop vouches for the end of the log.
    for damaged in [0, 55, 99] {
        let mut broker = stopped_with_messages();
        let data = broker.data();
        let place = data.find(&text(damaged)).remove(0);
        data.flip(&place.0, place.1);
        let before = data.files();
        assert_locates(&broker.start_refused(), &place);
        assert_locates(&data.inspect(&[]).cause(), &place);
        assert_eq!(data.files(), before);

        assert_mentions(&data.salvage(&[]).success(), &["99 kept, 1 lost", &format!("sequences: {}\n", damaged + 1)]);
        broker.start();
        broker.consumer(QUEUE).expect((0..100).filter(|&number| number != damaged).map(text));
    }
}

#[test]
fn a_changed_byte_that_no_start_reads_stops_the_broker_before_it_is_delivered() {
    let setup = sample::setup();
    let data = crate::golden::unpack(&setup.path(""));
    let places = data.find(&sample::payload(ORDERS, 1));
    places.iter().for_each(|(file, offset)| data.flip(file, *offset));
    let mut broker = setup.start();
    let mut session = broker.session(Dialect::Cpp);
    let handle = session.open(ORDERS, Role::Reader);
    session.start_configure(&handle, &[Want::all()]);
    let mut connection = session.into_connection();
    while let Some(event) = connection.receive() {
        assert_ne!(event.header.event_type, EventType::Push);
    }
    let cause = broker.wait_for_failure();
    assert_locates(&cause, places.iter().find(|(file, _)| file.split('/').all(|it| cause.contains(it))).expect(&cause));

    assert_mentions(&data.salvage(&[]).success(), &[&format!("{ORDERS}: 199 kept, 1 lost")]);
    broker.start();
    broker.consumer(ORDERS).expect(sample::READERS[0].pending()[1..].iter().map(|&it| sample::payload(ORDERS, it)));
}

const SPOILERS: [fn(&Data, &str); 3] =
    [Data::remove, |data, name| data.flip(name, 30), |data, name| data.truncate(name, 0)];

#[test]
fn one_lost_manifest_is_mended_unaided() {
    let mut broker = stopped_with_messages();
    let data = broker.data();
    for (name, spoil) in ["partition-0/manifest-a", "partition-0/manifest-b"].iter().cycle().zip(SPOILERS.repeat(2)) {
        spoil(&data, name);
        assert_mentions(&data.inspect(&[]).success(), &[name, "no damage found"]);
        broker.start();
        broker.consumer(QUEUE).expect((0..100).map(text));
        broker.stop();
        assert!(!data.inspect(&[]).success().contains(name));
    }
}

#[test]
fn lost_metadata_stops_the_start_with_its_name_deletes_nothing_and_costs_a_salvage_no_message() {
    for names in [&["member"][..], &["partition-0/manifest-a", "partition-0/manifest-b"]] {
        for spoil in SPOILERS {
            let mut broker = stopped_with_messages();
            let data = broker.data();
            names.iter().for_each(|name| spoil(&data, name));
            let before = data.files();
            assert_mentions(&broker.start_refused(), &Vec::from_iter(names[0].split('/').chain(["tickspool salvage"])));
            assert_eq!(data.files(), before);

            assert_mentions(&data.salvage(&[]).success(), &["100 kept, 0 lost"]);
            broker.start();
            broker.consumer(QUEUE).expect((0..100).map(text));
        }
    }
}

#[test]
fn a_missing_or_short_segment_or_partition_is_never_taken_for_an_empty_one() {
    let cut: fn(&Data, &str) = |data, name| data.truncate(name, 8192);
    for spoil in [Data::remove, cut, |data: &Data, _: &str| data.remove("partition-0")] {
        let mut broker = stopped_with_messages();
        let data = broker.data();
        spoil(&data, &data.find(&text(0))[0].0);
        let before = data.files();
        assert_mentions(&broker.start_refused(), &["partition-0", "tickspool salvage"]);
        assert_mentions(&data.inspect(&[]).cause(), &["partition-0", "damaged"]);
        assert_eq!(data.files(), before);
    }
}

#[test]
fn a_newer_version_or_an_unknown_feature_is_refused_untouched_by_the_broker_and_the_tools() {
    const VERSION: u64 = 16;
    const FEATURES: u64 = 20;
    let mut broker = stopped_with_messages();
    let data = broker.data();
    for name in ["member", "partition-0/manifest-a", "partition-0/manifest-b", &data.find(&text(0))[0].0] {
        for (field, complaint) in [(VERSION, "version 4"), (FEATURES, "features 0x4")] {
            let original = data.read(name);
            data.overwrite(name, field, &4u32.to_le_bytes());
            let length = u32::from_le_bytes(original[12..16].try_into().unwrap()) as usize;
            data.overwrite(name, 8, &crc32c(&data.read(name)[12..length]).to_le_bytes());
            let before = data.files();
            for cause in [broker.start_refused(), data.inspect(&[]).cause(), data.salvage(&[]).cause()] {
                assert_mentions(&cause, &[name.rsplit('/').next().unwrap(), complaint, "upgrade"]);
            }
            assert_eq!(data.files(), before);
            data.overwrite(name, 0, &original);
        }
    }
    broker.start();
    broker.consumer(QUEUE).expect((0..100).map(text));
}
