//! Damage: the broker stops only for a real fault, and says where it is.
//!
//! The ledger covers the other half, that damage is never delivered or silently dropped. After a stop the damage is
//! undone and the run goes on, which also shows that the broker destroyed nothing on its way out.

use tickspool_core::Code;
use tickspool_journal::{DiskErrorKind, JournalError};
use tickspool_shard::PartitionError;

use crate::env::Env;
use crate::member::{Disk, Ending};
use crate::tally::{Count, Tally};

pub(crate) fn check_failure(error: &PartitionError, disk: &mut Disk, is_formatted: bool, env: &mut Env) {
    let named = match error {
        PartitionError::Journal(JournalError::Disk { error: cause, .. }) => {
            // A first start needs room for its reserve. No later one may need any.
            let is_too_full = cause.kind == DiskErrorKind::NoSpace && disk.has_been_full && !is_formatted;
            assert!(disk.has_failed || is_too_full, "the broker stopped without an I/O error: {error}");
            return env.tally.note(Count::StopsForDiskError);
        }
        PartitionError::Journal(JournalError::Corrupt(corruption)) => Some(corruption.location),
        PartitionError::Damaged { location, .. } => *location,
        _ => None,
    };
    let Some(damage) = disk.damage() else { panic!("the broker stopped, and nothing was damaged: {error}") };
    let is_named = named.is_some_and(|named| named.file == damage.file && named.offset <= damage.offset);
    assert!(is_named, "the damage is in {damage}, and the broker says: {error}");
    env.tally.note(Count::StopsForDamage);
    disk.repair(env);
}

/// `previous` is how the process before this one ended.
pub(crate) fn check_notice(code: Code, previous: Option<Ending>, tally: &Tally) {
    match code {
        Code::TornTail => {
            let has_cause = previous.is_some_and(|ending| ending != Ending::Clean);
            assert!(has_cause, "the broker found a torn tail, and no write was cut short");
        }
        Code::ProtocolError | Code::PutRefused | Code::MessageTooLarge => {
            panic!("the broker blames a good client: {code}")
        }
        Code::BadPeerMessage => panic!("the broker blames a good peer"),
        Code::BadFrame => {
            assert!(tally.get(Count::AlteredBytes) > 0, "a frame failed its checksum, and none was altered")
        }
        Code::OldCopy => assert!(tally.get(Count::OldCopies) > 0, "a member is taken for an old copy, and none is"),
        Code::ReplicasDiverged => {
            assert!(tally.get(Count::UnwitnessedCopies) > 0, "replicas have diverged, or think so")
        }
        _ => {}
    }
}
