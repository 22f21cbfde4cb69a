//! A node's turn: hear from its shards, move its commands on, and take the next step of a start or a stop.

mod dialler;
mod health;
mod members;
mod system;
mod tasks;
mod throttle;

use std::rc::Rc;

use tickspool_core::{Code, NodeId, Notice, PartitionId};
use tickspool_shard::{Channel, FromNode, Login, NewClient, Report, ToNode, UserTable};
use tickspool_wire::admin::{Answer, Command, CommandError, Standing};

pub use self::dialler::DialFailure;
use self::dialler::Dialler;
use self::health::Health;
pub use self::members::MemberSetup;
use self::members::{Members, State};
pub use self::system::{Caller, DirectoryState, PasswordCheck, SessionId, System};
use self::tasks::{Finished, Tasks, WRONG_PASSWORD, operator};
use self::throttle::Throttle;
use crate::commands::{Cluster, Recipient};
use crate::config::NodeConfig;
use crate::domain_files::{DomainFiles, DomainFolder};
use crate::error::BrokerError;
use crate::text;

/// How soon to try again when a ring is full.
const RETRY_NANOS: u64 = 10_000_000;
const CHECK_NANOS: u64 = 1_000_000_000;
/// A shard that is frozen must not be owed a growing pile of queries. Beyond this many, their askers time out.
const UNSENT_QUERIES_MAX: usize = 65_536;

/// A graceful stop goes through `Draining`, `Retiring` and `Stopping`, in that order.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Starting,
    Serving,
    /// Consumers have until this time to confirm what they hold.
    Draining {
        until: u64,
    },
    /// Each leader commits what it has decided and hands over, while sessions and followers are still there.
    Retiring,
    Stopping,
}

/// One process's work, apart from its shards'.
///
/// Tell it what has happened, and then call [`turn`](Self::turn). Come back at the [`deadline`](Self::deadline), or as
/// soon as it [has mail](Self::has_mail), until it [is finished](Self::is_finished).
pub struct Node<Socket> {
    phase: Phase,
    /// The shards that have yet to answer for the phase.
    awaited: usize,
    /// The shards whose threads have not ended.
    running: usize,
    stop_requests: usize,
    members: Members<Socket>,
    health: Health,
    dialler: Dialler,
    cluster: Rc<Cluster>,
    tasks: Tasks,
    throttle: Throttle,
    notices: Vec<Notice>,
    clients_accepted: usize,
    check_due: u64,
    now: u64,
}

impl<Socket> Node<Socket> {
    /// Takes over members whose shards have begun to recover. Without a folder, it has the built-in domains.
    pub fn new(config: NodeConfig, members: Vec<MemberSetup<Socket>>, folder: Option<Box<dyn DomainFolder>>) -> Self {
        let mut members = Members::new(members, config.local_members);
        let (reader, partition_count, running) =
            (members.file_reader(), members.reports().len() as u16, members.links().count());
        let dialler = Dialler::new(reader.node, &config.peers, partition_count);
        let cluster = Rc::new(Cluster::new(config, DomainFiles(folder), reader, partition_count, running));
        Self {
            phase: Phase::Starting,
            awaited: 0,
            running,
            stop_requests: 0,
            members,
            health: Health::default(),
            dialler,
            tasks: Tasks::new(Rc::clone(&cluster)),
            cluster,
            throttle: Throttle::default(),
            notices: Vec::new(),
            clients_accepted: 0,
            check_due: 0,
            now: 0,
        }
    }

    /// Whether the node's members have recovered and it is not stopping. Only then does it take clients.
    pub fn is_serving(&self) -> bool {
        self.phase == Phase::Serving
    }

    /// Whether every shard has ended. [`take_failure`](Self::take_failure) then says if that was for a fault.
    pub fn is_finished(&self) -> bool {
        self.running == 0 && !self.has_mail()
    }

    /// The fault that has stopped the node, if there is one.
    pub fn take_failure(&mut self) -> Option<BrokerError> {
        self.members.failure.take()
    }

    /// For each partition, how this node sees its group.
    pub fn reports(&self) -> Vec<&Report> {
        self.members.reports()
    }

    /// The users, as far as this node knows them.
    pub fn users(&self) -> UserTable {
        self.cluster.exchange().users.clone()
    }

