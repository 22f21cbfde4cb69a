//! What a receipt covers, and what it waits for.

use std::time::Duration;

use tickspool_wire::ConfirmOutcome::{self, AlreadyGone, Foreign, Removed};
use tickspool_wire::{Confirm, EventWriter, Guid, Position};

use super::rig::{LIMITS, Rig, body, guid, settings, subscription};
use crate::*;

/// A rig whose consumer 1 holds the messages 1 to 5, and their epoch.
fn holding_five(durability: Option<Durability>) -> (Rig, u64) {
    let mut rig = Rig::new(Settings { durability, ..settings() }, LIMITS);
    rig.attach(1);
    rig.configure(1, vec![subscription(1, "", 0, 100)]);
    rig.post((1..=5).map(|tick| (guid(tick), 0)));
    let epoch = rig.pushes[0].stamp.epoch;
    rig.pushes.clear();
    (rig, epoch)
}

fn confirms(epoch: u64, sequences: &[u64]) -> ClientRequest {
    let mut writer = EventWriter::new();
    for &sequence in sequences {
        let position = Some(Position { epoch, sequence });
        writer.confirm_for_receipt(&Confirm { queue_id: 0, guid: Guid::ZERO, sub_id: 0, position });
    }
    ClientRequest::Confirm(body(&writer.take()))
}

fn take_runs(rig: &mut Rig) -> Vec<(u64, u32, ConfirmOutcome)> {
    rig.receipts.drain(..).map(|receipt| (receipt.first.sequence, receipt.count, receipt.outcome)).collect()
}

#[test]
fn a_receipt_names_each_run_of_messages_and_its_outcome() {
    let (mut rig, epoch) = holding_five(Some(Durability::Quorum));
    rig.ask(1, confirms(epoch, &[1, 2, 4]));
    assert_eq!(take_runs(&mut rig), [(1, 2, Removed), (4, 1, Removed)]);
    rig.ask(1, confirms(epoch, &[1, 2, 3, 6, 7, u64::MAX]));
    assert_eq!(take_runs(&mut rig), [(1, 2, AlreadyGone), (3, 1, Removed), (6, 2, Foreign), (u64::MAX, 1, Foreign)]);
    rig.ask(1, confirms(epoch + 2, &[5]));
    rig.ask(2, confirms(epoch, &[5]));
    assert_eq!(take_runs(&mut rig), [(5, 1, Foreign)], "a client that is not attached gets none");

    rig.crash(rig.log.len());
    rig.attach(1);
    rig.configure(1, vec![subscription(1, "", 0, 100)]);
    assert_eq!(rig.take_sequences(), [5]);
}

#[test]
fn of_two_consumers_that_confirm_a_message_one_removes_it_and_both_wait_for_the_commit() {
    for level in [Durability::Memory, Durability::Disk, Durability::Quorum] {
        let (mut rig, epoch) = holding_five(Some(level));
        rig.attach(2);
        rig.committed = Some(LogIndex(rig.log.len() as u64));
        rig.ask(2, confirms(epoch, &[1]));
        rig.ask(1, confirms(epoch, &[1]));
        assert_eq!(take_runs(&mut rig), [], "{level:?}");
        rig.committed = None;
        rig.settle();
        assert_eq!(take_runs(&mut rig), [(1, 1, Removed), (1, 1, AlreadyGone)], "{level:?}");
    }
}

#[test]
fn a_receipt_brings_no_write_forward() {
    let (mut rig, epoch) = holding_five(Some(Durability::Quorum));
    let client = ClientId { number: 1, ..ClientId::default() };
    rig.dispatcher.handle(Request::Client(client, confirms(epoch, &[1])), Ok(()));
    assert!(rig.dispatcher.take_entry(false).is_none() && !rig.dispatcher.awaits_disk());
    rig.wait(Duration::from_millis(1));
    assert_eq!(take_runs(&mut rig), [(1, 1, Removed)]);
}
