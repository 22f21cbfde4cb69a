//! Order by key. A message's `kind` is its key.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use proptest::prelude::*;

use super::rig::{Got, LIMITS, Rig, guid, settings, subscription};
use crate::key_slot::KeySlot;
use crate::*;

const SECOND: Duration = Duration::from_secs(1);

fn keyed() -> Settings {
    Settings { key: Some("kind".to_owned()), orders_by_key: true, ..settings() }
}

/// A rig that remembers the key of each message, and what each consumer holds.
struct Workers {
    rig: Rig,
    keys: Vec<i64>,
    held: Vec<Got>,
}

impl Workers {
    fn new(settings: Settings) -> Self {
        Self::on(Rig::new(settings, LIMITS))
    }

    fn on(rig: Rig) -> Self {
        Self { rig, keys: Vec::new(), held: Vec::new() }
    }

    fn join(&mut self, client: u64, priority: i32, window: u64) {
        self.rig.attach(client);
        self.rig.configure(client, vec![subscription(1, "", priority, window)]);
    }

    fn post(&mut self, keys: impl IntoIterator<Item = i64>) {
        let first = self.keys.len();
        self.keys.extend(keys);
        let messages = Vec::from_iter((first..self.keys.len()).map(|index| (guid(index as u64 + 1), self.keys[index])));
        messages.chunks(100).for_each(|batch| self.rig.post(batch.iter().copied()));
    }

    fn key(&self, got: &Got) -> i64 {
        self.keys[got.stamp.sequence as usize - 1]
    }

    /// The consumer and sequence of each PUSH since the last call.
    fn pushes(&mut self) -> Vec<(u64, u64)> {
        self.held.extend(&self.rig.pushes);
        self.rig.pushes.drain(..).map(|got| (got.client, got.stamp.sequence)).collect()
    }

    fn let_go(&mut self, sequence: u64) -> Got {
        self.held.remove(self.held.iter().rposition(|got| got.stamp.sequence == sequence).unwrap())
    }

    fn confirm(&mut self, sequence: u64) {
        let got = self.let_go(sequence);
        self.rig.confirm(got.client, &got, sequence.is_multiple_of(2));
    }

    fn reject(&mut self, sequence: u64) {
        let got = self.let_go(sequence);
        self.rig.reject(got.client, &got);
    }

    /// Confirms all that these consumers get, until they get no more. Returns the sequences of each key as they came.
    fn work(&mut self, clients: &[u64]) -> BTreeMap<i64, Vec<u64>> {
        let mut done = BTreeMap::<_, Vec<_>>::new();
        loop {
            self.pushes();
            let batch = Vec::from_iter(self.held.extract_if(.., |got| clients.contains(&got.client)));
            if batch.is_empty() {
                return done;
            }
            for got in batch {
                done.entry(self.key(&got)).or_default().push(got.stamp.sequence);
                self.rig.confirm(got.client, &got, true);
            }
        }
    }

    /// For each key below `count`, who gets a new message of it.
    fn owners(&mut self, count: i64, clients: &[u64]) -> Vec<u64> {
        self.post(0..count);
        let mut pushes = self.pushes();
        pushes.sort_by_key(|&(_, sequence)| sequence);
        self.work(clients);
        pushes.into_iter().map(|(client, _)| client).collect()
    }
}

#[test]
fn slots_of_keys_never_change() {
    // This is XXH3-64 of no bytes.
    assert_eq!(KeySlot::of(Some(Key::Text(b""))).index(), 0x2d06_8005_38d3_94c2 % 1024);
}

#[test]
fn consumers_share_the_keys_evenly_and_a_newcomer_moves_only_its_share() {
    let mut workers = Workers::new(keyed());
    (1..=3).for_each(|client| workers.join(client, 0, 1000));
    let before = workers.owners(600, &[1, 2, 3]);
    workers.join(4, 0, 1000);
    let after = workers.owners(600, &[1, 2, 3, 4]);
    for client in 1..=4 {
        let share = after.iter().filter(|&&owner| owner == client).count();
        assert!((110..190).contains(&share), "consumer {client} has {share} of 600 keys");
    }
    assert!(before.iter().zip(&after).all(|(before, &after)| *before == after || after == 4));
}