    /// Says whether the node is ready for clients.
    ///
    /// # Errors
    /// The reason why it is not.
    pub fn readiness(&self) -> Result<(), String> {
        match self.reports().iter().position(|report| report.leader.is_none()) {
            _ if self.stop_requests > 0 => Err("it is stopping".to_owned()),
            _ if self.members.all.iter().all(|member| member.state != State::Up) => Err("it is recovering".to_owned()),
            Some(partition) => Err(format!("partition {partition} has no leader")),
            None => Ok(()),
        }
    }

    /// Gives a new client to a shard. Members take clients in proportion to the partitions that they lead, which spares
    /// most messages a hop.
    pub fn accept(&mut self, socket: Socket, new_client: NewClient) {
        self.clients_accepted += 1;
        let first = &self.members.all[0];
        let partition = self.clients_accepted / first.links.len() % first.reports.len();
        let links = &mut self.members.best_for(PartitionId(partition as u16)).links;
        let shard = self.clients_accepted % links.len();
        links[shard].send(FromNode::Accept(socket, new_client));
    }

    /// Takes a connection that another node has made, and that has passed the handshake.
    pub fn peer_connected(&mut self, channel: Channel, socket: Socket) {
        self.members.all[0].link_for(channel.partition).send(FromNode::Peer(channel, socket));
    }

    /// Takes the outcome of [`System::dial`].
    pub fn dialled(&mut self, channel: Channel, outcome: Result<Socket, DialFailure>, now: u64) {
        self.dialler.finished(channel, outcome.as_ref().err(), now);
        match outcome {
            Ok(socket) => self.peer_connected(channel, socket),
            Err(failure) => self.warn(Code::PeerUnreachable, failure.reason),
        }
    }

    /// Takes the outcome of [`System::check_password`], or why the password was not checked.
    pub fn password_checked(&mut self, check: PasswordCheck, is_right: Result<bool, &'static str>) {
        let PasswordCheck { session, user, password_hash, is_known, .. } = check;
        let outcome = is_right.and_then(|is_right| {
            (is_right && is_known).then_some(Login { user, password_hash: Some(password_hash) }).ok_or(WRONG_PASSWORD)
        });
        self.tell(session, FromNode::Authenticated(session.number, outcome));
    }

    /// Starts a command with every right. Its outcome goes to [`System::answer`] with this number.
    pub fn submit(&mut self, number: u64, command: Command) {
        self.run_command(Caller::Local(number), None, command);
    }

    /// Sends a session the text of its command's outcome.
    pub fn finish_command(&mut self, session: SessionId, text: String) {
        self.tell(session, FromNode::CommandDone(session.number, text));
    }

    /// Logs a warning, unless it logged the same a moment ago.
    pub fn warn(&mut self, code: Code, text: String) {
        self.notices.extend(self.throttle.admit(Notice::warning(code, text), self.now));
    }

    /// Begins a graceful stop. A second call ends the wait for consumers.
    pub fn stop(&mut self) {
        self.stop_requests += 1;
    }

    /// Stops the process for a fault outside its shards.
    pub fn fail(&mut self, error: BrokerError) {
        self.members.fail(error);
    }

    /// A shard's thread has ended. If it failed, call [`fail`](Self::fail) too.
    pub fn shard_ended(&mut self) {
        self.running -= 1;
    }

    /// Does all that is due. `now` is in monotonic nanoseconds.
    pub fn turn(&mut self, now: u64, system: &mut impl System) {
        self.now = now;
        for member in 0..self.members.all.len() {
            for shard in 0..self.members.all[member].links.len() {
                // Only what is there now, or a busy shard could keep this turn going for ever.
                for _ in 0..self.members.all[member].links[shard].inbound_len() {
                    let Some(message) = self.members.all[member].links[shard].receive() else { break };
                    self.hear(|number| SessionId { member, shard, number }, message, system);
                }
            }
        }
        if self.next_check().is_some_and(|due| due <= now) {
            self.check_due = now + CHECK_NANOS;
            self.members.check(now, system);
            self.notices.extend(self.health.check(&self.members.reports()));
        }
        while self.advance_phase() {}
        while let Some(channel) = self.dials().then(|| self.dialler.poll(now)).flatten() {
            system.dial(channel);
        }
        self.run_tasks(system);
        self.notices.drain(..).for_each(|notice| system.log(notice));
        for (index, member) in self.members.all.iter_mut().enumerate() {
            let sent_to = member.links.iter_mut().enumerate().filter_map(|(shard, link)| link.flush().then_some(shard));
            sent_to.for_each(|shard| system.wake(index, shard));
        }
    }

