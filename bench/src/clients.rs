//! The target for a broker: one real client for each producer and consumer, all polled from one thread.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use tickspool_client::{
    self as client, Compression, Config, Delivery, Event, PollClient, Post, Queue, QueueOptions, Subscription,
};

use crate::error::cannot;
use crate::{
    Control, Counts, Error, LocalBroker, LocalCluster, Mode, PropertyPlan, Target, Topology, Tracker, Transport,
    Workload, Yielder, host, payload,
};

/// Up to here, reading every socket on every turn is quicker than asking which to read.
const WITHOUT_EPOLL_MAX: usize = 4;
/// How often a connection with nothing to do runs its timers, which send its heartbeats.
const TIMER_INTERVAL_NS: u64 = 250_000_000;
/// If more sockets are ready, epoll gives the others their turn next time.
const EVENTS_MAX: usize = 256;
const SETUP_PAUSE: Duration = Duration::from_millis(5);

#[derive(Debug)]
struct Connection {
    client: PollClient,
    /// For a consumer, the topology's reader for each of the client's queues.
    readers: Vec<usize>,
    is_listed: bool,
    /// A broadcast listener has nothing to confirm.
    confirms: bool,
    unconfirmed: Vec<Delivery>,
    confirms_due_ns: u64,
}

/// Connections to a Tickspool or BlazingMQ broker, with a workload's queues open.
#[derive(Debug)]
pub struct Clients {
    /// The producers, then the consumers.
    connections: Vec<Connection>,
    producers: usize,
    streams: Vec<(usize, Queue)>,
    /// The consumers' queues, each with the index of its connection.
    read_queues: Vec<(usize, Queue)>,
    topology: Topology,
    transport: Transport,
    compression: Compression,
    properties: Arc<PropertyPlan>,
    has_deduplication_keys: bool,
    /// It watches the TCP sockets. Over shared memory it is empty, and a wait on it is only a pause.
    epoll: OwnedFd,
    /// The connections that are known to have work for the next turn.
    listed: Vec<usize>,
    timers_due_ns: u64,
    server_processes: Vec<u32>,
}

impl Clients {
    /// A consumer confirms at most this often, as a write of its own for each would delay the messages behind it.
    pub const CONFIRM_INTERVAL_NS: u64 = 250_000;

    /// Connects, and opens queues in `domain` under names that no earlier run has used.
    pub fn connect(config: Config, domain: &str, workload: &Workload, control: &Control) -> Result<Self, Error> {
        Self::connect_with(config, domain, workload, control, |_, _| Ok(()))
    }

    fn connect_with(
        config: Config,
        domain: &str,
        workload: &Workload,
        control: &Control,
        mut prepare: impl FnMut(usize, &mut PollClient) -> Result<(), client::Error>,
    ) -> Result<Self, Error> {
        let topology = workload.topology()?;
        let count = workload.producers + topology.consumers();
        host::raise_descriptor_limit();
        let mut clients = Self {
            connections: Vec::with_capacity(count),
            producers: workload.producers,
            streams: Vec::new(),
            read_queues: Vec::new(),
            topology: topology.clone(),
            transport: workload.transport,
            compression: workload.compression,
            properties: workload.properties.clone(),
            has_deduplication_keys: workload.has_deduplication_keys,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(cannot("create an epoll instance"))?,
            listed: Vec::with_capacity(count),
            timers_due_ns: 0,
            server_processes: Vec::new(),
        };
        let config = config.reconnect(false).request_timeout(workload.timeout.max(Duration::from_secs(60)));
        for index in 0..count {
            control.check()?;
            let mut client = PollClient::connect(config.clone().close_timeout(workload.timeout))?;
            prepare(index, &mut client)?;
            clients.add(client, workload.mode)?;
        }

        let prefix = format!("bmq://{domain}/bench-{:08x}", fastrand::u32(..));
        let subscription = workload.properties.expression().map_or_else(Subscription::all, Subscription::matching);
        let subscription = with_wide_window(subscription, workload);
        for (index, reader) in topology.readers().iter().enumerate() {
            let app = reader.app.filter(|_| workload.mode == Mode::Fanout);
            let query = app.map(|app| format!("?id={}", workload.apps[app])).unwrap_or_default();
            let Connection { client, readers, .. } = &mut clients.connections[workload.producers + reader.consumer];
            let options = QueueOptions::reader().subscribe(subscription.clone());
            let queue = client.start_open(format!("{prefix}-{}{query}", reader.queue), options)?;
            readers.resize(readers.len().max(queue.index() + 1), 0);
            readers[queue.index()] = index;
            clients.read_queues.push((workload.producers + reader.consumer, queue));
        }
        for stream in topology.streams() {
            let client = &mut clients.connections[stream.producer].client;
            let queue = client.start_open(format!("{prefix}-{}", stream.queue), QueueOptions::writer())?;
            clients.streams.push((stream.producer, queue));
        }
        clients.await_opens(topology.readers().len() + topology.streams().len(), control)?;
        // The broker itself refuses to mix up fanout with another mode, since only its readers name an app.
        let (producer, queue) = clients.streams[0];
        if clients.connections[producer].client.is_broadcast(queue) != Some(workload.mode == Mode::Broadcast) {
            return Err(Error::OtherMode { domain: domain.to_owned(), mode: workload.mode.name() });
        }
        Ok(clients)
    }