#[test]
fn a_busy_key_moves_to_a_higher_priority_once_what_was_out_is_confirmed() {
    let mut workers = Workers::new(keyed());
    workers.join(1, 0, 100);
    workers.post([7, 7]);
    workers.join(2, 5, 100);
    workers.post([7, 8]);
    assert_eq!(workers.pushes(), [(1, 1), (1, 2), (2, 4)]);
    assert!(workers.rig.findings().contains("message 3 waits for its key's last consumer to confirm"));
    workers.confirm(2);
    assert_eq!(workers.pushes(), []);
    workers.confirm(1);
    assert_eq!(workers.pushes(), [(2, 3)]);
}

#[test]
fn a_consumer_that_is_losing_a_key_gets_back_what_it_rejects_while_it_holds_more() {
    let mut workers = Workers::new(Settings { redelivery_delay_ms: 0, ..keyed() });
    workers.join(1, 0, 100);
    workers.post([7, 7]);
    workers.join(2, 5, 100);
    workers.pushes();
    workers.reject(1);
    assert_eq!(workers.pushes(), [(1, 1)]);
}

#[test]
fn the_keys_of_a_consumer_that_leaves_go_on_in_order() {
    let mut workers = Workers::new(keyed());
    workers.join(1, 5, 2);
    workers.join(2, 0, 100);
    workers.post([7, 7, 7]);
    workers.rig.ask(1, ClientRequest::Detach { orderly: true });
    assert_eq!(workers.pushes(), [(1, 1), (1, 2), (2, 1), (2, 2), (2, 3)]);
}

#[test]
fn a_rejected_message_blocks_only_its_key_until_it_is_confirmed() {
    let mut workers = Workers::new(keyed());
    workers.join(1, 0, 100);
    workers.post([7]);
    workers.pushes();
    workers.reject(1);
    workers.post([7, 8]);
    assert_eq!(workers.pushes(), [(1, 3)]);
    assert!(workers.rig.findings().contains("message 1 waits out a delay, and blocks its key (1 of 1024 key slots)"));
    workers.rig.wait(SECOND);
    assert_eq!(workers.pushes(), [(1, 1)]);
    assert!(workers.rig.findings().contains("message 2 waits until a message of its key that was rejected"));
    workers.confirm(1);
    assert_eq!(workers.pushes(), [(1, 2)]);
}

#[test]
fn a_key_goes_on_as_soon_as_its_blocker_is_given_up_on_confirmed_late_or_expired() {
    type Ending = fn(&mut Workers, Got);
    let endings: [(_, Ending); _] = [
        (Settings { attempts_max: 1, ..keyed() }, |_, _| {}),
        (keyed(), |workers, got| workers.rig.confirm(1, &got, true)),
        (Settings { ttl_seconds: 2, ..keyed() }, |workers, _| workers.rig.wait(2 * SECOND)),
    ];
    for (settings, end) in endings {
        let mut workers = Workers::new(Settings { redelivery_delay_ms: 60_000, ..settings });
        workers.join(1, 0, 100);
        workers.post([7]);
        let got = workers.rig.pushes.remove(0);
        workers.rig.reject(1, &got);
        workers.rig.wait(SECOND);
        workers.post([7]);
        end(&mut workers, got);
        assert_eq!(workers.pushes(), [(1, 2)]);
    }
}

