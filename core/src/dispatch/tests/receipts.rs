//! What a receipt covers, and what it waits for.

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

/// Whether a request has its decision written at once, and not with whatever comes in the next millisecond.
fn is_written_at_once(rig: &mut Rig, request: ClientRequest) -> bool {
    rig.hand_in(1, request);
    assert!(rig.dispatcher.untaken_bytes() > 0, "nothing was decided");
    let is_due = rig.dispatcher.take_entry(false).is_some();
    assert_eq!(is_due, rig.dispatcher.awaits_disk());
    is_due
}

#[test]
fn a_confirm_is_written_at_once_only_if_a_client_waits_for_it() {
    let plain_confirm = |epoch| {
        let (mut writer, position) = (EventWriter::new(), Some(Position { epoch, sequence: 1 }));
        writer.confirm(&Confirm { queue_id: 0, guid: Guid::ZERO, sub_id: 0, position });
        ClientRequest::Confirm(body(&writer.take()))
    };
    for level in [Durability::Memory, Durability::Disk, Durability::Quorum].map(Some) {
        let (mut rig, epoch) = holding_five(level);
        assert!(is_written_at_once(&mut rig, confirms(epoch, &[1])), "{level:?}");

        let close = ClientRequest::Close { handle: 0, roles: Box::new(Rig::reader()) };
        for waiter in [confirms(epoch, &[1]), close, ClientRequest::Detach { orderly: true }, ClientRequest::Quiesce] {
            let (mut rig, epoch) = holding_five(level);
            assert!(!is_written_at_once(&mut rig, plain_confirm(epoch)), "{level:?}");
            assert!(is_written_at_once(&mut rig, waiter), "{level:?}");
        }
    }
}
