//! `tickspool salvage`.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value as Json, json};
use tickspool_tests::{Broker, Data, Domain, Draft, QUEUE, Setup, drain, wait_until};
use tickspool_wire::{AckStatus, Guid};

use crate::backup::{assert_has_settings, with_settings};
use crate::damage::{stopped_with_messages, text};
use crate::sample::{self, FEED, ORDERS, READERS, SEQUENCES};
use crate::{assert_mentions, golden};

pub(crate) fn spoil(data: &Data, text: &str) {
    data.find(text).iter().for_each(|(file, offset)| data.flip(file, *offset));
}

#[test]
fn a_sound_directory_is_left_alone() {
    let broker = stopped_with_messages();
    let before = broker.data().files();
    assert_mentions(&broker.data().salvage(&[]).success(), &["nothing was changed"]);
    assert_eq!(broker.data().files(), before);
}

#[test]
fn it_names_what_is_lost_before_it_acts_and_keeps_the_original_with_the_report() {
    let mut broker = stopped_with_messages();
    let data = broker.data();
    let messages = data.dump(&[]);
    [20, 21, 70].into_iter().for_each(|number| spoil(&data, &text(number)));
    let before = data.files();
    let plan = data.salvage(&["--dry-run", "--json"]).json();
    assert_eq!(data.files(), before);
    let queue = &plan["queues"][0];
    assert_eq!((&queue["kept"], &queue["lost_ranges"]), (&json!(97), &json!([[21, 22], [71, 71]])));
    let lost = [20, 21, 70].map(|index| json!({ "sequence": index + 1, "guid": messages[index]["guid"] }));
    assert_eq!(queue["lost_guids"], json!(lost));

    let report = data.salvage(&[]).success();
    let original = Data(data.path("damaged-1"));
    assert_eq!(original.read("report.txt"), report.as_bytes());
    assert_eq!(serde_json::from_slice::<Json>(&original.read("report.json")).unwrap()["queues"], plan["queues"]);
    let mut kept = original.files();
    kept.retain(|name, _| !name.starts_with("report."));
    assert_eq!(kept, before);
    let others = messages.iter().enumerate().filter(|(index, _)| ![20, 21, 70].contains(index));
    assert!(data.dump(&[]).iter().eq(others.map(|(_, message)| message)));

    // The result is an ordinary directory, which can be damaged and salvaged in its turn.
    broker.start();
    broker.producer(QUEUE).post(text(100));
    broker.stop();
    spoil(&data, &text(100));
    assert_mentions(&data.salvage(&[]).success(), &["97 kept, 1 lost", "sequences: 101\n", "damaged-2"]);
}

#[test]
fn a_lost_message_can_be_posted_again_and_a_kept_one_is_still_a_duplicate() {
    let mut broker = Broker::with(Domain::priority());
    let drafts = || (0..3).map(|number| Draft::from(text(number)).guid(Guid([number as u8 + 1; 16])));
    broker.producer(QUEUE).post_all(drafts());
    broker.stop();
    spoil(&broker.data(), &text(1));
    broker.data().salvage(&[]).success();
    broker.start();
    broker.producer(QUEUE).post_all(drafts());
    broker.consumer(QUEUE).expect([0, 2, 1].map(text));
}

#[test]
fn after_losing_the_end_of_its_log_a_queue_starts_a_new_epoch() {
    let mut broker = stopped_with_messages();
    let data = broker.data();
    let (file, offset) = data.find(&text(90)).remove(0);
    data.truncate(&file, offset / 4096 * 4096);
    assert_mentions(&data.salvage(&[]).success(), &["90 kept", "from sequence 91 on", "new epoch"]);
    broker.start();
    broker.producer(QUEUE).post(text(90));
    let deliveries = broker.native_consumer(QUEUE).expect((0..=90).map(text));
    assert_ne!(deliveries[90].stamp.unwrap().epoch, deliveries[89].stamp.unwrap().epoch);
}

#[test]
fn messages_whose_queue_has_lost_its_name_move_to_the_salvaged_domain() {
    let mut broker = Setup::with(Domain::priority()).small_journal("24MiB").start();
    broker.producer("bmq://test/nameless").post_all((0..3).map(text));
    broker.stop();
    spoil(&broker.data(), "nameless");
    let uri = "bmq://salvaged/partition-0-queue-1";
    assert_mentions(&broker.data().salvage(&[]).success(), &[&format!("{uri}: 3 kept")]);
    broker.start();
    broker.consumer(uri).expect((0..3).map(text));
}

