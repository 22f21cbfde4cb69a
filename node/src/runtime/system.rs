//! The node's [`System`] on a real machine.

use std::collections::HashMap;
use std::io;
use std::sync::mpsc::Sender;

use tickspool_core::{NodeId, Notice, PartitionId};
use tickspool_offline::{DataDirectory, DirectoryError};
use tickspool_shard::{Channel, PartitionError, PartitionPlan};
use tickspool_wire::admin::{Answer, CommandError};

use super::handle::{LogSink, NodeHandle};
use super::passwords::PasswordChecker;
use super::peers::PeerNetwork;
use super::threads::plan_replicas;
use super::workers::Workers;
use crate::config::BrokerConfig;
use crate::error::BrokerError;
use crate::node::{Caller, DirectoryState, PasswordCheck, SessionId, System};
use crate::text::{self, Style};

const RENDER_THREADS: usize = 2;
const ANSWERS_WAITING_MAX: usize = 256;

type Outcome = Result<Answer, CommandError>;

pub(super) struct Machine {
    pub(super) config: BrokerConfig,
    /// Every node that the process was told of.
    nodes: Vec<NodeId>,
    pub(super) directories: Vec<DataDirectory>,
    /// The connections to other nodes. A broker without peers has none.
    pub(super) peers: Option<PeerNetwork>,
    /// The threads that wait for a command's outcome, by the command's number.
    pub(super) callers: HashMap<u64, Sender<Outcome>>,
    pub(super) node: NodeHandle,
    log: LogSink,
    pub(super) passwords: PasswordChecker,
    /// An answer can have a hundred thousand rows, which the node thread must not stop for.
    renderers: Workers<(SessionId, Style, Outcome)>,
}

impl Machine {
    pub(super) fn new(config: BrokerConfig, nodes: Vec<NodeId>, node: NodeHandle, log: LogSink) -> io::Result<Self> {
        let (passwords, handle) = (PasswordChecker::start(node.clone())?, node.clone());
        let renderers = Workers::start("admin", RENDER_THREADS, ANSWERS_WAITING_MAX, move |job| reply(&handle, job))?;
        Ok(Self {
            config,
            nodes,
            directories: Vec::new(),
            peers: None,
            callers: HashMap::new(),
            node,
            log,
            passwords,
            renderers,
        })
    }
}

fn reply(node: &NodeHandle, (session, style, outcome): (SessionId, Style, Outcome)) {
    let text = text::reply(outcome, style);
    node.tell(move |node| node.finish_command(session, text));
}

impl System for Machine {
    fn log(&mut self, notice: Notice) {
        (self.log)(notice);
    }

    fn wake(&mut self, member: usize, shard: usize) {
        self.node.doorbells.of(self.directories[member].node())[shard].ring();
    }

    fn directory_state(&mut self, member: usize) -> DirectoryState {
        match &self.directories[member] {
            directory if !directory.has_lost_member_file() => DirectoryState::Present,
            directory if directory.is_empty() => DirectoryState::Empty,
            _ => DirectoryState::Missing,
        }
    }

    fn mark_formatted(&mut self, member: usize) -> Result<(), BrokerError> {
        Ok(self.directories[member].mark_formatted()?)
    }

    fn locate_failure(&mut self, member: usize, partition: PartitionId, cause: PartitionError) -> BrokerError {
        DirectoryError::Partition { directory: self.directories[member].partition_path(partition), cause }.into()
    }

    fn make_anew(&mut self, member: usize, keeps_data: bool) -> Result<Vec<PartitionPlan>, BrokerError> {
        let directory = &mut self.directories[member];
        directory.has_diverged |= keeps_data;
        directory.make_anew(&*self.log)?;
        plan_replicas(directory, &self.nodes, &self.config)
    }

    fn remove_damaged(&mut self, member: usize) {
        self.directories[member].remove_damaged();
    }

    fn learn_cluster(&mut self, partition: PartitionId, cluster: u128) {
        self.peers.iter().for_each(|peers| peers.learn_cluster(partition, cluster));
    }

    fn dial(&mut self, channel: Channel) {
        self.peers.as_ref().expect("only a node of a cluster dials").dial(channel);
    }

    fn check_password(&mut self, check: PasswordCheck) {
        self.passwords.check(check, &self.node);
    }

    fn answer(&mut self, caller: Caller, outcome: Outcome) {
        match caller {
            // The command has run, so its answer is not dropped when the threads are busy.
            Caller::Session(session, style) => {
                if let Err(job) = self.renderers.offer((session, style, outcome)) {
                    reply(&self.node, job);
                }
            }
            Caller::Local(number) => {
                if let Some(caller) = self.callers.remove(&number) {
                    // The thread that asked may have stopped waiting.
                    let _ = caller.send(outcome);
                }
            }
        }
    }
}