#[test]
fn an_unmatched_message_blocks_its_slot_and_messages_without_the_key_share_one() {
    let mut workers = Workers::new(Settings { key: Some("absent".to_owned()), ..keyed() });
    for client in [1, 2] {
        workers.rig.attach(client);
        workers.rig.configure(client, vec![subscription(1, "kind != 3", 0, 100)]);
    }
    workers.post([1, 2, 3, 4]);
    assert_eq!(workers.pushes(), [(1, 1), (1, 2)]);
    assert!(workers.rig.findings().contains("message 3 matches no subscription, and blocks its key"));
    workers.rig.configure(2, Vec::new());
    workers.rig.configure(1, vec![subscription(1, "", 0, 100)]);
    assert_eq!(workers.pushes(), [(1, 3), (1, 4)]);
}

#[test]
fn a_reader_with_other_filters_is_refused_and_keeps_what_it_had() {
    let mut workers = Workers::new(keyed());
    workers.join(1, 0, 100);
    workers.join(2, 5, 100);
    workers.rig.configure(2, vec![subscription(1, "kind == 1", 5, 100)]);
    assert!(matches!(&workers.rig.refusals[..], [refusal] if refusal.ends_with("another subscribes to: everything")));
    workers.post([7]);
    assert_eq!(workers.pushes(), [(2, 1)]);
}

#[test]
fn a_consumer_that_times_out_loses_the_key() {
    let mut workers = Workers::new(Settings { confirm_timeout_ms: 1000, ..keyed() });
    [1, 2].into_iter().for_each(|client| workers.join(client, 0, 100));
    workers.post([7]);
    workers.rig.wait(SECOND / 2);
    workers.post([7]);
    let hung = workers.pushes()[0].0;
    workers.rig.wait(SECOND / 2);
    assert_eq!(workers.pushes(), [], "it still holds the second");
    workers.rig.wait(SECOND / 2);
    assert_eq!(workers.pushes(), [(3 - hung, 1), (3 - hung, 2)]);
}

#[test]
fn a_suspect_holds_back_only_its_own_consumer() {
    let mut workers = Workers::new(Settings { attempts_max: 3, ..keyed() });
    [1, 2].into_iter().for_each(|client| workers.join(client, 0, 100));
    let owners = workers.owners(20, &[1, 2]);
    let keys_of = |client| Vec::from_iter((0..).zip(&owners).filter(|it| *it.1 == client).map(|it| it.0));
    workers.post(keys_of(1).into_iter().take(4));
    workers.rig.ask(1, ClientRequest::Detach { orderly: false });
    workers.rig.pushes.retain(|got| got.client == 2);
    assert_eq!(workers.pushes(), [(2, 21)], "the other suspects are spaced out");
    workers.join(3, 0, 100);
    assert!(workers.pushes().len() <= 1);
    workers.rig.wait(3 * SECOND);
    assert_eq!(workers.work(&[2, 3]).len(), 4);
}

#[test]
fn a_stalled_consumer_starves_no_other_and_its_backlog_is_read_once_more() {
    const MESSAGES: usize = 20_000;
    let mut workers = Workers::new(keyed());
    (1..=3).for_each(|client| workers.join(client, 0, 50));
    let owners = workers.owners(60, &[1, 2, 3]);
    workers.post((0..60).cycle().take(MESSAGES));
    let mut done = workers.work(&[2, 3]);
    assert!(done.keys().copied().eq((0..60).filter(|&key| owners[key as usize] != 1)));
    assert!(workers.rig.findings().contains("waits for its key's consumer, process 0, which has a full window"));

    let loads = workers.rig.loads;
    done.append(&mut workers.work(&[1]));
    assert!(done.values().all(|sequences| sequences.is_sorted()));
    assert_eq!(done.values().map(Vec::len).sum::<usize>(), MESSAGES);
    assert!(workers.rig.loads - loads <= MESSAGES / 100, "{} batches were read", workers.rig.loads - loads);
}