#[test]
fn aliases_removal_marks_and_users_are_kept_from_the_log_and_from_a_checkpoint() {
    let mut broker = with_settings();
    // The first salvage finds them in the log, and leaves them in a checkpoint for the second.
    for lost in 0..2 {
        broker.stop();
        let (file, offset) =
            broker.data().find(&text(lost)).into_iter().find(|(file, _)| file.starts_with("partition")).unwrap();
        broker.data().flip(&file, offset);
        broker.data().salvage(&[]).success();
        assert_mentions(&broker.data().inspect(&[]).success(), &["aliases: old -> test", "users: keeper, root"]);
        broker.start();
        assert_has_settings(&broker, lost + 1..100);
    }
}

#[test]
fn a_dead_letter_that_was_waiting_still_arrives_once() {
    const LETTERS: &str = "bmq://dead/letters";
    let source = Domain::priority().set("maxDeliveryAttempts", 1).set("deadLetterQueue", LETTERS);
    let mut broker = Setup::with(source).domain("dead", Domain::priority().queue_messages(1)).start();
    broker.producer(QUEUE).post("poison");
    broker.producer(LETTERS).post("fills the queue");
    let mut consumer = broker.native_consumer(QUEUE);
    let held = consumer.receive();
    consumer.reject(&held);
    broker.wait_for_log("DEAD_LETTER_REFUSED");
    broker.stop();
    spoil(&broker.data(), "fills the queue");
    broker.data().salvage(&[]).success();
    broker.start();
    broker.consumer(LETTERS).consume(["poison"]);
    broker.consumer(QUEUE).expect_nothing();
}

#[test]
fn a_full_journal_is_salvaged_and_served_on_the_same_budget() {
    // Messages of these sizes pack worst into a new journal's entries and segments.
    for bytes in [33 << 10, 510 << 10] {
        let mut broker = Setup::with(Domain::priority()).small_journal("18MiB").start();
        let payload = |number| text(number) + &".".repeat(bytes);
        let mut producer = broker.producer(QUEUE);
        let stored = (0..).take_while(|&number| producer.offer(payload(number)) == AckStatus::Success).count() as u32;
        broker.stop();
        spoil(&broker.data(), &text(0));
        broker.data().salvage(&[]).success();
        broker.data().remove("damaged-1");
        broker.start();
        // A salvage does not know the budget, and may leave spare files beyond it.
        wait_until("the journal to fit its budget", || broker.data().bytes() <= 18 << 20);
        broker.consumer(QUEUE).consume((1..stored).map(payload));
        broker.producer(QUEUE).post(payload(0));
    }
}

#[test]
fn losing_the_catalogs_partition_costs_the_other_nothing() {
    let setup = sample::setup();
    let data = golden::unpack(&setup.path(""));
    data.remove("partition-0");
    data.salvage(&[]).success();
    let broker = setup.start();
    for reader in READERS.into_iter().filter(|reader| reader.queue == FEED) {
        broker.consumer(&reader.uri()).expect(reader.pending().into_iter().map(|it| sample::payload(FEED, it)));
    }
    broker.producer(ORDERS).post("fresh");
    broker.consumer(ORDERS).expect(["fresh"]);
}

#[test]
fn a_salvage_that_was_cut_short_at_any_step_is_finished_by_the_next() {
    const OUT: &str = "salvage-moving-out";
    // The last steps of a salvage, last first. Undoing some of them leaves what a crash would.
    let steps = [
        ("salvage-moving-in".to_owned(), "damaged-1".to_owned()),
        ("salvage-moving-in/new/member".into(), "member".into()),
        ("salvage-moving-in/new/partition-0".into(), "partition-0".into()),
        (OUT.into(), "salvage-moving-in".into()),
        ("member".into(), format!("{OUT}/member")),
        ("partition-0".into(), format!("{OUT}/partition-0")),
        ("salvage-draft".into(), OUT.into()),
    ];
    for undone in 1..=steps.len() {
        let mut broker = stopped_with_messages();
        let data = broker.data();
        spoil(&data, &text(0));
        let report = data.salvage(&[]).success();
        let original = Data(data.path("damaged-1")).files();
        for (from, to) in &steps[..undone] {
            fs::create_dir_all(data.path(from).parent().unwrap()).unwrap();
            fs::rename(data.path(to), data.path(from)).unwrap();
        }
        assert_mentions(&broker.start_refused(), &["tickspool salvage"]);
        assert_eq!(data.salvage(&[]).success(), report);
        assert_eq!(Data(data.path("damaged-1")).files(), original);
        broker.start();
        broker.consumer(QUEUE).expect((1..100).map(text));
    }
}

