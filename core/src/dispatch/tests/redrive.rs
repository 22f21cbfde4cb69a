//! Dead letters on their way back, when requests come late or twice and the log ends anywhere.

use std::time::Duration;

use super::rig::{LIMITS, Rig, guid, settings, subscription};
use crate::query::{Query, RedriveOrder};
use crate::*;

const ORIGIN: QueueId = QueueId(1);
const LETTERS: QueueId = QueueId(2);

/// A rig with three dead letters. Consumer 1 reads their origin, which holds up to `quota` messages.
fn three_letters(quota: u64) -> Rig {
    let mut settings = Settings { attempts_max: 1, ..settings() };
    let mut rig = Rig::new(settings.clone(), LIMITS);
    rig.attach(1);
    rig.configure(1, vec![subscription(1, "", 0, 100)]);
    rig.post((1..=3).map(|tick| (guid(tick), 0)));
    std::mem::take(&mut rig.pushes).iter().for_each(|got| rig.reject(1, got));
    settings.queue_limits.messages = quota;
    let domain = Domain { revision: 9, settings, ..Domain::clone(&rig.dispatcher.store().queues[&ORIGIN].domain) };
    rig.ask(9, ClientRequest::Query(Box::new(Query::Define(domain.into()))));
    assert_eq!(depths(&rig), [0, 3]);
    rig
}

fn depths(rig: &Rig) -> [u64; 2] {
    [ORIGIN, LETTERS].map(|id| rig.dispatcher.store().queues[&id].usage.messages)
}

fn redrive(rig: &mut Rig) {
    let runs = rig.dispatcher.store().queues[&LETTERS].runs.iter_from(Sequence::FIRST);
    let order = RedriveOrder {
        origin: QueueAddress { partition: PartitionId::CATALOG, queue: ORIGIN },
        origin_uri: "bmq://d/q".to_owned(),
        app: "__default".to_owned(),
        letters: runs.map(|run| (run.first, run.arrival)).collect(),
    };
    rig.ask(9, ClientRequest::Query(Box::new(Query::Redrive { queue: LETTERS, order })));
}

fn hand_in(rig: &mut Rig, request: PartitionRequest) {
    rig.dispatcher.handle(Request::Partition(request), Ok(()));
    rig.settle();
}

#[test]
fn a_crash_after_any_entry_neither_loses_nor_doubles_a_letter() {
    for from_checkpoint in [false, true] {
        let outcomes = [0, 1, 2, 3].map(|entries| {
            let mut rig = three_letters(2);
            let before = rig.log.len();
            redrive(&mut rig);
            assert_eq!(rig.log.len(), before + 3, "the redrive, the origin's receipt, and the end");
            rig.log.truncate(before + entries);
            let mut store = rig.replay(Store::new(LIMITS), 0);
            if from_checkpoint {
                let mut frozen = std::mem::replace(&mut store, Store::new(LIMITS)).freeze();
                std::iter::from_fn(|| frozen.next_slice()).for_each(|slice| store.restore(&slice).unwrap());
            }
            rig.restart_with(store);
            depths(&rig)
        });
        assert_eq!(outcomes, [[0, 3], [2, 1], [2, 1], [2, 1]]);
    }
}

#[test]
fn a_late_copy_stores_nothing_although_the_origin_has_room_by_then() {
    let mut rig = three_letters(2);
    rig.redeliveries = Some(Vec::new());
    redrive(&mut rig);
    (0..2).for_each(|_| rig.wait(Duration::from_secs(2)));
    let [first, second, third] = rig.redeliveries.take().unwrap().try_into().unwrap();
    hand_in(&mut rig, first);
    let returned = std::mem::take(&mut rig.pushes);
    assert_eq!(Vec::from_iter(returned.iter().map(|got| (got.guid, got.stamp.attempts))), [(guid(1), 0), (guid(2), 0)]);
    returned.iter().for_each(|got| rig.confirm(1, got, true));

    hand_in(&mut rig, second);
    assert_eq!(depths(&rig), [0, 1]);
    redrive(&mut rig);
    hand_in(&mut rig, third);
    assert_eq!((depths(&rig), Vec::from_iter(rig.pushes.iter().map(|got| got.guid))), ([1, 0], vec![guid(3)]));
}

#[test]
fn a_letter_is_hidden_while_it_travels_and_delivered_if_its_origin_refuses_it() {
    let mut rig = three_letters(2);
    rig.redeliveries = Some(Vec::new());
    redrive(&mut rig);
    rig.ask(2, ClientRequest::Resolve { handle: 0, uri: Box::new("bmq://d.dead-letters/q".parse().unwrap()) });
    rig.attach(2);
    rig.configure(2, vec![subscription(1, "", 0, 100)]);
    rig.wait(Duration::from_secs(1));
    assert!(rig.take_sequences().is_empty());

    let request = rig.redeliveries.take().unwrap().remove(0);
    hand_in(&mut rig, request);
    rig.wait(Duration::from_millis(100));
    rig.pushes.retain(|got| got.client == 2);
    assert_eq!(rig.take_sequences(), [3]);
}
