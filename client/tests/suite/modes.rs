//! The delivery modes against a broker whose receipts the test decides, and the file logs by themselves.

use std::fs;
use std::io::Write;
use std::time::Duration;

use tickspool_client::modes::{Log, Mode, OutputFile, Source};
use tickspool_client::protocol::{Claims, Confirms, Ledger};
use tickspool_client::{Error, Message, Position};
use tickspool_wire::ConfirmOutcome::{self, AlreadyGone, Removed};
use tickspool_wire::{ConfirmIter, EventType, Features, Format, Receipt, Stamp};

use crate::pair::{Pair, URI, config, guid, seconds, session};

/// A pair on which `poll` has opened its queue.
fn opened(mut poll: impl FnMut(&mut Pair) -> Result<bool, Error>) -> Pair {
    let mut pair = Pair::new();
    assert_eq!(poll(&mut pair), Ok(false));
    pair.run();
    assert_eq!(poll(&mut pair), Ok(true));
    pair
}

impl Pair {
    fn push(&mut self, sequences: &[u64]) {
        for &sequence in sequences {
            self.broker.push(0, guid(1), Format::PLAIN, b"x", Stamp { epoch: 2, sequence, ..Stamp::default() });
        }
        self.run();
    }

    fn receipt(&mut self, sequence: u64, count: u32, outcome: ConfirmOutcome) {
        let first = Position { epoch: 2, sequence };
        self.broker.output.receipt(&Receipt { queue_id: 0, sub_id: 0, first, count, outcome });
        self.run();
    }

    /// The sequences confirmed since this was last called.
    fn confirmed(&mut self) -> Vec<u64> {
        let records = self.bodies(EventType::Confirm).into_iter().flat_map(|body| ConfirmIter::new(body).unwrap());
        let sequences = records.map(|record| record.position.unwrap().sequence).collect();
        self.broker.events.clear();
        sequences
    }

    fn take_from(&mut self, ledger: &mut Ledger) -> Vec<u64> {
        sequences(&Vec::from_iter(std::iter::from_fn(|| ledger.next_message(&mut self.client).unwrap())))
    }
}

fn sequences(messages: &[Message]) -> Vec<u64> {
    messages.iter().map(|message| message.position().unwrap().sequence).collect()
}

#[test]
fn at_most_once_hands_over_only_what_its_own_confirm_removed() {
    let (mut claims, mut ours) = (Claims::new(&Source::new(URI)).unwrap(), Vec::new());
    let mut pair = opened(|pair| claims.poll(&mut pair.client));
    pair.push(&[1, 2, 1, 3, 4]);
    claims.take(&mut pair.client, 4, &mut ours).unwrap();
    assert_eq!((pair.confirmed(), ours.len()), (vec![1, 2, 3], 0));
    pair.receipt(1, 1, Removed);
    pair.receipt(2, 1, AlreadyGone);
    // The last confirm, or its receipt, went with a leader.
    for _ in 0..2 {
        pair.pass(Duration::from_millis(500));
        claims.take(&mut pair.client, 4, &mut ours).unwrap();
    }
    assert_eq!((pair.confirmed(), ours.len()), (vec![3], 0));
    pair.receipt(3, 1, Removed);
    claims.take(&mut pair.client, 4, &mut ours).unwrap();
    assert_eq!((sequences(&ours), pair.confirmed()), (vec![1, 3], vec![]));
}

#[test]
fn lazy_confirms_leave_at_their_count_or_their_delay() {
    let mut confirms = Confirms::lazy(&Source::new(URI), 3, seconds(2)).unwrap();
    let mut pair = opened(|pair| confirms.poll(&mut pair.client));
    pair.push(&[1, 2, 3, 4]);
    while let Some(message) = confirms.next_message(&mut pair.client).unwrap() {
        confirms.processed(&mut pair.client, &message);
    }
    assert_eq!(pair.confirmed(), [1, 2, 3]);
    pair.pass(seconds(1));
    confirms.poll(&mut pair.client).unwrap();
    assert_eq!((pair.confirmed(), pair.client.deadline()), (vec![], Some(seconds(2))));
    pair.pass(seconds(1));
    confirms.poll(&mut pair.client).unwrap();
    assert_eq!(pair.confirmed(), [4]);
}