    /// Connects to a broker that was started for this workload. The run then reports that broker's CPU time.
    pub fn connect_local(broker: &LocalBroker, workload: &Workload, control: &Control) -> Result<Self, Error> {
        Self::connect_prepared(broker, workload, control, |_, _| Ok(()))
    }

    /// Like [`Self::connect_local`], but each new connection goes through `prepare` before it opens a queue.
    /// They are numbered from 0, the producers first.
    pub fn connect_prepared(
        broker: &LocalBroker,
        workload: &Workload,
        control: &Control,
        prepare: impl FnMut(usize, &mut PollClient) -> Result<(), client::Error>,
    ) -> Result<Self, Error> {
        let clients = Self::connect_with(broker.client_config(), LocalBroker::DOMAIN, workload, control, prepare)?;
        Ok(Self { server_processes: vec![broker.process_id()], ..clients })
    }

    /// Connects to the first node of a cluster. The CPU time is that of all its nodes.
    pub fn connect_cluster(cluster: &LocalCluster, workload: &Workload, control: &Control) -> Result<Self, Error> {
        let clients = Self::connect_local(&cluster.nodes()[0], workload, control)?;
        Ok(Self { server_processes: cluster.nodes().iter().map(LocalBroker::process_id).collect(), ..clients })
    }

    /// After a run without faults, consumes the messages that the filter left in the queues, and adds to `counts` what
    /// is wrong with them. Otherwise they would hold a part of the domain's quota for good.
    pub fn drain_filtered_out(
        &mut self,
        workload: &Workload,
        counts: &mut Counts,
        control: &Control,
    ) -> Result<(), Error> {
        if workload.mode == Mode::Broadcast || counts.filtered_out == 0 {
            return Ok(());
        }
        for &(index, queue) in &self.read_queues {
            self.connections[index].client.start_configure(queue, [with_wide_window(Subscription::all(), workload)])?;
        }
        // A bit for each app that has had the message.
        let apps = (self.topology.consumers() / workload.consumers) as u64;
        let mut taken = vec![0u8; (counts.sent * apps).div_ceil(8) as usize];
        let (mut missing, mut moved_at, mut yielder) = (counts.filtered_out, Instant::now(), Yielder::new(control));
        while missing > 0 && moved_at.elapsed() < workload.timeout {
            control.check()?;
            let missing_before = missing;
            for Connection { client, readers, .. } in &mut self.connections {
                client.poll()?;
                while let Some(event) = client.next_event() {
                    if let Event::Completed { result, .. } = event {
                        result?;
                    }
                }
                while let Some(message) = client.next_message().transpose()? {
                    client.confirm(&message)?;
                    let stamp = payload::read_stamp(message.payload());
                    let Some((number, _)) = stamp.filter(|&(number, _)| number < counts.sent) else {
                        counts.foreign += 1;
                        continue;
                    };
                    let app = self.topology.readers()[readers[message.queue().index()]].app.unwrap_or(0);
                    let place = number * apps + app as u64;
                    let (byte, bit) = (&mut taken[(place / 8) as usize], 1 << (place % 8));
                    if *byte & bit != 0 || self.properties.is_wanted(|| self.topology.turn(number)) {
                        counts.duplicated += 1;
                    } else {
                        *byte |= bit;
                        missing -= 1;
                    }
                }
            }
            if missing != missing_before {
                moved_at = Instant::now();
            }
            yielder.end_turn(missing != missing_before);
        }
        counts.filtered_out_lost = missing;
        Ok(())
    }

