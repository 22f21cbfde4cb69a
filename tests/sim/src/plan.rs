//! What a seed sets up: the machine, the queues and the load.
//!
//! Each seed leaves some features and faults out altogether. With all of them on, the loud ones would hide the rest.

use fastrand::Rng;
use tickspool_core::{Durability, Expression, Mode, Retention, Settings, built_in_domain};

use crate::env::{MICROSECOND, MILLISECOND, SECOND};
use crate::faults::{self, ClusterFault, Fault};
use crate::network::NetworkPlan;

pub(crate) const PAYLOAD_BYTES_MIN: usize = 8;
pub(crate) const PAYLOAD_BYTES_MAX: usize = 48 << 10;
/// The app of a fanout queue that declines [`Lane::Odd`].
pub(crate) const CHOOSY_APP: usize = 1;

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) seed: u64,
    pub(crate) members: usize,
    /// Those that may lose their disks, go back to a copy, have wrong clocks or be removed. They are a minority, since no cluster survives more.
    pub(crate) unlucky: Vec<usize>,
    pub(crate) member: MemberPlan,
    pub(crate) network: NetworkPlan,
    pub(crate) queues: Vec<QueuePlan>,
    pub(crate) feeds: Vec<FeedPlan>,
    pub(crate) load: LoadPlan,
    pub(crate) has_named_producer: bool,
    pub(crate) has_operator: bool,
    pub(crate) has_keyed_clients: bool,
    /// Whether the room for deduplication is so small that keys are refused and producers' spans trimmed.
    pub(crate) is_history_cramped: bool,
    /// How long the load and the faults go on.
    pub(crate) storm_length: u64,
    /// Each with its time, in order.
    pub(crate) faults: Vec<(u64, Fault)>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct MemberPlan {
    pub(crate) partitions: u16,
    pub(crate) segment_bytes: u32,
    /// For each partition.
    pub(crate) budget_bytes: u64,
    pub(crate) cache_bytes: u64,
    pub(crate) preallocates: bool,
    pub(crate) write_interval_min: u64,
    pub(crate) overlaps_writes: bool,
    pub(crate) spare_linger: u64,
    pub(crate) ring_slots: usize,
    pub(crate) heartbeat_interval: u64,
    pub(crate) turn_nanos_max: u64,
    pub(crate) disk_nanos_max: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LoadPlan {
    pub(crate) producers: usize,
    /// The longest pause between one producer's bursts.
    pub(crate) pause_max: u64,
    pub(crate) burst_max: usize,
    pub(crate) payload_bytes_max: usize,
    /// One message in this many is [`Lane::Late`], and as many are [`Lane::Odd`].
    pub(crate) rarity: u32,
}

/// The property of a message that subscriptions test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    /// [`Pace::Choosy`] consumers leave it behind, so that it pins a segment.
    Late = 0,
    /// It is poison if its queue has a dead-letter queue, and one app of a fanout queue declines it.
    Odd = 1,
    Usual = 2,
}

/// How a queue's consumers behave until the storm ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    Prompt,
    Slow,
    Choosy,
    Absent,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Quota {
    pub(crate) messages: u64,
    pub(crate) bytes: u64,
    /// Whether it is set on the domain, which has this one queue.
    pub(crate) is_on_domain: bool,
}

/// One queue, in a domain of its own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueuePlan {
    pub(crate) mode: Mode,
    pub(crate) durability: Option<Durability>,
    pub(crate) quota: Option<Quota>,
    /// The queue that takes its poison.
    pub(crate) dead_letters: Option<usize>,
    pub(crate) pace: Pace,
    pub(crate) consumers_per_app: usize,
    /// Its share of the posts.
    pub(crate) weight: u32,
    /// By default longer than any run and far shorter than a wrong clock's error, so only a fault can expire a message.
    pub(crate) ttl_seconds: u64,
}

impl QueuePlan {
    pub(crate) fn new(mode: Mode, durability: Option<Durability>, pace: Pace) -> Self {
        Self {
            mode,
            durability,
            quota: None,
            dead_letters: None,
            pace,
            consumers_per_app: 1,
            weight: 1,
            ttl_seconds: 3600,
        }
    }

