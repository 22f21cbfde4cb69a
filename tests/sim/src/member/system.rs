//! The machine under a member's node: its fake disks, its domain files and its log.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use tickspool_core::{Code, DomainFile, Notice, PartitionId};
use tickspool_node::{BrokerError, Caller, DirectoryState, DomainFolder, PasswordCheck, System};
use tickspool_shard::{Channel, PartitionError, PartitionPlan};
use tickspool_wire::admin::{Answer, CommandError};

use super::storage::Storage;
use crate::env::Env;
use crate::tally::Count;

/// A member's domain files, which an operator may edit while it runs.
#[derive(Clone, Default)]
pub(crate) struct Files(Rc<RefCell<BTreeMap<String, String>>>);

impl Files {
    pub(crate) fn write(&self, name: &str, file: &DomainFile) {
        self.0.borrow_mut().insert(name.to_owned(), file.export());
    }
}

impl DomainFolder for Files {
    fn names(&self) -> Vec<String> {
        self.0.borrow().keys().cloned().collect()
    }

    fn read(&self, name: &str) -> Option<io::Result<Vec<u8>>> {
        self.0.borrow().get(name).map(|text| Ok(text.clone().into_bytes()))
    }
}

/// What a node has asked for or said, until the rest of the simulator takes it.
#[derive(Default)]
pub(super) struct Requests {
    pub(super) logged: Vec<Code>,
    pub(super) shards_to_wake: Vec<usize>,
    pub(super) dials: Vec<Channel>,
    pub(super) passwords: Vec<PasswordCheck>,
    pub(super) answers: BTreeMap<u64, Result<Answer, CommandError>>,
}

pub(super) struct Machine<'a> {
    /// `None` once the process has ended, when only its last lines are still of interest.
    pub(super) storage: Option<&'a mut Storage>,
    pub(super) requests: &'a mut Requests,
    pub(super) env: &'a mut Env,
}

fn described(what: &'static str, cause: impl ToString) -> BrokerError {
    BrokerError::System { what, cause: io::Error::other(cause.to_string()) }
}

impl System for Machine<'_> {
    fn log(&mut self, Notice { code, text, .. }: Notice) {
        self.env.say(format_args!("{code}: {text}"));
        let is_blamed = code == Code::PeerLost && (text.contains("message") || text.contains("never sent"));
        assert!(!is_blamed, "a peer was blamed for what it sent: {text}");
        self.env.tally.note(Count::Notice(code));
        if code == Code::Membership {
            self.env.tally.add(Count::Removals, text.ends_with("is removed").into());
            self.env.tally.add(Count::DroppedLearners, text.ends_with("its learner goes").into());
        }
        self.requests.logged.push(code);
    }

    fn wake(&mut self, _: usize, shard: usize) {
        self.requests.shards_to_wake.push(shard);
    }

    fn directory_state(&mut self, _: usize) -> DirectoryState {
        DirectoryState::Present
    }

    fn mark_formatted(&mut self, _: usize) -> Result<(), BrokerError> {
        self.storage.iter_mut().for_each(|storage| storage.mark_recovered());
        Ok(())
    }

    fn locate_failure(&mut self, _: usize, partition: PartitionId, cause: PartitionError) -> BrokerError {
        let error = described("a replica has failed", &cause);
        self.env.say(format_args!("partition {partition} has failed: {cause}"));
        self.storage.iter_mut().zip([cause]).for_each(|(storage, cause)| storage.failures.push((partition, cause)));
        error
    }

    fn make_anew(&mut self, _: usize, keeps_data: bool) -> Result<Vec<PartitionPlan>, BrokerError> {
        let storage = self.storage.as_mut().ok_or_else(|| described("cannot rebuild", "the process has ended"))?;
        storage.rebuild(keeps_data, self.env);
        Ok(storage.plans(self.env))
    }

    fn remove_damaged(&mut self, _: usize) {
        self.storage.iter_mut().for_each(|storage| storage.is_replacement = false);
    }

    fn learn_cluster(&mut self, _: PartitionId, _: u128) {}

    fn dial(&mut self, channel: Channel) {
        self.requests.dials.push(channel);
    }

    fn check_password(&mut self, check: PasswordCheck) {
        self.requests.passwords.push(check);
    }

    fn answer(&mut self, caller: Caller, outcome: Result<Answer, CommandError>) {
        let Caller::Local(number) = caller else { unreachable!("no client opens an admin session") };
        self.requests.answers.insert(number, outcome);
    }
}
