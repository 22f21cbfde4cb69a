//! `tickspool salvage`.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};
use tickspool_tests::{Broker, Data, Domain, Draft, QUEUE, Setup};

use super::{checkpointed, delete, feed, keyed, last_values, post, quote, replay, setup, text, texts, values};
use crate::assert_mentions;
use crate::backup::large;
use crate::salvage::{damage_at_random, spoil};

const OTHER: &str = "bmq://test/other";

/// Stops the broker, damages a text, salvages and starts again. Returns the text report, and the JSON of [`QUEUE`].
fn salvage(broker: &mut Broker, damaged: &str) -> (String, Json) {
    broker.stop();
    spoil(&broker.data(), damaged);
    let queue = outcome(&broker.data().salvage(&["--dry-run", "--json"]).json()).unwrap().clone();
    let report = broker.data().salvage(&[]).success();
    broker.data().inspect(&[]).success();
    broker.start();
    (report, queue)
}

fn outcome(report: &Json) -> Option<&Json> {
    report["queues"].as_array().unwrap().iter().find(|queue| queue["uri"] == QUEUE)
}

#[test]
fn damage_elsewhere_costs_a_feed_nothing_and_brings_back_nothing_that_was_purged_or_deleted() {
    for has_checkpoint in [false, true] {
        let mut broker = setup(feed()).start();
        broker.producer(QUEUE).post_all([quote("purged", 1), quote("A", 2)]);
        if has_checkpoint {
            broker = checkpointed(&broker);
        }
        broker.command(&format!("queue purge {QUEUE} --yes")).success();
        post(&broker, 3..=8);
        broker.producer(QUEUE).post(delete("C", 9));
        broker.producer(OTHER).post("elsewhere");
        let (report, queue) = salvage(&mut broker, "elsewhere");
        assert_eq!(queue["last_values"], json!({ "kept": 2, "doubtful": [], "dropped": [], "incomplete": false }));
        assert_mentions(&report, &["retained: 7 kept (3-9), 0 lost", "0 messages kept, 0 lost"]);
        assert_eq!(replay(&broker, "start"), texts(3..=9));
        assert_eq!(last_values(&broker), values([("A", 7), ("B", 8)]));
        post(&broker, 10..=10);
        assert_eq!(replay(&broker, "9"), texts(9..=10));
    }
}

#[test]
fn a_damaged_message_costs_the_retained_ones_before_it_and_its_keys_older_value() {
    let mut broker = setup(feed()).start();
    broker.producer(QUEUE).post_all([quote("quiet", 1), quote("gone", 2)]);
    post(&broker, 3..=5);
    broker.producer(QUEUE).post(delete("gone", 6));
    post(&broker, 7..=9);
    let (report, queue) = salvage(&mut broker, &text("gone", 6));
    let retained =
        json!({ "kept": 3, "oldest": 7, "lost": 6, "lost_ranges": [[6, 6]], "cut_off": 5, "start_unknown": false });
    assert_eq!(queue["retained"], retained);
    assert_eq!(
        queue["last_values"],
        json!({ "kept": 4, "doubtful": ["quiet"], "dropped": ["gone"], "incomplete": true })
    );
    assert_mentions(&report, &["3 retained messages kept, 6 lost", "purged: quiet\n", "is damaged: gone\n"]);
    assert_eq!(replay(&broker, "start"), texts(7..=9));
    assert_eq!(last_values(&broker), values([("A", 7), ("B", 8), ("C", 9), ("quiet", 1)]));
    let refusal = broker.command(&format!("consume {QUEUE} --from 1h --until now")).cause();
    assert_mentions(&refusal, &["the oldest is message 7"]);
}

#[test]
fn a_damaged_newest_message_costs_only_itself_and_the_queue_goes_on_in_a_new_epoch() {
    let mut broker = setup(feed()).start();
    post(&broker, 1..=6);
    let (report, _) = salvage(&mut broker, &text("C", 6));
    assert_mentions(&report, &["retained: 5 kept (1-5), 1 lost", "new epoch"]);
    assert_eq!(last_values(&broker), values([("A", 4), ("B", 5)]));
    post(&broker, 6..=7);
    assert_eq!(replay(&broker, "1h"), texts(1..=7));
    broker.stop();
    let listed = broker.data().dump(&[]);
    assert_ne!(listed[4]["epoch"], listed[5]["epoch"]);
}

#[test]
fn a_checkpoints_values_outlive_their_messages_and_its_messages_stand_in_for_its_values() {
    let first = setup(feed()).start();
    first.producer(QUEUE).post(quote("quiet", 1));
    post(&first, 2..=7);

    let mut broker = checkpointed(&first);
    let (_, queue) = salvage(&mut broker, &text("B", 2));
    assert_eq!(queue["last_values"], json!({ "kept": 4, "doubtful": [], "dropped": [], "incomplete": false }));
    let all = values([("A", 7), ("B", 5), ("C", 6), ("quiet", 1)]);
    assert_eq!((replay(&broker, "start"), last_values(&broker)), (texts(3..=7), all.clone()));

    let mut broker = checkpointed(&first);
    broker.stop();
    let data = broker.data();
    let (checkpoint, _) = data.find("\"keeps_last_values\"").remove(0);
    let (_, offset) = data.find(&text("quiet", 1)).into_iter().find(|(file, _)| *file == checkpoint).unwrap();
    data.flip(&checkpoint, offset);
    assert_mentions(
        &data.salvage(&[]).success(),
        &["last values: 4 kept, of which 4 may be stale", "retained: 7 kept"],
    );
    broker.start();
    assert_eq!(last_values(&broker), all);
}