    /// Sends the last confirms and disconnects.
    pub fn close(self) -> Result<(), Error> {
        self.connections.into_iter().try_for_each(|mut connection| {
            connection.confirm()?;
            Ok(connection.client.close()?)
        })
    }

    fn add(&mut self, client: PollClient, mode: Mode) -> Result<(), Error> {
        // Over shared memory, a client that is asked for its descriptor makes a system call in every later poll.
        if self.transport != Transport::Ipc {
            let socket = client.descriptor().ok_or(client::Error::NotConnected)?;
            let data = epoll::EventData::new_u64(self.connections.len() as u64);
            epoll::add(&self.epoll, socket, data, epoll::EventFlags::IN).map_err(cannot("watch a socket"))?;
        }
        self.connections.push(Connection {
            client,
            readers: Vec::new(),
            is_listed: false,
            confirms: mode != Mode::Broadcast,
            unconfirmed: Vec::new(),
            confirms_due_ns: 0,
        });
        Ok(())
    }

    fn await_opens(&mut self, mut awaited: usize, control: &Control) -> Result<(), Error> {
        while awaited > 0 {
            control.check()?;
            self.list_readable(SETUP_PAUSE)?;
            for Connection { client, .. } in &mut self.connections {
                client.poll()?;
                while let Some(event) = client.next_event() {
                    if let Event::Completed { result, .. } = event {
                        result?;
                        awaited -= 1;
                    }
                }
            }
        }
        Ok(())
    }

    fn list_readable(&mut self, timeout: Duration) -> Result<(), Error> {
        let mut events = [MaybeUninit::uninit(); EVENTS_MAX];
        let timeout = Timespec { tv_sec: 0, tv_nsec: timeout.subsec_nanos().into() };
        match epoll::wait(&self.epoll, &mut events, Some(&timeout)) {
            Ok((ready, _)) => ready.iter().for_each(|event| self.list({ event.data }.u64() as usize)),
            Err(Errno::INTR) => {}
            Err(errno) => return Err(cannot("wait for the sockets")(errno)),
        }
        Ok(())
    }

    /// Sends the posts, and then looks at nothing but the consumers until the deliveries have been timed.
    #[inline]
    fn poll_rings(&mut self, tracker: &mut Tracker) -> Result<(), Error> {
        let (producers, consumers) = self.connections.split_at_mut(self.producers);
        for index in self.listed.drain(..) {
            producers[index].is_listed = false;
            producers[index].client.poll()?;
        }
        tracker.spin_for_deliveries(|tracker| consumers.iter_mut().try_for_each(|c| c.poll_consumer(tracker)))?;
        producers.iter_mut().enumerate().try_for_each(|(index, producer)| producer.poll_producer(index, tracker))
    }

    #[inline]
    fn list(&mut self, index: usize) {
        if !std::mem::replace(&mut self.connections[index].is_listed, true) {
            self.listed.push(index);
        }
    }
}

