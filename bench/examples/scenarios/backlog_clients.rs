//! Clients that build a backlog and work through it. Each payload starts with its number in its queue.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tickspool_bench::{Control, LocalBroker, Yielder};
use tickspool_client::{PollClient, Post, Queue, QueueOptions, Subscription, Value};

pub(crate) const PAYLOAD_BYTES: usize = 128;
/// As many as `tickspool bench --rate max` has in flight.
const IN_FLIGHT_MAX: u64 = 8192;
const BATCH_MAX: u64 = 1024;
const TIMEOUT: Duration = Duration::from_secs(30);

/// The connection of a broker's one producer or consumer, and the backlog's queues on it.
pub(crate) fn open(
    broker: &LocalBroker,
    domain: &str,
    queues: usize,
    options: &QueueOptions,
) -> Result<(PollClient, Vec<Queue>)> {
    let mut client = PollClient::connect(tickspool_client::Config::from(broker.address()).reconnect(false))?;
    let open = |queue| client.open(uri(domain, queue), options.clone());
    let queues = (0..queues).map(open).collect::<Result<_, _>>()?;
    Ok((client, queues))
}

pub(crate) fn uri(domain: &str, queue: usize) -> String {
    format!("bmq://{domain}/backlog-{queue}")
}

/// Calls `step` until it yields `None`. It otherwise says whether anything moved.
pub(crate) fn spin(control: &Control, mut step: impl FnMut() -> Result<Option<bool>>) -> Result<()> {
    let (mut moved_at, mut yielder) = (Instant::now(), Yielder::new(control));
    while let Some(has_moved) = step()? {
        control.check()?;
        if has_moved {
            moved_at = Instant::now();
        } else {
            ensure!(moved_at.elapsed() < TIMEOUT, "the broker has answered nothing for {TIMEOUT:?}");
        }
        yielder.end_turn(has_moved);
    }
    Ok(())
}

pub(crate) struct Producer {
    client: PollClient,
    queues: Vec<Queue>,
    pub(crate) posted: u64,
    pub(crate) acked: u64,
}

impl Producer {
    pub(crate) fn connect(broker: &LocalBroker, queues: usize) -> Result<Self> {
        Self::connect_to(broker, LocalBroker::DOMAIN, queues)
    }

    pub(crate) fn connect_to(broker: &LocalBroker, domain: &str, queues: usize) -> Result<Self> {
        let (client, queues) = open(broker, domain, queues, &QueueOptions::writer())?;
        Ok(Self { client, queues, posted: 0, acked: 0 })
    }

    /// Buffers a message for the next queue in turn.
    pub(crate) fn post(&mut self, properties: &[(&str, Value<'_>)]) -> Result<()> {
        let (queues, mut payload) = (self.queues.len() as u64, [b'.'; PAYLOAD_BYTES]);
        payload[..8].copy_from_slice(&(self.posted / queues).to_le_bytes());
        self.client.post(self.queues[(self.posted % queues) as usize], Post::new(&payload).properties(properties))?;
        self.posted += 1;
        Ok(())
    }

    /// Sends what is buffered and takes the ACKs. Returns whether anything moved.
    pub(crate) fn poll(&mut self) -> Result<bool> {
        let has_moved = self.client.poll()?;
        while let Some(ack) = self.client.next_ack() {
            ack.result()?;
            self.acked += 1;
        }
        Ok(has_moved)
    }

    /// Posts what there is room for of the first `total` messages, as a step of [`spin`].
    pub(crate) fn advance(&mut self, total: u64, post: impl Fn(&mut Self, u64) -> Result<()>) -> Result<Option<bool>> {
        for number in self.posted..total.min(self.acked + IN_FLIGHT_MAX).min(self.posted + BATCH_MAX) {
            post(self, number)?;
        }
        let has_moved = self.poll()?;
        Ok((self.acked < total).then_some(has_moved))
    }

    /// Posts `total` messages as fast as they are ACKed.
    pub(crate) fn fill(mut self, total: u64, control: &Control) -> Result<()> {
        spin(control, || self.advance(total, |producer, _| producer.post(&[])))?;
        Ok(self.client.close()?)
    }
}

/// Receives and confirms, and fails unless each queue's numbers come in order with none missing.
pub(crate) struct Consumer {
    pub(crate) received: u64,
    client: PollClient,
    expected: Vec<u64>,
    pub(crate) stride: u64,
}

impl Consumer {
    /// A consumer of every `stride`th message, which `subscription` must choose.
    pub(crate) fn connect(
        broker: &LocalBroker,
        queues: usize,
        subscription: Subscription,
        stride: u64,
    ) -> Result<Self> {
        let options = QueueOptions::reader().subscribe(subscription.max_unconfirmed_messages(IN_FLIGHT_MAX));
        Ok(Self {
            received: 0,
            client: open(broker, LocalBroker::DOMAIN, queues, &options)?.0,
            expected: vec![0; queues],
            stride,
        })
    }

    /// Takes up to `messages_max` that have arrived, or else reads more. Returns whether anything moved.
    pub(crate) fn poll(&mut self, messages_max: usize) -> Result<bool> {
        for taken in 0..messages_max {
            let Some(message) = self.client.next_message().transpose()? else {
                return Ok(self.client.poll()? || taken > 0);
            };
            let (payload, expected) = (message.payload(), &mut self.expected[message.queue().index()]);
            let is_next = payload.len() == PAYLOAD_BYTES && payload.starts_with(&expected.to_le_bytes());
            ensure!(is_next, "message {expected} of a backlog is missing or out of order");
            *expected += self.stride;
            self.received += 1;
            self.client.confirm(&message)?;
        }
        Ok(true)
    }

    /// Receives until `total` have come, and waits for the confirms to be durable.
    pub(crate) fn drain(mut self, total: u64, control: &Control) -> Result<()> {
        spin(control, || (self.received < total).then(|| self.poll(usize::MAX)).transpose())?;
        Ok(self.client.close()?)
    }
}