    pub(crate) fn apps(&self) -> usize {
        if self.mode == Mode::Fanout { 2 } else { 1 }
    }

    pub(crate) fn settings(&self) -> Settings {
        let model = if self.mode == Mode::Fanout { "local.fanout" } else { "local.priority" };
        let mut settings = built_in_domain(model).expect("the domain is built in");
        (settings.mode, settings.durability) = (self.mode, self.durability);
        // Longer than any run, even with the wall clock's steps.
        settings.deduplication_ms = 3_600_000;
        settings.ttl_seconds = self.ttl_seconds;
        settings.apps.truncate(self.apps());
        if let Some(app) = settings.apps.get_mut(CHOOSY_APP) {
            let text = format!("lane != {}", Lane::Odd as i32);
            app.subscriptions.push(Expression::compile(&text).expect("it is an expression"));
        }
        if let Some(quota) = self.quota {
            let limits = if quota.is_on_domain { &mut settings.domain_limits } else { &mut settings.queue_limits };
            (limits.messages, limits.bytes) = (quota.messages, quota.bytes);
        }
        if let Some(target) = self.dead_letters {
            (settings.attempts_max, settings.dead_letter_queue) = (2, Some(uri(target)));
        }
        settings
    }
}

pub(crate) fn domain_name(queue: usize) -> String {
    format!("sim.d{queue}")
}

pub(crate) fn uri(queue: usize) -> String {
    format!("bmq://{}/q", domain_name(queue))
}

/// One feed, in a domain of its own whose key is `sym`, and the load on it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FeedPlan {
    pub(crate) mode: Mode,
    pub(crate) durability: Option<Durability>,
    pub(crate) retention: Option<Retention>,
    pub(crate) keeps_last_values: bool,
    pub(crate) keys: u8,
    pub(crate) pause_max: u64,
    pub(crate) burst_max: usize,
    pub(crate) payload_bytes_max: usize,
}

impl FeedPlan {
    pub(crate) fn settings(&self) -> Settings {
        let mut settings = QueuePlan::new(self.mode, self.durability, Pace::Prompt).settings();
        settings.apps.iter_mut().for_each(|app| app.subscriptions.clear());
        let (retention, keeps_last_values) = (self.retention, self.keeps_last_values);
        Settings { retention, key: Some("sym".to_owned()), keeps_last_values, ..settings }
    }

    /// Whether no fault can take back a message that was ACKed or read.
    pub(crate) fn is_lossless(&self, members: usize) -> bool {
        self.durability == Some(Durability::Quorum) || (self.durability == Some(Durability::Disk) && members == 1)
    }
}

pub(crate) fn feed_domain_name(feed: usize) -> String {
    format!("sim.f{feed}")
}

pub(crate) fn feed_uri(feed: usize) -> String {
    format!("bmq://{}/q", feed_domain_name(feed))
}

