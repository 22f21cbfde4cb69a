//! A seeded property: whatever numbers a peer sends, the partition does not panic, and passes on no index out of bounds.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use tickspool_core::{
    CatalogRequest, ClientId, ClientRequest, Code, Declaration, Domain, DomainId, Generation, PartitionRequest,
    QueueAddress, Reply, ShardId, StoreLimits, Usage, built_in_domain,
};
use tickspool_journal::{FakeDisk, MemberFile, Options, budget_bytes_min};

use super::membership::Membership;
use super::*;
use crate::peer::message::{LogEntry, RaftKind, RaftMessage, ReplicaId, SnapshotHead, SnapshotPart};

const SEEDS: u64 = 600;
const OWN: NodeId = NodeId(1);
const PEERS: [NodeId; 2] = [NodeId(2), NodeId(3)];
const PARTITIONS: u16 = 2;
const SEGMENT_BYTES: u32 = 288 << 10;

/// The first node's part in the catalog's partition. Each node's replica has the node's number as its id.
struct Rig {
    partition: Partition,
    disk: FakeDisk,
    now: u64,
    random: Rng,
    /// The last that it gave the first peer, while it led.
    generation: Generation,
    refusals: usize,
}

impl Rig {
    fn new(seed: u64) -> Self {
        let member = MemberFile {
            cluster_id: 0,
            member_id: 1,
            incarnation: 1,
            partition_count: PARTITIONS.into(),
            segment_bytes: SEGMENT_BYTES,
            formatted: false,
        };
        let plan = PartitionPlan {
            id: PartitionId::CATALOG,
            member,
            journal: Options::new(&member, 0, budget_bytes_min(SEGMENT_BYTES), seed),
            limits: StoreLimits { cache_bytes_max: 1 << 20, history_bytes_max: 1 << 16 },
            nodes: [&[OWN][..], &PEERS].concat(),
            is_replacement: false,
            repair_rate: 1 << 30,
        };
        let config = ShardConfig {
            node: OWN,
            has_peers: true,
            shard: ShardId(0),
            shard_count: 1,
            partition_count: PARTITIONS,
            heartbeat_interval: Duration::from_secs(3),
            queue_keepalive: Duration::from_secs(60),
            seed,
        };
        let mut partition = Partition::new(plan, config, Now { monotonic: 0, wall: 0 });
        PEERS.iter().for_each(|&node| Lane::ALL.iter().for_each(|&lane| partition.lane_changed(node, lane, true)));
        let (disk, random) = (FakeDisk::new(seed), Rng::with_seed(seed));
        Self { partition, disk, now: 0, random, generation: Generation::default(), refusals: 0 }
    }

    /// One tick. With `peers_agree`, the peers grant every vote and acknowledge every entry.
    fn turn(&mut self, peers_agree: bool) {
        self.now += TICK_NANOS;
        self.partition.begin_turn(Now { monotonic: self.now, wall: self.now });
        self.partition.write_log();
        while let Some(request) = self.partition.poll_disk() {
            let id = request.id;
            self.disk.submit(request);
            self.partition.disk_done(id, self.disk.complete(id));
        }
        self.partition.deliver();
        while let Some(outgoing) = self.partition.poll_output() {
            match outgoing {
                Outgoing::Local(Output::Reply(client, _)) => assert_eq!(client.shard, ShardId(0)),
                Outgoing::Local(Output::Send(partition, _)) => assert!(partition.0 < PARTITIONS),
                Outgoing::Local(Output::Notice(notice)) => {
                    self.refusals += usize::from(notice.code == Code::BadPeerMessage)
                }
                Outgoing::Peer(NodeId(2), PeerMessage::BeginGeneration(generation)) => self.generation = generation,
                Outgoing::Peer(node, PeerMessage::Status(status)) => self.mirror(node, status),
                Outgoing::Peer(node, PeerMessage::Raft(message)) if peers_agree => self.agree(node, message),
                _ => {}
            }
        }
    }

    fn mirror(&mut self, node: NodeId, mut status: Box<Status>) {
        status.replica.iter_mut().for_each(|replica| replica.id = ReplicaId(node.0.into()));
        status.history.iter_mut().for_each(|it| (it.verdict, it.commit_point) = (None, None));
        self.partition.receive(node, Incoming::Message(PeerMessage::Status(status)));
    }

    fn agree(&mut self, node: NodeId, message: RaftMessage) {
        let kind = match message.kind {
            RaftKind::PreVote => RaftKind::PreVoteResponse,
            RaftKind::Vote => RaftKind::VoteResponse,
            RaftKind::Append => RaftKind::AppendResponse,
            RaftKind::Heartbeat => RaftKind::HeartbeatResponse,
            _ => return,
        };
        let (from, to, index) = (message.to, message.from, message.index + message.entries.len() as u64);
        let answer = RaftMessage { kind, from, to, index, commit: 0, commit_term: 0, entries: Vec::new(), ..message };
        self.partition.receive(node, Incoming::Message(PeerMessage::Raft(answer)));
    }

