//! Who posts to and reads from which queue.
//!
//! Connections and queues are dealt to each other in turn until both are used. So one producer serves all of 10,000
//! queues, ten consumers share a lone queue, and a hundred of each pair off.

use crate::{Error, Mode, Rate, Workload};

/// What one of several producers posts at a time, at the highest rate.
const BURST_MAX: usize = 64;

/// One producer's messages to one queue, which must stay in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stream {
    /// The connection that posts.
    pub producer: usize,
    /// The queue.
    pub queue: usize,
    /// Which of the queue's streams this is.
    pub(crate) rank: usize,
    /// How many deliveries each message should cause.
    pub(crate) copies: u32,
}

/// One consumer's handle on one queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reader {
    /// The connection that receives, counted over all apps.
    pub consumer: usize,
    /// The queue.
    pub queue: usize,
    /// The app, whose readers share a queue's messages. It is 0 in priority mode; a broadcast listener has none.
    pub app: Option<usize>,
}

/// The streams and readers of a [`Workload`]. Message `n` of a run belongs to stream `n / burst % streams`.
#[derive(Debug, Clone)]
pub struct Topology {
    streams: Vec<Stream>,
    readers: Vec<Reader>,
    producers: usize,
    consumers: usize,
    /// How many messages in a row one stream gets. With fewer, each system call would carry only one or two.
    pub(crate) burst: usize,
}

impl Workload {
    /// Checks every setting, and works out who posts to and reads from which queue.
    pub fn topology(&self) -> Result<Topology, Error> {
        self.fault().map_or_else(|| Ok(Topology::new(self)), |fault| Err(Error::Invalid(fault)))
    }
}

impl Topology {
    fn new(workload: &Workload) -> Self {
        let &Workload { mode, queues, producers, consumers, .. } = workload;
        let apps = if mode == Mode::Fanout { workload.apps.len() } else { 1 };
        let handles = consumers.max(queues);
        let reader = |app: usize, handle: usize| Reader {
            consumer: app * consumers + handle % consumers,
            queue: handle % queues,
            app: (mode != Mode::Broadcast).then_some(app),
        };
        let stream = |index: usize| {
            let queue = index % queues;
            let copies = if mode == Mode::Broadcast { (handles - queue).div_ceil(queues) } else { apps };
            Stream { producer: index % producers, queue, rank: index / queues, copies: copies as u32 }
        };
        Self {
            streams: (0..producers.max(queues)).map(stream).collect(),
            readers: (0..apps).flat_map(|app| (0..handles).map(move |handle| reader(app, handle))).collect(),
            producers,
            consumers: apps * consumers,
            burst: match workload.rate {
                Rate::Max if producers > 1 => (workload.in_flight() / producers).clamp(1, BURST_MAX),
                _ => 1,
            },
        }
    }

    /// Every stream.
    pub fn streams(&self) -> &[Stream] {
        &self.streams
    }

    /// Every reader.
    pub fn readers(&self) -> &[Reader] {
        &self.readers
    }

    /// The number of connections that receive, over all apps.
    pub fn consumers(&self) -> usize {
        self.consumers
    }

    /// Chooses a message's properties. It counts up within each stream, and neighbouring streams are one apart.
    #[inline]
    pub(crate) fn turn(&self, number: u64) -> u64 {
        let (burst, streams) = (self.burst as u64, self.streams.len() as u64);
        number / burst / streams * burst + number % burst + number / burst % streams
    }

    /// The number in the run of the message that `producer` posted after `earlier` others.
    #[inline]
    pub(crate) fn message_number(&self, producer: usize, earlier: u64) -> u64 {
        if self.producers == 1 {
            return earlier;
        }
        let own_streams = (self.streams.len() - producer).div_ceil(self.producers) as u64;
        let (bursts, within) = (earlier / self.burst as u64, earlier % self.burst as u64);
        let stream = producer as u64 + bursts % own_streams * self.producers as u64;
        (bursts / own_streams * self.streams.len() as u64 + stream) * self.burst as u64 + within
    }
}