    /// When the next turn is due, if nothing happens first.
    pub fn deadline(&self) -> u64 {
        let has_overflow = self.members.all.iter().flat_map(|member| &member.links).any(|link| link.overflow_len() > 0);
        let deadlines = [
            has_overflow.then_some(self.now + RETRY_NANOS),
            self.next_check(),
            self.dialler.deadline().filter(|_| self.dials()),
            if let Phase::Draining { until } = self.phase { Some(until) } else { None },
        ];
        deadlines.into_iter().flatten().fold(self.cluster.exchange().wake_at, u64::min)
    }

    /// Whether a shard has sent something that the node has yet to read.
    pub fn has_mail(&self) -> bool {
        self.members.all.iter().flat_map(|member| &member.links).any(|link| link.inbound_len() > 0)
    }

    /// A lone broker has no other replica to judge, or to rebuild from.
    fn next_check(&self) -> Option<u64> {
        (self.cluster.config().is_replicated() && self.dials()).then_some(self.check_due)
    }

    /// A node that is stopping still needs its peers, to hand over to.
    fn dials(&self) -> bool {
        !matches!(self.phase, Phase::Starting | Phase::Stopping)
    }

    fn tell(&mut self, session: SessionId, message: FromNode<Socket>) {
        self.members.all[session.member].links[session.shard].send(message);
    }

    fn hear(&mut self, session: impl Fn(u64) -> SessionId, message: ToNode, system: &mut impl System) {
        let member = session(0).member;
        match message {
            ToNode::Notice(notice) => system.log(notice),
            ToNode::Report(partition, report) => {
                report.cluster.into_iter().for_each(|cluster| system.learn_cluster(partition, cluster));
                self.members.all[member].reports[usize::from(partition.0)] = report;
            }
            ToNode::Answer(number, result) => self.cluster.answered(number, result),
            ToNode::Command { session: number, text, is_typed, login } => match text::parse(&text, is_typed) {
                (style, Ok(Some(command))) => self.run_command(Caller::Session(session(number), style), login, command),
                (style, outcome) => {
                    system.answer(Caller::Session(session(number), style), outcome.map(|_| Answer::Done))
                }
            },
            ToNode::Authenticate { session: number, user, password } => {
                self.tasks.log_in(session(number), user, password)
            }
            ToNode::DomainWanted(name, open) => {
                self.tasks.find_domain(name, open.map(|(number, handle)| (session(number), handle)))
            }
            ToNode::PeerLost(channel, cause) => {
                self.dialler.lost(channel);
                self.warn(Code::PeerLost, format!("a connection to node {} has ended: {cause}", channel.node));
            }
            ToNode::Ready => self.members.shard_ready(member, system),
            ToNode::Failed(partition, cause) => self.members.replica_failed(member, partition, cause, system),
            ToNode::ReplicasClosed => self.members.replicas_closed(member, self.now, system),
            ToNode::Drained if matches!(self.phase, Phase::Draining { .. }) => self.awaited -= 1,
            ToNode::Retired if self.phase == Phase::Retiring => self.awaited -= 1,
            ToNode::Drained | ToNode::Retired | ToNode::Stopped => {}
        }
    }

    /// Enters the next phase of a start or a stop, if that is due. Returns whether the phase has changed.
    fn advance_phase(&mut self) -> bool {
        let (config, has_failed) = (self.cluster.config(), self.members.failure.is_some());
        let (patience, is_replicated) = (config.shutdown_timeout, config.is_replicated());
        let is_drained = |until| self.awaited == 0 || self.now >= until || has_failed || self.stop_requests > 1;
        let has_lost_shard = self.running < self.members.all.iter().map(|member| member.links.len()).sum();
        match self.phase {
            Phase::Starting if has_failed || self.stop_requests > 0 => self.enter(Phase::Stopping, || FromNode::Stop),
            Phase::Starting if self.members.have_started() => {
                self.members.check_one_cluster();
                if self.members.failure.is_none() {
                    (self.phase, self.check_due) = (Phase::Serving, self.now + CHECK_NANOS);
                    self.tasks.follow_catalog(self.now);
                }
            }
            Phase::Serving if has_failed || (self.stop_requests > 0 && patience.is_zero()) => {
                self.phase = Phase::Draining { until: 0 }
            }
            Phase::Serving if self.stop_requests > 0 => {
                let text =
                    format!("consumers have up to {patience:?} to confirm what they hold, or until a second signal");
                self.notices.push(Notice::info(Code::Stopping, text));
                self.enter(Phase::Draining { until: self.now + patience.as_nanos() as u64 }, || FromNode::Drain);
            }
            Phase::Draining { until } if is_drained(until) && is_replicated => {
                self.enter(Phase::Retiring, || FromNode::Retire)
            }
            Phase::Draining { until } if is_drained(until) => self.enter(Phase::Stopping, || FromNode::Stop),
            Phase::Retiring if self.awaited == 0 || has_lost_shard => self.enter(Phase::Stopping, || FromNode::Stop),
            _ => return false,
        }
        true
    }