/// Damages a file near bytes that mean something, and says how.
pub(crate) fn damage_at_random(data: &Data, random: &mut fastrand::Rng) -> String {
    let names = data.names();
    let name = &names[random.usize(..names.len())];
    let bytes = data.read(name);
    let used: Vec<_> = (0..bytes.len() as u64).filter(|&offset| bytes[offset as usize] != 0).collect();
    let offset = random.choice(used).unwrap_or(0);
    let kind = if bytes.is_empty() { 0 } else { random.u8(..8) };
    match kind {
        0 => data.remove(name),
        1 => data.truncate(name, offset),
        2 => data.overwrite(name, offset / 4096 * 4096, &[0; 4096]),
        3 => data.overwrite(name, offset / 512 * 512, &[(); 512].map(|()| random.u8(..))),
        _ => data.flip(name, offset),
    }
    format!("kind {kind} in {name} at {offset}")
}

fn listed(queue: &Json, key: &str) -> BTreeSet<u64> {
    queue[key].as_array().unwrap().iter().flat_map(|it| it[0].as_u64().unwrap()..=it[1].as_u64().unwrap()).collect()
}

/// Checks a salvage's report against what the broker then delivers.
fn audit(report: &Json, broker: &Broker) {
    let lacks_records = report["partitions_lacking_records"] != json!([]);
    for reader in READERS {
        let sequence_of =
            |bytes: Vec<u8>| SEQUENCES.into_iter().find(|&it| sample::payload(reader.queue, it).as_bytes() == bytes);
        let delivered: Vec<_> = drain(broker, &reader.uri()).into_iter().map(|it| sequence_of(it).unwrap()).collect();
        assert!(delivered.is_sorted_by(|a, b| a < b), "{reader:?} got {delivered:?}");
        let Some(queue) = report["queues"].as_array().unwrap().iter().find(|queue| queue["uri"] == reader.queue) else {
            let was_sound = report["damage"] == json!([]);
            assert!(if was_sound { delivered == reader.pending() } else { lacks_records && delivered.is_empty() });
            continue;
        };
        let (lost, unaccounted) = (listed(queue, "lost_ranges"), listed(queue, "unaccounted_ranges"));
        let unknown_from = queue["unknown_from"].as_u64().unwrap_or(u64::MAX);
        for sequence in reader.pending() {
            let is_reported = lost.contains(&sequence) || unaccounted.contains(&sequence) || sequence >= unknown_from;
            assert_ne!(delivered.contains(&sequence), is_reported, "message {sequence} of {reader:?}");
        }
        assert!(lacks_records || delivered.iter().all(|it| reader.pending().contains(it)), "a confirm was lost");
    }
}

/// `SALVAGE_SEEDS=n` runs more seeds, and `SALVAGE_SEED=n` replays one.
#[test]
fn after_any_damage_each_message_is_delivered_intact_or_reported() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let folder = Setup::default();
    let sound = golden::unpack(&folder.path(""));
    for seed in number("SALVAGE_SEED").map_or(0..number("SALVAGE_SEEDS").unwrap_or(16), |seed| seed..seed + 1) {
        let (setup, mut random) = (sample::setup(), fastrand::Rng::with_seed(seed));
        let data = Data(setup.path("data"));
        sound.copy_to(&data.0);
        let mut damage: Vec<_> = (0..random.u8(1..12)).map(|_| damage_at_random(&data, &mut random)).collect();
        // Chance would seldom take both copies, and without them recycled segments come back to light.
        if seed % 3 == 0 {
            let prefix = format!("partition-{}/manifest", seed % 2);
            data.names().iter().filter(|name| name.starts_with(&prefix)).for_each(|name| data.remove(name));
            damage.push(format!("no {prefix}"));
        }
        println!("SALVAGE_SEED={seed}: {damage:?}");
        let report = data.salvage(&["--json"]).json();
        if number("SALVAGE_SEED").is_some() {
            println!("{report}");
        }
        data.inspect(&[]).success();
        audit(&report, &setup.start());
    }
}