    /// Mostly near `usual`, and now and then at the end of some range.
    fn number(&mut self, usual: u64) -> u64 {
        match self.random.u8(..12) {
            0 => u64::MAX >> self.random.choice([0, 1, 8, 9, 32, 48]).unwrap(),
            1 => self.random.u64(..3),
            2..6 => usual.saturating_add_signed(self.random.i64(-2..3)),
            _ => usual,
        }
    }

    fn any_message(&mut self) -> PeerMessage {
        let consensus = self.partition.replica().map(Replica::consensus);
        let (term, last) = consensus.map_or((1, 1), |it| (it.term(), it.last_index()));
        let client = ClientId { shard: ShardId(self.number(0) as u16), ..ClientId::default() };
        let (partition, number) = (PartitionId(self.number(0) as u16), self.number(1));
        let settings = built_in_domain("local.priority").unwrap();
        let domain = Domain { id: DomainId(number as u32), revision: self.number(1), name: "d".into(), settings };
        let address = QueueAddress { partition, queue: QueueId(self.number(1)) };
        let declaration = Arc::new(Declaration { address, name: "q".into(), domain: domain.into() });
        let generation = self.generation;
        let to_leader = |request| PeerMessage::Request(generation, Request::Partition(request));
        match self.random.u8(..20) {
            0 => PeerMessage::BeginGeneration(Generation(0)),
            1 => PeerMessage::Reply(client, Reply::Pushes(Bytes::new())),
            2 => PeerMessage::Reply(client, Reply::Settled(number as usize)),
            3 => PeerMessage::Keepalive { silent_ticks: number },
            4 => PeerMessage::Request(generation, Request::Client(client, ClientRequest::Credit(number as usize))),
            5 => to_leader(PartitionRequest::Catalog(CatalogRequest::Greet(partition))),
            6 => to_leader(PartitionRequest::Declare(declaration)),
            7 => {
                let usage = Usage { messages: number, bytes: self.number(1) };
                to_leader(PartitionRequest::Usage { from: partition, domain: DomainId(1), usage, has_refused: true })
            }
            8 => PeerMessage::Snapshot(Generation(1), SnapshotPart::End),
            9 => PeerMessage::Snapshot(Generation(1), SnapshotPart::Begin(self.any_snapshot(term, last))),
            10 => PeerMessage::SnapshotAnswer(Generation(number), SnapshotAnswer::Received(self.number(1))),
            _ => PeerMessage::Raft(self.any_raft_message(term, last)),
        }
    }

    fn any_snapshot(&mut self, term: u64, last: u64) -> SnapshotHead {
        SnapshotHead {
            retained_bytes: 0,
            to: ReplicaId(1),
            leader_term: self.number(term),
            index: self.number(last + 1),
            term: self.number(term),
            membership: Membership::of_voters(1, (1..=3).map(|id| (NodeId(id), ReplicaId(id.into())))).encode(),
            checksums: Bytes::new(),
            is_committed: self.random.bool(),
            live_bytes: self.number(0),
            checkpoint_bytes: self.number(0),
        }
    }

    fn any_raft_message(&mut self, term: u64, last: u64) -> RaftMessage {
        use RaftKind::*;
        let kinds = [
            Append,
            Append,
            AppendResponse,
            Heartbeat,
            HeartbeatResponse,
            PreVote,
            PreVoteResponse,
            Vote,
            VoteResponse,
            TimeoutNow,
        ];
        let kind = self.random.choice(kinds).unwrap();
        let count = if kind == Append { self.random.usize(..3) } else { 0 };
        let mut entry =
            || LogEntry { term: self.number(term), kind: 0, version: 1, time: self.number(0), data: Bytes::new() };
        RaftMessage {
            entries: (0..count).map(|_| entry()).collect(),
            kind,
            from: ReplicaId(2),
            to: ReplicaId(1),
            term: self.number(term),
            log_term: self.number(term),
            log_checksum: None,
            index: self.number(last),
            commit: self.number(last.saturating_sub(2)),
            commit_term: self.number(term),
            reject: self.random.bool(),
            reject_hint: self.number(last),
            context: Bytes::new(),
        }
    }
}

#[test]
fn no_number_from_a_peer_panics_a_partition_or_leaves_it_out_of_bounds() {
    let mut refusals = 0;
    for seed in 0..SEEDS {
        let mut rig = Rig::new(seed);
        (0..40).for_each(|_| rig.turn(true));
        assert!(rig.partition.replica().is_some_and(Replica::is_leading), "seed {seed}");
        for _ in 0..100 {
            let message = rig.any_message();
            rig.partition.receive(PEERS[0], Incoming::Message(message));
            rig.turn(seed % 2 == 0);
        }
        refusals += rig.refusals;
    }
    assert!(refusals as u64 > SEEDS, "only {refusals} refusals were logged");
}
