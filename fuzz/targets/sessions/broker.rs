//! One real shard with two partitions, on fake disks and sockets, with a stand-in for its node.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tickspool_core::query::{CatalogQuery, Query};
use tickspool_core::{
    BUILT_IN_DOMAINS, DomainFile, Durability, Expression, PartitionId, Settings, ShardId, StoreLimits, User, Users,
};
use tickspool_journal::{FakeDisk, MemberFile, Options};
use tickspool_shard::{
    FromNode, Login, Network, NewClient, NodeId, NodeLink, Now, PartitionPlan, Shard, ShardConfig, ShardQuery, ToNode,
    UserTable, connect_shards,
};
use tickspool_wire::admin::{ClientAddress, Rights};
use tickspool_wire::control::{Status, StatusCategory};

pub const MILLISECOND: u64 = 1_000_000;
const SEGMENT_BYTES: u32 = 64 << 10;
const TURNS_MAX: usize = 20_000;

/// Both ends of a connection.
#[derive(Default)]
pub struct Pipe {
    pub to_broker: BytesMut,
    pub to_client: BytesMut,
    pub is_closed: bool,
    token: u64,
}

pub type Socket = Rc<RefCell<Pipe>>;

struct Pipes;

impl Network for Pipes {
    type Socket = Socket;

    fn watch(&mut self, socket: &mut Socket, token: u64) -> io::Result<()> {
        socket.borrow_mut().token = token;
        Ok(())
    }

    fn unwatch(&mut self, _: &Socket) {}

    fn read(&mut self, socket: &mut Socket, buffer: &mut BytesMut, limit: usize) -> io::Result<usize> {
        let Pipe { to_broker, is_closed, .. } = &mut *socket.borrow_mut();
        let count = limit.min(to_broker.len());
        buffer.extend_from_slice(&to_broker[..count]);
        to_broker.advance(count);
        if count > 0 || *is_closed { Ok(count) } else { Err(io::ErrorKind::WouldBlock.into()) }
    }

    fn write(&mut self, socket: &mut Socket, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        slices.iter().for_each(|slice| socket.borrow_mut().to_client.extend_from_slice(slice));
        Ok(slices.iter().map(|slice| slice.len()).sum())
    }
}

pub struct Broker {
    shard: Shard<Socket>,
    node_link: NodeLink<Socket>,
    disks: [FakeDisk; 2],
    now: u64,
}

impl Broker {
    pub fn new() -> Self {
        Self::start([FakeDisk::new(0), FakeDisk::new(1)], false, 0)
    }

    /// The connections are lost, and all that was in the journals must be read back.
    pub fn restart(&mut self, is_clean: bool) {
        if is_clean {
            self.node_link.send(FromNode::Stop);
            self.run(2000 * MILLISECOND);
            assert!(self.shard.is_finished(), "the shard does not stop");
        }
        self.disks.iter_mut().for_each(FakeDisk::kill);
        *self = Self::start(self.disks.clone(), true, self.now);
    }

    pub fn connect(&mut self) -> Socket {
        let (socket, address) = (Socket::default(), ClientAddress::Ipc { pid: 1, number: 1 });
        let new_client = NewClient { address, anonymous: Rights::all().into(), certified_user: None, is_beyond: None };
        self.node_link.send(FromNode::Accept(Rc::clone(&socket), new_client));
        socket
    }

    pub fn notify(&mut self, socket: &Socket) {
        let pipe = socket.borrow();
        self.shard.socket_ready(pipe.token, true, true, pipe.is_closed);
    }

    /// Moves the clock with no turn, as a pause of the whole machine does.
    pub fn skip(&mut self, nanos: u64) {
        self.now += nanos;
    }

    /// Takes turns until nothing is due for the rest of this time.
    pub fn run(&mut self, nanos: u64) {
        let end = self.now + nanos;
        for _ in 0..TURNS_MAX {
            if self.turn() {
                continue;
            }
            if self.shard.is_finished() || self.shard.deadline() > end {
                return;
            }
            self.now = self.shard.deadline().max(self.now + 1);
        }
        panic!("the shard never comes to rest");
    }

    /// Returns whether the disk or the node has answered anything.
    pub fn turn(&mut self) -> bool {
        self.node_link.flush();
        self.shard.take_input(&mut Pipes, clocks(self.now));
        self.start_disk_work();
        self.shard.give_output(&mut Pipes, drop);
        self.start_disk_work();
        let mut has_answered = false;
        for (partition, disk) in (0..).map(PartitionId).zip(&mut self.disks) {
            while let Some((id, result)) = disk.complete_any() {
                self.shard.disk_done(partition, id, result);
                has_answered = true;
            }
        }
        while let Some(message) = self.node_link.receive() {
            has_answered |= answer(message).map(|answer| self.node_link.send(answer)).is_some();
        }
        has_answered
    }