    /// Enters a phase, and sends every shard the message that it must answer before the phase ends.
    fn enter(&mut self, phase: Phase, message: impl Fn() -> FromNode<Socket>) {
        (self.phase, self.awaited) = (phase, self.members.links().count());
        if matches!(phase, Phase::Retiring | Phase::Stopping) {
            self.members.all.iter_mut().for_each(|member| member.state = State::Stopping);
        }
        self.members.tell_all(message);
    }

    fn run_command(&mut self, caller: Caller, login: Option<Login>, command: Command) {
        let is_allowed = operator(&self.cluster, caller, login.as_ref()).require_all();
        let outcome = match command {
            Command::ClusterStatus => {
                let own = Vec::from_iter(self.members.all.iter().map(|member| member.node));
                is_allowed.map(|()| Answer::Cluster(self.health.status(&self.members.reports(), &own)))
            }
            Command::ChangeMembership { node, is_member } => {
                is_allowed.and_then(|()| self.change_membership(node, is_member, login.is_some()))
            }
            command => return self.tasks.run_command(caller, login, command),
        };
        self.tasks.finish(Finished::Command(caller, outcome));
    }

    /// Asks for a change of membership, and says if it is still pending. Each partition makes the change separately, so
    /// the caller repeats the command until all have made it.
    fn change_membership(&mut self, node: NodeId, is_member: bool, is_user: bool) -> Result<Answer, CommandError> {
        let refuse = |reason: String| Err(CommandError::Invalid(reason));
        if !self.cluster.config().is_replicated() {
            return refuse(
                "this broker has no peers; start it with --node-id, --peer and --cluster-secret-file".to_owned(),
            );
        } else if node.0 == 0 {
            return refuse("a node's id is from 1 to 65535".to_owned());
        } else if !is_member && self.members.all.iter().all(|member| member.node == node) {
            return refuse(format!("node {node} would not hear the end of its own removal; ask another node"));
        }
        let reason = match is_user && !self.cluster.exchange().users.is_confirmed {
            true => Some("this node has not heard from the leader of partition 0 since it started".to_owned()),
            false => self.members.change_membership(node, is_member),
        };
        Ok(reason.map_or(Answer::Done, |reason| Answer::Pending { reason }))
    }

    fn run_tasks(&mut self, system: &mut impl System) {
        {
            let (mut exchange, members) = (self.cluster.exchange(), &self.members);
            let replicas = members.reports()[0].nodes.iter().filter(|_| self.cluster.config().local_members.is_none());
            let peers = replicas.filter(|it| {
                it.node != members.all[0].node && (it.last_entry.is_some() || it.standing != Standing::Outsider)
            });
            exchange.peers = peers.map(|it| (it.node, it.last_entry.is_some())).collect();
            (exchange.now, exchange.reader) = (self.now, members.file_reader());
        }
        let finished = self.tasks.poll();
        self.send_queries();
        for finished in finished {
            match finished {
                Finished::Command(caller, outcome) => system.answer(caller, outcome),
                Finished::Open(Some((session, handle)), outcome) => {
                    self.tell(session, FromNode::DomainFound((session.number, handle), outcome))
                }
                Finished::Open(None, _) => {}
                Finished::Password(check) => system.check_password(check),
                Finished::Login(session, outcome) => {
                    self.tell(session, FromNode::Authenticated(session.number, outcome))
                }
            }
        }
    }

    fn send_queries(&mut self) {
        let mut exchange = self.cluster.exchange();
        if std::mem::take(&mut exchange.has_new_users) {
            self.members.tell_all(|| FromNode::Users(exchange.users.clone()));
        }
        for (number, recipient, query) in exchange.queries.drain(..) {
            let link = match recipient {
                Recipient::Partition(partition) => Some(self.members.best_for(partition).link_for(partition)),
                Recipient::Shard(shard) => self.members.links().nth(shard),
            };
            if let Some(link) = link.filter(|link| link.overflow_len() < UNSENT_QUERIES_MAX) {
                link.send(FromNode::Query(number, query));
            }
        }
        self.notices.append(&mut exchange.notices);
    }
}
