//! Routing and storage against a plain model, under random opens, configures, confirms and disconnects.
//!
//! The rules leave some choices open, such as which of two equal groups is served. So the model does not predict each
//! PUSH. It checks that each was allowed when it was made, and that afterwards none is left to make.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;

use super::rig::{Got, LIMITS, Rig, guid, settings, subscription};
use crate::*;

type Filter = (&'static str, fn(i64) -> bool);

const FILTERS: [Filter; 4] =
    [("", |_| true), ("kind == 0", |kind| kind == 0), ("kind < 2", |kind| kind < 2), ("kind >= 1", |kind| kind >= 1)];

#[derive(Clone, Debug)]
enum Action {
    Post(Vec<i64>),
    /// Opens too, if need be. For each of some filters: its priority and window.
    Configure(u64, BTreeMap<usize, (i32, u64)>),
    Confirm {
        client: u64,
        choice: usize,
        by_position: bool,
    },
    Leave {
        client: u64,
        how: u8,
    },
    Checkpoint,
}

fn action() -> impl Strategy<Value = Action> {
    let subscriptions =
        prop::collection::btree_map(0..FILTERS.len(), (0..3, prop::sample::select(&[0, 1, 2, 5, 10][..])), 0..3);
    prop_oneof![
        4 => prop::collection::vec(0..3i64, 1..8).prop_map(Action::Post),
        3 => (1..5u64, subscriptions).prop_map(|(client, subscriptions)| Action::Configure(client, subscriptions)),
        12 => (1..5u64, 0..100usize, any::<bool>())
            .prop_map(|(client, choice, by_position)| Action::Confirm { client, choice, by_position }),
        1 => (1..5u64, 0..3u8).prop_map(|(client, how)| Action::Leave { client, how }),
        1 => Just(Action::Checkpoint),
    ]
}

struct Wanted {
    id: u32,
    filter: usize,
    priority: i32,
    window: u64,
    is_full: bool,
}

#[derive(Default)]
struct Consumer {
    subscriptions: Vec<Wanted>,
    /// Each with the position of the subscription that it counts against.
    held: Vec<(Got, usize)>,
}

impl Consumer {
    fn used(&self, position: usize) -> u64 {
        self.held.iter().filter(|&&(_, against)| against == position).count() as u64
    }
}

#[derive(Default)]
struct Model {
    kinds: Vec<i64>,
    undelivered: BTreeSet<u64>,
    consumers: BTreeMap<u64, Consumer>,
    next_id: u32,
}

impl Model {
    /// The subscriptions that may be given a message now: those with room, of the highest priority that matches it.
    fn takers(&self, sequence: u64) -> Vec<u32> {
        let kind = self.kinds[sequence as usize - 1];
        let all = self.consumers.values().flat_map(|consumer| &consumer.subscriptions);
        let matching = all.filter(|wanted| FILTERS[wanted.filter].1(kind));
        let top = matching.clone().map(|wanted| wanted.priority).max();
        matching.filter(|wanted| Some(wanted.priority) == top && !wanted.is_full).map(|wanted| wanted.id).collect()
    }

    fn next_deliverable(&self) -> Option<u64> {
        self.undelivered.iter().copied().find(|&sequence| !self.takers(sequence).is_empty())
    }

    fn pushed(&mut self, got: Got) {
        assert_eq!(Some(got.stamp.sequence), self.next_deliverable(), "the oldest that can go must go first");
        assert!(self.takers(got.stamp.sequence).contains(&got.subscription), "{got:?} went to the wrong subscription");
        assert_eq!(got.guid, guid(got.stamp.sequence));
        self.undelivered.remove(&got.stamp.sequence);
        let consumer = self.consumers.get_mut(&got.client).unwrap();
        let position = consumer.subscriptions.iter().position(|wanted| wanted.id == got.subscription).unwrap();
        consumer.held.push((got, position));
        consumer.subscriptions[position].is_full = consumer.used(position) >= consumer.subscriptions[position].window;
    }

    fn configure(&mut self, rig: &mut Rig, client: u64, wanted: BTreeMap<usize, (i32, u64)>) {
        let consumer = self.consumers.entry(client).or_insert_with(|| {
            rig.attach(client);
            Consumer::default()
        });
        for (_, position) in &mut consumer.held {
            let old = consumer.subscriptions.get(*position).map(|old| old.filter);
            *position = wanted.keys().position(|&filter| Some(filter) == old).unwrap_or(0);
        }
        let subscriptions = wanted.into_iter().enumerate().map(|(position, (filter, (priority, window)))| {
            self.next_id += 1;
            Wanted { id: self.next_id, filter, priority, window, is_full: consumer.used(position) >= window }
        });
        consumer.subscriptions = subscriptions.collect();
        let asked =
            consumer.subscriptions.iter().map(|it| subscription(it.id, FILTERS[it.filter].0, it.priority, it.window));
        rig.configure(client, asked.collect());
    }

    fn confirm(&mut self, rig: &mut Rig, client: u64, choice: usize, by_position: bool) {
        let Some(consumer) = self.consumers.get_mut(&client).filter(|consumer| !consumer.held.is_empty()) else {
            return;
        };
        let (got, position) = consumer.held.remove(choice % consumer.held.len());
        let used = consumer.used(position);
        if let Some(wanted) = consumer.subscriptions.get_mut(position) {
            wanted.is_full &= used >= wanted.window || used > (wanted.window * 4).div_ceil(5);
        }
        rig.confirm(client, &got, by_position);
    }

    fn leave(&mut self, rig: &mut Rig, client: u64, how: u8) {
        let Some(consumer) = self.consumers.remove(&client) else { return };
        self.undelivered.extend(consumer.held.iter().map(|(got, _)| got.stamp.sequence));
        let close = ClientRequest::Close { handle: 0, roles: Box::new(Rig::reader()) };
        rig.ask(client, if how == 0 { close } else { ClientRequest::Detach { orderly: how == 1 } });
    }

    fn stored(&self) -> BTreeSet<u64> {
        let held = self.consumers.values().flat_map(|consumer| &consumer.held).map(|(got, _)| got.stamp.sequence);
        held.chain(self.undelivered.iter().copied()).collect()
    }
}

fn slices(mut checkpoint: Checkpoint) -> Vec<bytes::Bytes> {
    std::iter::from_fn(|| checkpoint.next_slice()).collect()
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn routing_and_recovery_agree_with_a_plain_model(
        actions in prop::collection::vec(action(), 1..200),
        cache_bytes_max in prop::sample::select(&[0, 1 << 20][..]),
    ) {
        let (mut rig, mut model) = (Rig::new(settings(), StoreLimits { cache_bytes_max, ..LIMITS }), Model::default());
        let mut frozen = (rig.dispatcher.store().freeze(), rig.log.len());
        for action in actions {
            match action {
                Action::Post(kinds) => {
                    let first = model.kinds.len() as u64 + 1;
                    model.undelivered.extend(first..first + kinds.len() as u64);
                    model.kinds.extend(&kinds);
                    rig.post((first..).map(guid).zip(kinds));
                }
                Action::Configure(client, wanted) => model.configure(&mut rig, client, wanted),
                Action::Confirm { client, choice, by_position } => model.confirm(&mut rig, client, choice, by_position),
                Action::Leave { client, how } => model.leave(&mut rig, client, how),
                Action::Checkpoint => frozen = (rig.dispatcher.store().freeze(), rig.log.len()),
            }
            // They come grouped by connection, and were decided in the order of the queue.
            rig.pushes.sort_by_key(|got| got.stamp.sequence);
            rig.pushes.drain(..).for_each(|got| model.pushed(got));
            prop_assert_eq!(model.next_deliverable(), None);
        }

        let live = rig.dispatcher.store();
        let queue = &live.queues[&QueueId(1)];
        let pending: BTreeSet<_> = queue.apps[0].pending.iter().flat_map(|range| range.start.0..range.end.0).collect();
        prop_assert_eq!(&pending, &model.stored());
        // 28 bytes of properties, and a payload of one byte more than the kind.
        let bytes = pending.iter().map(|&sequence| 29 + model.kinds[sequence as usize - 1] as u64).sum();
        prop_assert_eq!(queue.usage, Usage { messages: pending.len() as u64, bytes });

        // The checkpoint is written only now, long after it was frozen.
        let mut restored = Store::new(LIMITS);
        slices(frozen.0).iter().for_each(|slice| restored.restore(slice).unwrap());
        let expected = slices(live.freeze());
        prop_assert!(expected.iter().map(|slice| slice.len() as u64).sum::<u64>() <= live.checkpoint_bytes());
        prop_assert_eq!(&slices(rig.replay(restored, frozen.1).freeze()), &expected);
        prop_assert_eq!(&slices(rig.replay(Store::new(LIMITS), 0).freeze()), &expected);
    }
}