/// The window is wide enough that it never sets the pace.
fn with_wide_window(subscription: Subscription, workload: &Workload) -> Subscription {
    subscription
        .max_unconfirmed_messages((2 * workload.in_flight() as u64).max(65_536))
        .max_unconfirmed_bytes(256 << 20)
}

impl Connection {
    #[inline]
    fn poll(&mut self, index: usize, tracker: &mut Tracker) -> Result<(), Error> {
        if self.readers.is_empty() { self.poll_producer(index, tracker) } else { self.poll_consumer(tracker) }
    }

    /// It also takes the ACKs that an earlier poll has read.
    #[inline]
    fn poll_producer(&mut self, index: usize, tracker: &mut Tracker) -> Result<(), Error> {
        self.client.poll()?;
        let mut is_first = true;
        while let Some(ack) = self.client.next_ack() {
            if std::mem::take(&mut is_first) {
                tracker.read_clock();
            }
            match ack.result() {
                Ok(_) => tracker.acked(index, ack.token.index()),
                Err(error) => tracker.refused(index, ack.token.index(), error),
            }
        }
        Ok(())
    }

    /// The messages of one read are timed when the first of them is in hand.
    #[inline]
    fn poll_consumer(&mut self, tracker: &mut Tracker) -> Result<(), Error> {
        if !self.client.poll()? {
            return Ok(());
        }
        let mut is_first = true;
        while let Some(message) = self.client.next_message() {
            let message = message?;
            if std::mem::take(&mut is_first) {
                tracker.read_clock();
            }
            tracker.delivered(self.readers[message.queue().index()], message.payload());
            if self.confirms {
                self.unconfirmed.push(message.delivery());
            }
        }
        if tracker.now_ns() >= self.confirms_due_ns {
            self.confirms_due_ns = tracker.now_ns() + Clients::CONFIRM_INTERVAL_NS;
            self.confirm()?;
        }
        Ok(())
    }

    fn confirm(&mut self) -> Result<(), Error> {
        Ok(self.unconfirmed.drain(..).try_for_each(|delivery| self.client.confirm(delivery))?)
    }
}

impl Target for Clients {
    #[inline]
    fn post(&mut self, stream: usize, payload: &[u8]) -> Result<bool, Error> {
        let (producer, queue) = self.streams[stream];
        self.list(producer);
        let (client, post) = (&mut self.connections[producer].client, Post::new(payload).compression(self.compression));
        let number = || payload::read_stamp(payload).expect("the generator stamps each payload").0;
        let post = if self.has_deduplication_keys { post.key(number().to_le_bytes()) } else { post };
        let result = if self.properties.is_empty() {
            client.post(queue, post)
        } else {
            self.properties.with(self.topology.turn(number()), |pairs| client.post(queue, post.properties(pairs)))
        };
        match result {
            Ok(_) => Ok(true),
            Err(client::Error::Full) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    fn poll(&mut self, tracker: &mut Tracker) -> Result<(), Error> {
        if self.transport == Transport::Ipc {
            return self.poll_rings(tracker);
        }
        if self.connections.len() <= WITHOUT_EPOLL_MAX {
            return self.connections.iter_mut().enumerate().try_for_each(|(index, c)| c.poll(index, tracker));
        }
        self.list_readable(Duration::ZERO)?;
        if tracker.now_ns() >= self.timers_due_ns {
            // One at a time, since all at once would show in the latencies.
            let step_ns = TIMER_INTERVAL_NS / self.connections.len() as u64;
            self.timers_due_ns += step_ns;
            self.list((self.timers_due_ns / step_ns) as usize % self.connections.len());
        }
        self.listed.iter().try_for_each(|&index| self.connections[index].poll(index, tracker))?;
        self.listed.retain(|&index| {
            let connection = &mut self.connections[index];
            connection.is_listed = connection.client.wants_write();
            connection.is_listed
        });
        Ok(())
    }

    fn server_cpu_time(&self) -> Option<Duration> {
        self.server_processes.iter().map(|&process| host::cpu_time(process)).reduce(|sum, time| Some(sum? + time?))?
    }
}
