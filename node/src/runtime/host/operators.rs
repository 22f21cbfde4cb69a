//! The host's part in serving operators: it passes work to the threads that may block, and their questions to shards.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use tickspool_core::PartitionId;

use super::Broker;
use super::member::State;
use crate::runtime::admin::{Desk, Errand, Passwords, Workers, run_command};
use crate::runtime::error::Describe;
use crate::runtime::{BrokerConfig, BrokerError};
use tickspool_shard::FromNode;
use tickspool_shard::runtime::Doorbells;
use tickspool_shard::sample::{Finding, Inquiry};
use tickspool_shard::{Rights, Secret};

const COMMAND_THREADS: usize = 2;
const COMMANDS_WAITING_MAX: usize = 64;
const PASSWORDS_WAITING_MAX: usize = 1024;
/// Beyond this many, the oldest is forgotten. Its asker gave up long ago.
const INQUIRIES_MAX: usize = 4096;

pub(super) struct Operators {
    pub(super) desk: Desk,
    errands: Receiver<Errand>,
    commands: Workers,
    password_checks: Workers,
    passwords: Arc<Passwords>,
    inquiries: BTreeMap<u64, Sender<Finding>>,
    last_inquiry: u64,
}

/// A member, and one of its shards.
type Seat = (usize, usize);

impl Operators {
    pub(super) fn new(
        config: &BrokerConfig,
        partition_count: u16,
        doorbells: Arc<Doorbells>,
    ) -> Result<Self, BrokerError> {
        let (desk, errands) = Desk::new(config.clone(), partition_count, doorbells);
        Ok(Self {
            desk,
            errands,
            commands: Workers::start("admin", COMMAND_THREADS, COMMANDS_WAITING_MAX).doing("cannot start a thread")?,
            password_checks: Workers::start("passwords", 1, PASSWORDS_WAITING_MAX).doing("cannot start a thread")?,
            passwords: Arc::new(Passwords::new(&config.access)?),
            inquiries: BTreeMap::new(),
            last_inquiry: 0,
        })
    }

    pub(super) fn found(&mut self, inquiry: u64, finding: Finding) {
        if let Some(asker) = self.inquiries.remove(&inquiry) {
            // It may have given up.
            let _ = asker.send(finding);
        }
    }

    /// Returns the answer, if there is one at once.
    pub(super) fn command(
        &self,
        seat: Seat,
        session: u64,
        text: String,
        rights: Arc<Rights>,
    ) -> Option<FromNode<TcpStream>> {
        let desk = self.desk.clone();
        let is_taken = self
            .commands
            .offer(move || answer(&desk, seat, FromNode::CommandDone(session, run_command(&text, &rights, &desk))));
        (!is_taken).then(|| {
            FromNode::CommandDone(session, format!("error: the limit is {COMMANDS_WAITING_MAX} commands waiting"))
        })
    }

    /// Likewise.
    pub(super) fn authenticate(
        &self,
        seat: Seat,
        session: u64,
        user: String,
        password: Secret,
    ) -> Option<FromNode<TcpStream>> {
        if let Some(rights) = self.passwords.recognise(&user, &password.0) {
            return Some(FromNode::Authenticated(session, Ok(rights)));
        }
        let (desk, passwords) = (self.desk.clone(), Arc::clone(&self.passwords));
        let is_taken = self.password_checks.offer(move || {
            let outcome = passwords.verify(&user, &password.0).ok_or("the user or the password is wrong");
            answer(&desk, seat, FromNode::Authenticated(session, outcome));
        });
        (!is_taken)
            .then_some(FromNode::Authenticated(session, Err("the limit is 1,024 passwords waiting to be checked")))
    }
}

fn answer(desk: &Desk, (member, shard): Seat, message: FromNode<TcpStream>) {
    desk.tell_host(move |broker| broker.members[member].shards[shard].link.send(message));
}

impl Broker {
    pub(super) fn run_errands(&mut self) {
        while let Ok(errand) = self.operators.errands.try_recv() {
            errand(self);
        }
    }

    /// Asks the member that leads the partition if it is in this process, and otherwise one whose replica is open.
    pub(in crate::runtime) fn inquire_of_partition(
        &mut self,
        partition: PartitionId,
        inquiry: Inquiry,
    ) -> Receiver<Finding> {
        let leader = self.reports().nth(partition.0.into()).and_then(|report| report.leader);
        let fitness =
            |&index: &usize| (Some(self.members[index].node()) == leader, self.members[index].state == State::Up);
        let member = (0..self.members.len()).max_by_key(fitness).unwrap_or(0);
        self.inquire((member, usize::from(partition.0) % self.members[member].shards.len()), inquiry)
    }

    pub(in crate::runtime) fn sample_shards(&mut self) -> Vec<Receiver<Finding>> {
        let seats = self
            .members
            .iter()
            .enumerate()
            .flat_map(|(index, it)| (0..it.shards.len()).map(move |shard| (index, shard)));
        Vec::from_iter(seats).into_iter().map(|seat| self.inquire(seat, Inquiry::Sample)).collect()
    }

    /// Why it should be sent no clients, if it should not.
    pub(in crate::runtime) fn readiness(&self) -> Result<(), String> {
        match self.reports().position(|report| report.leader.is_none()) {
            _ if self.stopper.requests() > 0 => Err("it is stopping".to_owned()),
            _ if self.members.iter().all(|member| member.state != State::Up) => Err("it is recovering".to_owned()),
            Some(partition) => Err(format!("partition {partition} has no leader")),
            None => Ok(()),
        }
    }

    fn inquire(&mut self, (member, shard): Seat, inquiry: Inquiry) -> Receiver<Finding> {
        let (operators, (sender, receiver)) = (&mut self.operators, mpsc::channel());
        let link = &mut self.members[member].shards[shard].link;
        // A shard that is frozen must not be owed a growing pile of questions.
        if link.overflow_len() < INQUIRIES_MAX {
            operators.last_inquiry += 1;
            operators.inquiries.insert(operators.last_inquiry, sender);
            link.send(FromNode::Inquiry(operators.last_inquiry, inquiry));
        }
        if operators.inquiries.len() > INQUIRIES_MAX {
            operators.inquiries.pop_first();
        }
        receiver
    }
}