#[test]
fn a_ledger_confirms_after_the_commit_and_keeps_an_entry_until_its_receipt() {
    let mut ledger = Ledger::new(&Source::new(URI), "log", None).unwrap();
    let mut pair = opened(|pair| ledger.poll(&mut pair.client));
    pair.push(&[1, 2, 3, 1]);
    assert_eq!(pair.take_from(&mut ledger), [1, 2, 3]);
    ledger.record();
    pair.push(&[2]);
    assert_eq!((pair.take_from(&mut ledger), pair.confirmed()), (vec![], vec![]));
    ledger.committed(&mut pair.client);
    assert_eq!(pair.confirmed(), [1, 2, 3]);

    // A copy that came in ahead of its receipt is still a copy.
    pair.push(&[4, 1]);
    pair.receipt(1, 2, Removed);
    assert_eq!((pair.take_from(&mut ledger), pair.confirmed()), (vec![4], vec![1]));
    pair.receipt(1, 1, AlreadyGone);
    ledger.poll(&mut pair.client).unwrap();
    let record = ledger.record();

    let (mut ledger, mut pair) = (Ledger::new(&Source::new(URI), "log", Some(&record)).unwrap(), Pair::new());
    ledger.poll(&mut pair.client).unwrap();
    pair.run();
    pair.push(&[3, 4, 5]);
    assert_eq!((pair.take_from(&mut ledger), pair.confirmed(), ledger.total()), (vec![], vec![3, 4], 4));
    pair.receipt(3, 2, Removed);
    assert_eq!(pair.take_from(&mut ledger), [5]);
}

#[test]
fn a_ledger_without_receipts_stops_at_its_bound() {
    const BOUND: u64 = 1 << 18;
    let mut ledger = Ledger::new(&Source::new(URI), "log", None).unwrap();
    let mut pair = opened(|pair| ledger.poll(&mut pair.client));
    pair.push(&Vec::from_iter(1..=BOUND + 1));
    assert_eq!(pair.take_from(&mut ledger).len() as u64, BOUND);
    assert!(ledger.record().len() < 100);
    ledger.committed(&mut pair.client);
    assert!(pair.take_from(&mut ledger).is_empty());
    pair.receipt(1, 1, Removed);
    assert_eq!(pair.take_from(&mut ledger), [BOUND + 1]);
}

#[test]
fn a_mode_stops_when_it_reconnects_to_a_broker_without_receipts() {
    let mut claims = Claims::new(&Source::new(URI)).unwrap();
    let mut pair = opened(|pair| claims.poll(&mut pair.client));
    let stock = || session(|broker| broker.features = Some(Features::ALL.standard()));
    pair.cut();
    pair.restart(stock());
    assert_eq!(claims.poll(&mut pair.client), Err(Error::NoReceipts(Mode::AtMostOnce)));
    let mut ledger = Ledger::new(&Source::new(URI), "log", None).unwrap();
    assert_eq!(ledger.poll(&mut Pair::with(config(), stock()).client), Err(Error::NoReceipts(Mode::ExactlyOnce)));
}

#[test]
fn an_output_file_takes_back_a_torn_commit_and_keeps_what_others_appended() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let [path, state] = ["out", "out.state"].map(|name| folder.path().join(name));
    let commit = |output: &mut OutputFile, text: &str| {
        let mut transaction = output.begin().unwrap();
        transaction.append(text.as_bytes());
        OutputFile::commit(transaction, text.as_bytes()).unwrap();
    };
    let mut output = OutputFile::open(&path).unwrap();
    let mut before = vec![fs::read(&state).unwrap()];
    commit(&mut output, "a");
    before.push(fs::read(&state).unwrap());
    commit(&mut output, "b");
    drop(output);

    fs::File::options().append(true).open(&path).unwrap().write_all(b"c").unwrap();
    // After a clean end, and then as if the process had died before each commit's rename.
    for (text, record) in [("abc", Some("b")), ("a", Some("a")), ("", None)] {
        let loaded = OutputFile::open(&path).unwrap().load().unwrap();
        assert_eq!((fs::read_to_string(&path).unwrap(), loaded), (text.into(), record.map(Vec::from)));
        before.pop().into_iter().for_each(|saved| fs::write(&state, saved).unwrap());
    }
}