pub(crate) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Plan {
    pub(crate) fn from_seed(seed: u64, members: usize) -> Self {
        let rng = &mut Rng::with_seed(seed);
        // An election takes half a second, so a cluster needs longer to get anywhere.
        let storm_length =
            pick(rng, &[300 * MILLISECOND, SECOND, 3 * SECOND]) + if members > 1 { 2 * SECOND } else { 0 };
        let (producers, bursts) = (rng.usize(1..=3), pick(rng, &[40, 120, 250]));
        let payload_bytes_max = pick(rng, &[200, 4 << 10, 16 << 10, PAYLOAD_BYTES_MAX]);
        let total_bytes = pick(rng, &[1 << 20, 4 << 20, 7 << 20]);
        let load = LoadPlan {
            producers,
            pause_max: 2 * storm_length * producers as u64 / bursts as u64,
            // The cap keeps a run's GUIDs within the history that the smallest budget allows.
            burst_max: (4 * total_bytes / payload_bytes_max / bursts).clamp(1, 16),
            payload_bytes_max,
            rarity: pick(rng, &[8, 30]),
        };
        let network = NetworkPlan {
            buffer_bytes: pick(rng, &[payload_bytes_max, 8 * payload_bytes_max, 256 << 10]),
            delay_max: pick(rng, &[20 * MICROSECOND, 200 * MICROSECOND, MILLISECOND]),
        };
        let (member, queues) = (draw_member(rng), draw_queues(rng, payload_bytes_max));
        let faults = faults::schedule(rng, storm_length, members);
        let mut unlucky = Vec::from_iter(0..members);
        rng.shuffle(&mut unlucky);
        unlucky.truncate((members / 2).max(1));
        let (has_named_producer, is_history_cramped) = (false, false);
        Self {
            seed,
            members,
            unlucky,
            member,
            network,
            queues,
            feeds: Vec::new(),
            load,
            has_named_producer,
            has_operator: false,
            has_keyed_clients: false,
            is_history_cramped,
            storm_length,
            faults,
        }
    }

    /// Adds, for some seeds, the operator, keyed workers and the trials of deduplication that scripted stories do without.
    pub(crate) fn with_extras(self) -> Self {
        let rng = &mut Rng::with_seed(!self.seed);
        let has_named_producer = self.queues[0].durability == Some(Durability::Quorum);
        let (is_history_cramped, has_operator, has_keyed_clients) = (rng.u8(..4) == 0, rng.u8(..4) > 0, rng.bool());
        Self { has_named_producer, is_history_cramped, has_operator, has_keyed_clients, ..self }
    }

    /// Adds feeds, and keeps only the busiest queue. In most seeds that has little load, so that a journal is full only
    /// if retained messages fail to give way.
    pub(crate) fn with_feeds(mut self) -> Self {
        let rng = &mut Rng::with_seed(self.seed.rotate_left(32) ^ 0xfeed);
        self.queues.truncate(1);
        if rng.u8(..4) > 0 {
            self.load = LoadPlan { burst_max: 1, payload_bytes_max: 200, ..self.load };
        }
        let count = rng.usize(1..=3);
        let bytes_each = pick(rng, &[256 << 10, 3 << 20, 10 << 20, 16 << 20]) / count;
        self.feeds = (0..count).map(|_| draw_feed(rng, bytes_each, self.storm_length)).collect();
        self.network.buffer_bytes = self.network.buffer_bytes.max(bytes_each / 128);
        self
    }

    pub(crate) fn has_wrong_clock(&self) -> bool {
        self.faults
            .iter()
            .any(|it| matches!(it.1, Fault::ClockStep(_) | Fault::Cluster(ClusterFault::StartWithClock(_))))
    }

    /// The room that a member proposes for each domain. Cramped members disagree, which the log has to settle.
    pub(crate) fn history_bytes(&self, member: usize) -> u64 {
        if self.is_history_cramped { (6 + member as u64) << 10 } else { self.member.budget_bytes / 8 }
    }

    /// Between members, a buffer as small as a client's may be would carry less than the load.
    pub(crate) fn peer_network(&self) -> NetworkPlan {
        NetworkPlan { buffer_bytes: self.network.buffer_bytes.max(64 << 10), ..self.network }
    }
}

fn draw_member(rng: &mut Rng) -> MemberPlan {
    // A segment must hold the broker's largest entry, which is a little over 256 KiB.
    let segment_bytes = pick(rng, &[288 << 10, 320 << 10, 384 << 10]);
    MemberPlan {
        partitions: pick(rng, &[1, 1, 2, 3]),
        segment_bytes,
        budget_bytes: tickspool_journal::budget_bytes_min(segment_bytes) + pick(rng, &[0, 0, 1 << 20]),
        cache_bytes: pick(rng, &[32 << 10, 256 << 10, 2 << 20]),
        preallocates: rng.u8(..8) == 0,
        write_interval_min: pick(rng, &[0, 0, 500 * MICROSECOND]),
        overlaps_writes: rng.bool(),
        // Without one, a segment that is recycled too early is removed at once, and a power cut shows that.
        spare_linger: pick(rng, &[0, 100 * MILLISECOND, 30 * SECOND]),
        ring_slots: pick(rng, &[1, 4, 1024]),
        heartbeat_interval: pick(rng, &[250 * MILLISECOND, 3 * SECOND]),
        turn_nanos_max: pick(rng, &[10 * MICROSECOND, 200 * MICROSECOND]),
        disk_nanos_max: pick(rng, &[100 * MICROSECOND, MILLISECOND, 4 * MILLISECOND]),
    }
}

