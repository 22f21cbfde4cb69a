//! Numbered messages under load, and the audit of what became of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tickspool_client::{AckStatus, Client, Config, Error, Queue, QueueOptions};

use crate::{Broker, PATIENCE, wait_until};

/// Enough to keep several writes in flight.
const UNACKED_MAX: usize = 512;
/// A gentle load posts this many at most, and then rests.
const GENTLE_BURST: usize = 16;
const GENTLE_REST: Duration = Duration::from_millis(5);
const END: &[u8] = b"end";

/// What one producer sent and heard. Its messages are numbered from 0.
#[derive(Clone, Copy, Debug)]
pub struct Ledger {
    /// The producer's number, which its messages carry.
    pub producer: u8,
    /// How many were posted.
    pub posted: u64,
    /// How many were ACKed, which are the first ones.
    pub acked: u64,
}

impl Ledger {
    /// The payload of a message: its producer, its number, and filler whose length and bytes follow from that.
    pub fn payload(producer: u8, number: u64) -> Vec<u8> {
        let filler = (0..number * 37 % 200).map(|index| (number + index) as u8);
        [producer].into_iter().chain(number.to_be_bytes()).chain(filler).collect()
    }

    /// Checks that this producer's messages among `payloads` are its first ones, each once, intact and in order.
    /// Returns how many there are.
    #[track_caller]
    pub fn count_in_order(&self, payloads: &[Vec<u8>]) -> u64 {
        let mut count = 0;
        for payload in payloads.iter().filter(|payload| payload[0] == self.producer) {
            assert_eq!(*payload, Self::payload(self.producer, count), "in place of message {count} of {self:?}");
            count += 1;
        }
        assert!(count <= self.posted, "{count} messages arrived from {self:?}");
        count
    }

    /// Makes the checks of [`count_in_order`](Self::count_in_order), and requires every ACKed message to be there.
    #[track_caller]
    pub fn audit(&self, payloads: &[Vec<u8>]) {
        let count = self.count_in_order(payloads);
        assert!(count >= self.acked, "only {count} messages arrived from {self:?}");
    }
}

/// A thread that posts numbered messages as fast as they are ACKed.
#[derive(Debug)]
pub struct Load {
    progress: Arc<Progress>,
    thread: JoinHandle<Ledger>,
}

#[derive(Debug, Default)]
struct Progress {
    acked: AtomicU64,
    should_stop: AtomicBool,
}

impl Load {
    /// Starts posting. Unless `config` reconnects, the load ends with its connection.
    pub fn start(config: Config, uri: &str, producer: u8) -> Self {
        Self::paced(config, uri, producer, (UNACKED_MAX, Duration::ZERO))
    }

    /// Starts posting a few thousand messages a second, for a test that lasts too long for a flood.
    pub fn gentle(config: Config, uri: &str, producer: u8) -> Self {
        Self::paced(config, uri, producer, (GENTLE_BURST, GENTLE_REST))
    }

    /// How many messages have been ACKed so far.
    pub fn acked(&self) -> u64 {
        self.progress.acked.load(Ordering::Relaxed)
    }

    fn paced(config: Config, uri: &str, producer: u8, pace: (usize, Duration)) -> Self {
        let mut client = Client::connect(config).unwrap();
        let queue = client.open(uri, QueueOptions::writer()).unwrap();
        let progress = Arc::new(Progress::default());
        let shared = Arc::clone(&progress);
        Self { progress, thread: thread::spawn(move || produce(client, queue, producer, pace, &shared)) }
    }

    /// Waits until this many more messages have been ACKed.
    #[track_caller]
    pub fn advance(&self, count: u64) {
        let target = self.acked() + count;
        wait_until("more ACKs", || self.acked() >= target || self.thread.is_finished());
        assert!(self.acked() >= target, "the load ended early");
    }

    /// Stops posting, and waits for the ACKs that can still come.
    pub fn finish(self) -> Ledger {
        self.progress.should_stop.store(true, Ordering::Relaxed);
        self.thread.join().expect("the load failed")
    }
}

fn produce(
    mut client: Client,
    queue: Queue,
    producer: u8,
    (window, rest): (usize, Duration),
    progress: &Progress,
) -> Ledger {
    let mut ledger = Ledger { producer, posted: 0, acked: 0 };
    let mut turn = |ledger: &mut Ledger| {
        let mut outcome = Ok(());
        while outcome.is_ok() && client.unacked() < window && !progress.should_stop.load(Ordering::Relaxed) {
            outcome = client.post(queue, &Ledger::payload(producer, ledger.posted)).map(|_| ledger.posted += 1);
        }
        if outcome.is_ok() && client.unacked() > 0 {
            outcome = client.wait(PATIENCE).map(|has_news| assert!(has_news, "gave up waiting for an ACK"));
        }
        while let Some(ack) = client.next_ack() {
            if ack.is_success() {
                assert_eq!(ack.token.index(), ledger.acked, "an earlier message has had no ACK");
                ledger.acked += 1;
            } else {
                assert_eq!(ack.status, AckStatus::Unknown, "the broker refused a message");
            }
        }
        while client.next_event().is_some() {}
        progress.acked.store(ledger.acked, Ordering::Relaxed);
        outcome.map(|()| client.unacked() > 0 || !progress.should_stop.load(Ordering::Relaxed))
    };
    loop {
        match turn(&mut ledger) {
            Ok(true) => thread::sleep(rest),
            Ok(false) | Err(Error::ConnectionLost(_) | Error::Stopped) => return ledger,
            Err(error) => panic!("{error}"),
        }
    }
}

/// Takes and confirms all that a queue holds for the app in `uri`. A marker that it posts shows where that ends.
#[track_caller]
pub fn drain(broker: &Broker, uri: &str) -> Vec<Vec<u8>> {
    let mut client = broker.client();
    let writer = client.open(uri.split('?').next().unwrap(), QueueOptions::writer()).unwrap();
    let marker = client.send(writer, END).unwrap();
    client.close().unwrap();

    let mut client = broker.client();
    client.open(uri, QueueOptions::reader()).unwrap();
    let mut payloads = Vec::new();
    loop {
        let message = client.receive_timeout(PATIENCE).unwrap().expect("the marker should arrive");
        client.confirm(&message).unwrap();
        if message.guid() == marker {
            client.close().unwrap();
            return payloads;
        }
        if message.payload() != END {
            payloads.push(message.payload().to_vec());
        }
    }
}
