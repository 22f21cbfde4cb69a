//! What waits for the log, and what a crash leaves.

use tickspool_wire::AckStatus;

use super::rig::{LIMITS, Rig, guid, settings, subscription};
use crate::*;

/// A rig with one consumer, whose log has stopped becoming durable.
fn stalled(durability: Option<Durability>) -> Rig {
    let mut rig = Rig::new(Settings { durability, ..settings() }, LIMITS);
    rig.attach(1);
    rig.configure(1, vec![subscription(1, "", 0, 100)]);
    let end = Some(LogIndex(rig.log.len() as u64));
    (rig.durable, rig.committed) = (end, end);
    rig
}

#[test]
fn an_ack_and_a_push_wait_for_exactly_their_level() {
    use Durability::*;
    for (level, expected) in
        [(None, [1, 1, 1]), (Some(Memory), [1, 1, 1]), (Some(Disk), [0, 1, 1]), (Some(Quorum), [0, 0, 1])]
    {
        let mut rig = stalled(level);
        rig.post([(guid(1), 0)]);
        for (step, expected) in expected.into_iter().enumerate() {
            assert_eq!((rig.acks.len(), rig.pushes.len()), (expected, expected), "{level:?} at step {step}");
            *[&mut rig.durable, &mut rig.committed][step.min(1)] = None;
            rig.settle();
        }
    }
}

#[test]
fn an_answer_that_comes_to_wait_for_an_appended_entry_asks_for_a_turn() {
    let mut rig = stalled(Some(Durability::Memory));
    rig.post([(guid(1), 0)]);
    let idle_until = rig.dispatcher.deadline();
    let request = ClientRequest::Resolve { handle: 1, uri: Box::new("bmq://d/q".parse().unwrap()) };
    rig.dispatcher.handle(Request::Client(ClientId { number: 1, ..ClientId::default() }, request), Ok(()));
    assert!(rig.dispatcher.awaits_disk() && rig.dispatcher.poll_output().is_none());
    assert!(rig.dispatcher.deadline() < idle_until);
}

#[test]
fn the_ack_of_a_duplicate_waits_for_the_original_to_be_durable() {
    let mut rig = stalled(Some(Durability::Quorum));
    rig.post([(guid(1), 0)]);
    rig.post([(guid(1), 0)]);
    assert_eq!(rig.acks, []);
    (rig.durable, rig.committed) = (None, None);
    rig.settle();
    assert_eq!(rig.acks, [AckStatus::Success; 2]);
    assert_eq!(rig.take_sequences(), [1]);
}

#[test]
fn a_close_is_answered_only_once_its_confirms_are_committed() {
    let mut rig = stalled(Some(Durability::Memory));
    rig.post([(guid(1), 0)]);
    let got = rig.pushes[0];
    rig.confirm(1, &got, true);
    rig.ask(1, ClientRequest::Close { handle: 0, roles: Box::new(Rig::reader()) });
    assert_eq!(rig.closes, 0);
    (rig.durable, rig.committed) = (None, None);
    rig.settle();
    assert_eq!(rig.closes, 1);
}

#[test]
fn a_sequence_that_a_crash_gives_out_again_has_another_epoch_and_ignores_the_old_confirm() {
    let mut rig = stalled(Some(Durability::Memory));
    let kept = rig.log.len();
    rig.post([(guid(1), 0)]);
    let lost = rig.pushes.remove(0);
    rig.crash(kept);
    rig.post([(guid(2), 0)]);
    rig.attach(1);
    rig.confirm(1, &lost, true);
    rig.configure(1, vec![subscription(1, "", 0, 100)]);
    let [got] = rig.pushes[..] else { panic!("{:?}", rig.pushes) };
    assert_eq!((got.guid, got.stamp.sequence), (guid(2), lost.stamp.sequence));
    assert_ne!(got.stamp.epoch, lost.stamp.epoch);
}

#[test]
fn each_restart_has_its_own_epoch_while_the_wall_clock_is_behind_the_log() {
    for durability in [None, Some(Durability::Memory)] {
        let mut rig = Rig::new(Settings { durability, ..settings() }, LIMITS);
        for tick in 1..=3 {
            rig.restart_in_the_past();
            let kept = rig.log.len();
            rig.attach(1);
            rig.configure(1, vec![subscription(1, "", 0, 100)]);
            rig.post([(guid(tick), 0)]);
            rig.log.truncate(kept);
        }
        assert_eq!(Vec::from_iter(rig.pushes.iter().map(|got| got.stamp.sequence)), [1; 3]);
        assert!(rig.pushes.is_sorted_by(|earlier, later| earlier.stamp.epoch < later.stamp.epoch), "{:?}", rig.pushes);
    }
}

#[test]
fn at_quorum_the_epoch_and_a_confirm_by_position_outlast_a_restart() {
    let mut rig = Rig::new(settings(), LIMITS);
    rig.attach(1);
    rig.configure(1, vec![subscription(1, "", 0, 100)]);
    rig.post([(guid(1), 0)]);
    let first = rig.pushes.remove(0);
    rig.crash(rig.log.len());
    rig.post([(guid(2), 0)]);
    rig.attach(1);
    rig.confirm(1, &first, true);
    rig.configure(1, vec![subscription(1, "", 0, 100)]);
    assert_eq!(rig.pushes[0].stamp.epoch, first.stamp.epoch);
    assert_eq!(rig.take_sequences(), [2]);
}

#[test]
fn unmatched_messages_are_not_read_again_until_a_new_expression_appears() {
    let mut rig = Rig::new(settings(), StoreLimits { cache_bytes_max: 0, ..LIMITS });
    (1..=20).for_each(|tick| rig.post([(guid(tick), 0)]));
    rig.attach(1);
    rig.configure(1, vec![subscription(1, "kind == 1", 0, 100)]);
    assert_eq!(rig.loads, 20);
    rig.post([(guid(21), 1)]);
    rig.configure(1, vec![subscription(2, "kind == 1", 5, 10)]);
    assert_eq!((rig.take_sequences(), rig.loads), (vec![21], 20));
    rig.configure(1, vec![subscription(3, "kind == 0", 0, 100)]);
    assert_eq!(rig.take_sequences(), Vec::from_iter(1..=20));
}