fn draw_feed(rng: &mut Rng, total_bytes: usize, storm_length: u64) -> FeedPlan {
    use Durability::{Disk, Memory, Quorum};
    let durability = pick(rng, &[Some(Quorum), Some(Quorum), Some(Quorum), Some(Disk), Some(Memory), None]);
    let modes = [Mode::Broadcast, Mode::Broadcast, Mode::Priority, Mode::Fanout];
    let mode = if durability.is_some() { pick(rng, &modes) } else { Mode::Broadcast };
    let bytes = pick(rng, &[None, None, None, Some(32 << 10), Some(600 << 10)]);
    let seconds = pick(rng, &[None, None, None, Some(1), Some(3600)]);
    let is_retained = durability.is_some() && (mode != Mode::Broadcast || rng.u8(..6) > 0);
    let (bursts, burst_max) = (pick(rng, &[40, 120]), pick(rng, &[4, 12]));
    let payload_bytes_max = (4 * total_bytes / bursts / burst_max).min(PAYLOAD_BYTES_MAX);
    FeedPlan {
        mode,
        durability,
        retention: is_retained.then_some(Retention { seconds, bytes }),
        keeps_last_values: rng.u8(..4) > 0 || (durability.is_some() && !is_retained),
        // The last values of three feeds must fit in an eighth of a journal.
        keys: ((150 << 10) / (payload_bytes_max + 200)).clamp(3, 150) as u8,
        pause_max: 2 * storm_length / bursts as u64,
        burst_max,
        payload_bytes_max,
    }
}

fn draw_queues(rng: &mut Rng, payload_bytes_max: usize) -> Vec<QueuePlan> {
    use Durability::{Disk, Memory, Quorum};
    let draw = |rng: &mut Rng, levels: &[Option<Durability>]| {
        let pace = pick(rng, &[Pace::Prompt, Pace::Slow, Pace::Choosy, Pace::Choosy, Pace::Absent]);
        let queue = QueuePlan::new(pick(rng, &[Mode::Priority, Mode::Fanout]), pick(rng, levels), pace);
        QueuePlan { consumers_per_app: pick(rng, &[1, 1, 2]), ..queue }
    };
    let any_level = [Some(Quorum), Some(Disk), Some(Memory), None];
    // One queue takes most of the load, so that its partition's journal comes round within the run.
    let mut queues = vec![QueuePlan { weight: 12, ..draw(rng, &any_level[..3]) }];
    if rng.bool() {
        queues.push(draw(rng, &any_level));
    }
    if rng.u8(..3) == 0 {
        let bytes = pick(rng, &[1 << 30, 5 * payload_bytes_max as u64]);
        let quota = Quota { messages: rng.u64(1..=20), bytes, is_on_domain: rng.bool() };
        queues.push(QueuePlan { quota: Some(quota), weight: 2, ..draw(rng, &any_level) });
    }
    if rng.u8(..3) == 0 {
        // Queues are made in this order, each on the emptiest partition, so these two share one only if they must.
        let source = QueuePlan::new(Mode::Priority, pick(rng, &any_level[..2]), Pace::Prompt);
        queues.push(QueuePlan { dead_letters: Some(queues.len() + 1), weight: 3, ..source });
        queues.push(QueuePlan { mode: Mode::Priority, weight: 0, ..draw(rng, &any_level[..2]) });
    }
    if rng.u8(..4) == 0 {
        queues.push(QueuePlan::new(Mode::Broadcast, None, Pace::Prompt));
    }
    queues
}