#[test]
fn turning_the_order_on_or_changing_its_key_waits_for_what_is_out() {
    for before in [settings(), Settings { key: Some("absent".to_owned()), ..keyed() }] {
        let mut workers = Workers::new(before);
        [1, 2].into_iter().for_each(|client| workers.join(client, 0, 100));
        workers.post([7, 7, 7]);
        workers.pushes();
        workers.rig.change_settings(keyed());
        workers.post([7, 8]);
        assert!(matches!(workers.pushes()[..], [(_, 5)]));
        workers.reject(1);
        workers.rig.wait(SECOND);
        workers.confirm(2);
        assert_eq!(workers.pushes(), []);
        workers.confirm(3);
        assert_eq!(workers.work(&[1, 2])[&7], [1, 4]);
    }
}

#[test]
fn turning_the_order_off_sends_what_waited_and_nothing_twice() {
    let mut workers = Workers::new(keyed());
    workers.join(1, 0, 2);
    workers.post([7, 7, 7]);
    workers.join(2, 0, 100);
    workers.rig.change_settings(settings());
    assert_eq!(workers.pushes(), [(1, 1), (1, 2), (2, 3)]);
}

#[test]
fn an_exclusive_reader_gets_the_whole_queue_in_order_whatever_others_left() {
    let mut workers = Workers::on(Rig::new(keyed(), StoreLimits { cache_bytes_max: 4 << 10, ..LIMITS }));
    workers.join(1, 0, 10);
    workers.join(2, 0, 1000);
    workers.post((0..20).cycle().take(200));
    [1, 2].into_iter().for_each(|client| workers.rig.ask(client, ClientRequest::Detach { orderly: false }));
    workers.rig.pushes.clear();
    let mut roles = Rig::reader();
    roles.reader.iter_mut().for_each(|reader| reader.is_exclusive = true);
    workers.rig.open(3, roles);
    workers.rig.configure(3, vec![subscription(1, "", 0, 1000)]);
    assert!(workers.rig.take_sequences().into_iter().eq(1..=200));
}

/// Consumer 1 holds the messages 1 and 2 of a key whose third waits, when its leader is replaced.
fn after_a_failover(from_checkpoint: bool) -> Workers {
    let mut workers = Workers::on(Rig::replicated(keyed()));
    workers.join(1, 0, 2);
    workers.post([7, 7, 7]);
    assert_eq!(workers.pushes(), [(1, 1), (1, 2)]);
    let (mut checkpoint, mut store) = (workers.rig.dispatcher.store().freeze(), Store::new(LIMITS));
    while let Some(slice) = checkpoint.next_slice() {
        store.restore(&slice).unwrap();
    }
    match from_checkpoint {
        true => workers.rig.restart_with(store),
        false => workers.rig.crash(workers.rig.log.len()),
    }
    workers.join(2, 5, 100);
    assert_eq!(workers.pushes(), []);
    workers
}

#[test]
fn a_new_leader_keeps_a_key_for_the_consumer_that_is_at_work_on_it() {
    for from_checkpoint in [false, true] {
        let mut workers = after_a_failover(from_checkpoint);
        assert!(workers.rig.findings().contains("1024 of 1024 key slots are kept for up to 3 s"));
        workers.join(1, 0, 1);
        workers.post([7]);
        assert_eq!(workers.work(&[1])[&7], [1, 2, 1, 2, 3], "it may have been sent any that the queue had");
        assert!(matches!(workers.held[..], [Got { client: 2, .. }]));
    }
}

#[test]
fn a_consumer_whose_node_is_dismissed_keeps_its_keys_until_it_is_back() {
    let mut workers = Workers::on(Rig::replicated(keyed()));
    workers.join(1, 0, 100);
    workers.post([7]);
    workers.rig.dispatcher.dismiss(Generation(0));
    workers.join(2, 5, 100);
    workers.join(1, 0, 100);
    assert_eq!(workers.pushes(), [(1, 1), (1, 1)]);
}

#[test]
fn a_consumer_that_does_not_come_back_loses_its_keys() {
    let mut workers = after_a_failover(false);
    workers.rig.wait(3 * SECOND);
    assert_eq!(workers.pushes(), [(2, 1), (2, 2), (2, 3)]);
}