#[test]
fn a_work_queue_keeps_its_backlog_apart_from_what_it_retains_within_its_bound() {
    let bytes = quote("A", 10).data.len() * 5;
    let mut broker = setup(keyed(Domain::priority()).set("retention", json!({ "bytes": bytes }))).start();
    post(&broker, 10..=21);
    let mut consumer = broker.consumer(QUEUE);
    let deliveries = consumer.expect(texts(10..=21));
    consumer.confirm(&deliveries[1..11]);
    consumer.close();
    let (report, _) = salvage(&mut broker, &text("C", 12));
    assert_mentions(&report, &["2 kept, 0 lost", "retained: 5 kept (8-12), 0 lost"]);
    assert_eq!(replay(&broker, "start"), texts(17..=21));
    broker.consumer(QUEUE).expect(texts([10, 21]));
}

#[test]
fn a_journal_that_is_full_of_retained_messages_is_salvaged_and_served_on_the_same_budget() {
    let mut broker = setup(feed()).start();
    let mut producer = broker.producer(QUEUE);
    producer.post(quote("quiet", 1));
    (2..=400).for_each(|number| _ = producer.post(large(number)));
    broker.producer(OTHER).post("elsewhere");
    let (_, queue) = salvage(&mut broker, "elsewhere");
    assert_eq!((&queue["retained"]["lost"], &queue["last_values"]["doubtful"]), (&json!(0), &json!([])));
    assert!(queue["retained"]["kept"].as_u64().unwrap() > 50, "{queue}");
    broker.producer(QUEUE).post_all((401..=420).map(large));
    assert!(replay(&broker, "381") == Vec::from_iter((381..=420).map(large)));
    assert_eq!(last_values(&broker), values([("quiet", 1)]));
}

/// Posts to 1,500 keys, so that their values take several slices of a checkpoint, and notes what they come to.
fn post_at_random(broker: &Broker, count: usize, posted: &mut Vec<String>, truth: &mut BTreeMap<String, u64>) {
    let (mut producer, mut random) = (broker.producer(QUEUE), fastrand::Rng::with_seed(count as u64));
    for _ in 0..count / 100 {
        let mut draw = |_| -> Draft {
            let (key, sequence) = (format!("{:040}", random.u32(..1500)), posted.len() as u64 + 1);
            posted.push(text(&key, sequence));
            if random.u8(..5) == 0 {
                truth.remove(&key);
                return delete(&key, sequence);
            }
            truth.insert(key.clone(), sequence);
            quote(&key, sequence)
        };
        producer.post_all(Vec::from_iter((0..100).map(&mut draw)));
    }
}

/// `SALVAGE_SEEDS=n` runs more seeds, and `SALVAGE_SEED=n` replays one.
#[test]
fn after_any_damage_each_last_value_is_current_or_reported_and_a_replay_has_no_gap() {
    let (first, mut posted, mut truth) = (setup(feed()).start(), Vec::new(), BTreeMap::new());
    post_at_random(&first, 200, &mut posted, &mut BTreeMap::new());
    first.command(&format!("queue purge {QUEUE} --yes")).success();
    post_at_random(&first, 2500, &mut posted, &mut truth);
    let mut sound = checkpointed(&first);
    post_at_random(&sound, 500, &mut posted, &mut truth);
    sound.stop();

    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    for seed in number("SALVAGE_SEED").map_or(0..number("SALVAGE_SEEDS").unwrap_or(12), |seed| seed..seed + 1) {
        let (setup, mut random) = (Setup::default().small_journal("24MiB"), fastrand::Rng::with_seed(seed));
        let data = Data(setup.path("data"));
        sound.data().copy_to(&data.0);
        // Most files are empty, so chance alone would seldom hit a message or a value.
        let (file, offset) = random.choice(data.find(" #")).unwrap();
        data.flip(&file, offset - random.u64(..100));
        let more = Vec::from_iter((0..random.u8(..6)).map(|_| damage_at_random(&data, &mut random)));
        println!("SALVAGE_SEED={seed}: near {offset} in {file}, and {more:?}");
        let report = data.salvage(&["--json"]).json();
        data.inspect(&[]).success();
        let Some(queue) = outcome(&report) else {
            assert_eq!(report["partitions_lacking_records"], json!([0]));
            continue;
        };
        let (broker, retained, reported) = (setup.start(), &queue["retained"], &queue["last_values"]);
        let (kept, oldest) = (retained["kept"].as_u64().unwrap(), retained["oldest"].as_u64().unwrap_or(1));
        assert!(replay(&broker, "start") == posted[oldest as usize - 1..][..kept as usize], "{retained}");
        let is_open = retained["start_unknown"] == true || !queue["unknown_from"].is_null();
        assert!(is_open || kept + retained["lost"].as_u64().unwrap() == 3000, "{retained}");

        let (found, doubtful) = (last_values(&broker), reported["doubtful"].as_array().unwrap());
        assert_eq!(reported["kept"], found.len());
        for (key, sequence) in &found {
            assert_eq!(posted[*sequence as usize - 1], text(key, *sequence));
            assert!(truth.get(key) == Some(sequence) || doubtful.contains(&json!(key)), "{key} is stale");
        }
        assert!(reported["incomplete"] == true || found.len() == truth.len());
    }
}
