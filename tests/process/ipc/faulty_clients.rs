//! A client that spoils its region, dies or freezes loses its own connection, and nothing else is harmed.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::time::Duration;

use fastrand::Rng;
use tickspool_client::{Error, PollClient, Queue, QueueOptions};
use tickspool_tests::{Broker, Domain, Load, PATIENCE, QUEUE, drain, host, tickspool, wait_until};

use super::{interposer, setup, with_each_wait};
use crate::mode_kills::{Process, read_line};

const HEALTHY_QUEUE: &str = "bmq://test/healthy";
/// The positions and the flags lie within this many bytes of a region's start, each at the start of a cache line.
const WORDS_BYTES: u64 = 1024;

/// Runs `mischief` beside a producer on the same shard, which must lose neither its connection nor a message. By the
/// end, the broker must have freed every other region.
fn beside_a_healthy_client(broker: &Broker, mischief: impl FnOnce()) {
    let load = Load::gentle(broker.config().reconnect(false), HEALTHY_QUEUE, 0);
    load.advance(1);
    mischief();
    wait_until("the regions to be freed", || host::shared_regions(broker.pid()) == 1);
    load.advance(1);
    let ledger = load.finish();
    assert_eq!((ledger.acked, ledger.count_in_order(&drain(broker, HEALTHY_QUEUE))), (ledger.posted, ledger.posted));
}

fn scribble(region: &File, rng: &mut Rng) {
    let size = region.metadata().unwrap().len();
    if rng.u8(..4) == 0 {
        // A position that is only a little wrong passes the check of its bounds.
        let (offset, mut word) = (64 * rng.u64(..WORDS_BYTES / 64), [0; 8]);
        region.read_exact_at(&mut word, offset).unwrap();
        let near = u64::from_ne_bytes(word).wrapping_add_signed(rng.i64(-300_000..300_000) >> rng.u32(..18));
        let value = rng.choice([near, near, 0, u64::MAX, rng.clone().u64(..)]).unwrap();
        region.write_all_at(&value.to_ne_bytes(), offset).unwrap();
    } else if rng.u8(..8) == 0 {
        // Any line of a ring may hold a frame's header, and random bytes would seldom give it a possible length.
        let length = rng.u64(1..300_000) >> rng.u32(..18);
        let words = length.to_ne_bytes().repeat(8 << 10);
        region.write_all_at(&words, 64 * rng.u64(..=(size - words.len() as u64) / 64)).unwrap();
    } else {
        let offset = if rng.u8(..16) == 0 { rng.u64(..WORDS_BYTES) } else { rng.u64(..size) };
        let mut bytes = vec![0; (1 << rng.u32(..18)).min(size - offset) as usize];
        rng.fill(&mut bytes);
        region.write_all_at(&bytes, offset).unwrap();
    }
}

/// Posts a burst, and takes what has come. Returns how many messages that was.
fn exchange(client: &mut PollClient, queue: Queue, between: impl FnOnce()) -> Result<usize, Error> {
    for _ in 0..16 {
        client.post(queue, &[7; 2000])?;
    }
    client.poll()?;
    between();
    client.wait(Duration::from_millis(1))?;
    while client.next_ack().is_some() || client.next_event().is_some() {}
    Ok(std::iter::from_fn(|| client.next_message()).count())
}

#[test]
fn nonsense_in_any_byte_of_a_region_costs_only_that_connection() {
    with_each_wait(
        || setup(Domain::priority()).domain("spoilt", Domain::broadcast()),
        |broker| {
            let is_cut_off = |&seed: &u64| {
                println!("seed {seed}");
                let (mut rng, (mut client, region)) = (Rng::with_seed(seed), interposer::connect(broker));
                let queue = client.open("bmq://spoilt/q", QueueOptions::read_write()).unwrap();
                wait_until("traffic", || exchange(&mut client, queue, || {}).unwrap() > 0);
                (0..60).any(|_| exchange(&mut client, queue, || scribble(&region, &mut rng)).is_err())
            };
            beside_a_healthy_client(broker, || assert!((0..32).filter(is_cut_off).count() > 0, "nothing was spoilt"));
        },
    );
}