#[test]
fn a_key_reaches_its_new_consumer_only_once_the_move_is_committed() {
    let mut workers = Workers::on(Rig::replicated(keyed()));
    workers.post([7]);
    workers.rig.committed = Some(LogIndex(workers.rig.log.len() as u64));
    workers.join(1, 0, 100);
    assert_eq!(workers.pushes(), []);
    workers.rig.committed = None;
    workers.rig.settle();
    assert_eq!(workers.pushes(), [(1, 1)]);
}

#[derive(Clone, Debug)]
enum Action {
    Post(Vec<i64>),
    Configure(u64, i32, u64),
    Confirm(usize),
    Reject(usize),
    Leave(u64, bool),
    Wait,
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        4 => prop::collection::vec(0..12i64, 1..12).prop_map(Action::Post),
        3 => (1..5u64, 0..2, prop::sample::select(&[0, 1, 2, 4, 100][..])).prop_map(|(a, b, c)| Action::Configure(a, b, c)),
        12 => (0..100usize).prop_map(Action::Confirm),
        2 => (0..100usize).prop_map(Action::Reject),
        1 => (1..5u64, any::<bool>()).prop_map(|(client, orderly)| Action::Leave(client, orderly)),
        1 => Just(Action::Wait),
    ]
}

proptest! {
    #![proptest_config(crate::seeded())]
    /// The small cache leaves room for few waiting messages, so slots are often left behind.
    #[test]
    fn a_key_is_with_one_consumer_in_order_and_every_message_gets_out(
        actions in prop::collection::vec(action(), 0..150),
        cache_bytes_max in prop::sample::select(&[4 << 10, 1 << 20][..]),
    ) {
        let mut workers = Workers::on(Rig::new(keyed(), StoreLimits { cache_bytes_max, ..LIMITS }));
        let [mut attached, mut confirmed, mut rejected] = <[BTreeSet<u64>; 3]>::default();
        let ending = (1..5).map(|client| Action::Configure(client, 0, 3));
        let ending = ending.chain([Action::Confirm(0), Action::Wait].into_iter().cycle().take(2000));
        for action in actions.into_iter().chain(ending) {
            let chosen = |choice: usize| workers.held.get(choice % workers.held.len().max(1)).map(|got| got.stamp.sequence);
            match action {
                Action::Post(keys) => workers.post(keys),
                Action::Configure(client, priority, window) => {
                    if attached.insert(client) {
                        workers.rig.attach(client);
                    }
                    workers.rig.configure(client, vec![subscription(1, "", priority, window)]);
                }
                Action::Confirm(choice) => if let Some(sequence) = chosen(choice) {
                    confirmed.insert(sequence);
                    workers.confirm(sequence);
                },
                Action::Reject(choice) => if let Some(sequence) = chosen(choice) {
                    rejected.insert(sequence);
                    workers.reject(sequence);
                },
                Action::Leave(client, orderly) => {
                    attached.remove(&client);
                    workers.held.retain(|got| got.client != client);
                    workers.rig.ask(client, ClientRequest::Detach { orderly });
                }
                Action::Wait if confirmed.len() < workers.keys.len() => workers.rig.wait(60 * SECOND),
                Action::Wait => {}
            }
            for got in std::mem::take(&mut workers.rig.pushes) {
                let (key, sequence) = (workers.key(&got), got.stamp.sequence);
                let of_key = Vec::from_iter(workers.held.iter().filter(|held| workers.key(held) == key));
                prop_assert!(of_key.iter().all(|held| held.client == got.client && held.stamp.sequence != sequence));
                for earlier in (1..sequence).filter(|&it| workers.keys[it as usize - 1] == key && !confirmed.contains(&it)) {
                    prop_assert!(of_key.iter().any(|held| held.stamp.sequence == earlier) && !rejected.contains(&earlier));
                }
                workers.held.push(got);
            }
        }
        prop_assert_eq!(confirmed.len(), workers.keys.len());
    }
}