    fn start_disk_work(&mut self) {
        while let Some((partition, request)) = self.shard.poll_disk() {
            self.disks[usize::from(partition.0)].submit(request);
        }
    }

    fn start(disks: [FakeDisk; 2], formatted: bool, now: u64) -> Self {
        let (node, segment_bytes) = (NodeId(1), SEGMENT_BYTES);
        let member =
            MemberFile { cluster_id: 1, member_id: 1, incarnation: 2, partition_count: 2, segment_bytes, formatted };
        let plan = |id: u16| PartitionPlan {
            id: PartitionId(id),
            member,
            journal: Options::new(&member, id.into(), 64 * u64::from(segment_bytes), now),
            // So small that messages are read back from the journal.
            limits: StoreLimits { cache_bytes_max: 1 << 10, history_bytes_max: 16 << 10 },
            nodes: vec![node],
            is_replacement: false,
            repair_rate: 1 << 20,
        };
        let config = ShardConfig {
            node,
            has_peers: false,
            shard: ShardId(0),
            shard_count: 1,
            partition_count: 2,
            heartbeat_interval: Duration::from_secs(3),
            queue_keepalive: Duration::from_secs(10),
            seed: now,
        };
        let (links, node_link) = connect_shards(1, 64).pop().unwrap();
        let shard = Shard::new(config, vec![plan(0), plan(1)], links, clocks(now));
        let mut broker = Self { shard, node_link, disks, now };
        broker.submit_settings();
        broker.run(50 * MILLISECOND);
        broker
    }

    /// Does what a node does at its start: it submits its domain files, watches the catalog and passes on the users.
    fn submit_settings(&mut self) {
        let apply = |name: &str| {
            let file = DomainFile::Definition(Box::new(domain(name)));
            CatalogQuery::Apply { name: name.to_owned(), revision: 0, file, is_dry_run: false }
        };
        let domains = BUILT_IN_DOMAINS.into_iter().chain(["tight", "volatile"]).map(apply);
        for query in domains.chain([CatalogQuery::Watch { node: NodeId(1), users_revision: None }]) {
            self.node_link.send(FromNode::Query(0, ShardQuery::Leader(PartitionId::CATALOG, Query::Catalog(query))));
        }
        let user = User { password_hash: String::new(), rights: Rights::all() };
        let users = Users { revision: 1, by_name: [("a".to_owned(), Some(user))].into() };
        self.node_link.send(FromNode::Users(UserTable { users: users.into(), is_confirmed: true }));
    }
}

fn clocks(now: u64) -> Now {
    Now { monotonic: now, wall: now + (1 << 60) }
}

fn answer(message: ToNode) -> Option<FromNode<Socket>> {
    Some(match message {
        ToNode::Failed(partition, error) => panic!("partition {partition} has failed: {error}"),
        ToNode::Answer(_, Err(error)) => panic!("the catalog has refused a domain: {error}"),
        ToNode::DomainWanted(_, Some(open)) => {
            FromNode::DomainFound(open, Err(Status::new(StatusCategory::Refused, -1, "no such domain")))
        }
        ToNode::Command { session, text, .. } => FromNode::CommandDone(session, text),
        ToNode::Authenticate { session, user, .. } => FromNode::Authenticated(
            session,
            (user == "a").then(|| Login { user, password_hash: Some(String::new()) }).ok_or("unknown"),
        ),
        _ => return None,
    })
}

/// The built-in domains, and two whose every limit is within reach.
fn domain(name: &str) -> Settings {
    let built_in = |name| tickspool_core::built_in_domain(name).unwrap();
    let mut settings = match name {
        "tight" => built_in("local.fanout"),
        "volatile" => Settings { durability: None, ..built_in("local.priority") },
        _ => return built_in(name),
    };
    if name == "tight" {
        settings.durability = Some(Durability::Memory);
        settings.dead_letter_queue = Some("bmq://local.priority/q".into());
        settings.apps[1].subscriptions.push(Expression::compile("n > 0").unwrap());
    }
    (settings.queue_limits.messages, settings.domain_limits.bytes) = (6, 2000);
    (settings.ttl_seconds, settings.idle_seconds_max, settings.confirm_timeout_ms) = (5, 2, 1000);
    (settings.attempts_max, settings.producers_max, settings.consumers_max, settings.queues_max) = (2, 2, 2, 2);
    settings.expose_sequence = true;
    settings
}