#[test]
fn a_region_cannot_be_resized() {
    let broker = setup(Domain::priority()).start();
    let (mut client, region) = interposer::connect(&broker);
    for size in [0, region.metadata().unwrap().len() - 1, 1 << 30] {
        assert_eq!(region.set_len(size).unwrap_err().kind(), ErrorKind::PermissionDenied);
    }
    client.open(QUEUE, QueueOptions::writer()).and_then(|_| client.close()).unwrap();
}

fn start(broker: &Broker, command: &str, uri: &str) -> Process {
    Process::start(tickspool().args([command, uri, "--broker", &broker.client_address()]).stdout(Stdio::piped()))
}

fn line(number: usize) -> String {
    format!("{number:500}\n")
}

fn number(line: &[u8]) -> usize {
    str::from_utf8(line).unwrap().trim().parse().unwrap()
}

#[test]
fn what_a_killed_consumer_held_is_delivered_again() {
    const MESSAGES: usize = 20_000;
    let broker = setup(Domain::priority().set("maxDeliveryAttempts", 0)).start();
    broker.command_with_input(&format!("post {QUEUE}"), String::from_iter((0..MESSAGES).map(line))).success();
    let (mut rng, mut printed) = (Rng::with_seed(1), BTreeSet::new());
    beside_a_healthy_client(&broker, || {
        for _ in 0..12 {
            let mut consumer = start(&broker, "consume", QUEUE);
            let (mut output, mut text) = (BufReader::new(consumer.0.stdout.take().unwrap()), String::new());
            (0..rng.usize(1..1200)).for_each(|_| assert!(output.read_line(&mut text).unwrap() > 0));
            drop(consumer);
            output.read_to_string(&mut text).unwrap();
            printed.extend(text.split_inclusive('\n').filter(|it| it.ends_with('\n')).map(|it| number(it.as_bytes())));
        }
    });
    printed.extend(drain(&broker, QUEUE).iter().map(|payload| number(payload)));
    assert!(printed.into_iter().eq(0..MESSAGES));
}

#[test]
fn a_producer_that_is_killed_in_mid_write_leaves_only_whole_messages_in_order() {
    let (broker, mut rng) = (setup(Domain::priority()).start(), Rng::with_seed(1));
    let uris = Vec::from_iter((0..12).map(|round| format!("bmq://test/q{round}")));
    beside_a_healthy_client(&broker, || {
        for uri in &uris {
            let mut producer = start(&broker, "post", uri);
            // A pipe holds little, so the producer is at work on these when it dies.
            let lines = String::from_iter((0..rng.usize(200..4000)).map(line));
            producer.0.stdin.as_mut().unwrap().write_all(lines.as_bytes()).unwrap();
        }
    });
    let stored = uris.iter().map(|uri| drain(&broker, uri)).inspect(|payloads| {
        assert!(payloads.iter().enumerate().all(|(index, it)| it == line(index).trim_end().as_bytes()));
    });
    assert!(stored.flatten().count() > 0);
}

#[test]
fn a_frozen_consumer_is_dropped_and_what_it_held_goes_to_another() {
    const MESSAGES: usize = 1000;
    let broker = setup(Domain::priority()).flag("--heartbeat-interval", "200ms").start();
    broker.command_with_input(&format!("post {QUEUE}"), String::from_iter((0..MESSAGES).map(line))).success();
    let mut frozen = start(&broker, "consume", QUEUE);
    assert_eq!(number(read_line(frozen.0.stdout.as_mut().unwrap()).as_bytes()), 0);
    host::signal(frozen.0.id(), libc::SIGSTOP);
    beside_a_healthy_client(&broker, || {
        let (mut other, mut missing) = (broker.client(), BTreeSet::from_iter(1..MESSAGES));
        other.open(QUEUE, QueueOptions::reader()).unwrap();
        while !missing.is_empty() {
            let message = other.receive_timeout(PATIENCE).unwrap().expect("a message that the frozen one held");
            missing.remove(&number(message.payload()));
            other.confirm(&message).unwrap();
        }
        other.close().unwrap();
    });
}
