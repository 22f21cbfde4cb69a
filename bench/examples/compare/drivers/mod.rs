//! Small busy-polling drivers that speak each rival's protocol directly, for one queue and one producer.
//!
//! None limits what it buffers, because every workload here limits its messages in flight.

mod core_nats;
mod jetstream;
mod nats;
mod redis;
mod socket;
mod stand_in;

use std::io;
use std::thread::Scope;
use std::time::Duration;

use tickspool_bench::{Clients, Error, Target, Tracker, Workload, cpu_time};

pub(crate) use self::core_nats::CoreNats;
pub(crate) use self::jetstream::JetStream;
pub(crate) use self::redis::Redis;

/// A rival's side of a [`Target`].
pub(crate) trait Driver: Send {
    /// Buffers a message.
    fn post(&mut self, payload: &[u8]);

    /// Sends what is buffered, reads what has arrived, reports it and confirms it.
    fn poll(&mut self, tracker: &mut Tracker) -> io::Result<()>;

    /// Waits until the server has taken every confirm.
    fn finish(&mut self) -> io::Result<()>;
}

/// Lets a rival's consumer gather its confirms for as long as Tickspool's does.
#[derive(Default)]
struct ConfirmTimer {
    due_ns: u64,
}

impl ConfirmTimer {
    fn fires(&mut self, now_ns: u64) -> bool {
        let is_due = now_ns >= self.due_ns;
        if is_due {
            self.due_ns = now_ns + Clients::CONFIRM_INTERVAL_NS;
        }
        is_due
    }
}

/// Which driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protocol {
    Redis,
    JetStream,
    CoreNats,
}

/// A driver with the process that it drives, if there is one.
pub(crate) struct Driven {
    pub(crate) driver: Box<dyn Driver>,
    pub(crate) process: Option<u32>,
}

impl Driven {
    /// Starts a bare relay on the calling thread's cores, which imitates a rival until this is dropped.
    pub(crate) fn stand_in<'scope>(
        protocol: Protocol,
        scope: &'scope Scope<'scope, '_>,
        workload: &Workload,
    ) -> io::Result<Self> {
        let driver: Box<dyn Driver> = match protocol {
            Protocol::Redis => Box::new(stand_in::start::<Redis>(scope, workload)?),
            Protocol::JetStream => Box::new(stand_in::start::<JetStream>(scope, workload)?),
            Protocol::CoreNats => Box::new(stand_in::start::<CoreNats>(scope, workload)?),
        };
        Ok(Self { driver, process: None })
    }
}

impl Target for Driven {
    #[inline]
    fn post(&mut self, _stream: usize, payload: &[u8]) -> Result<bool, Error> {
        self.driver.post(payload);
        Ok(true)
    }

    fn poll(&mut self, tracker: &mut Tracker) -> Result<(), Error> {
        self.driver.poll(tracker).map_err(|cause| Error::System { action: "drive the server".into(), cause })
    }

    fn server_cpu_time(&self) -> Option<Duration> {
        cpu_time(self.process?)
    }
}

#[cfg(test)]
mod tests {
    use tickspool_bench::{Control, Mode, Rate, run};

    use super::*;

    #[test]
    fn each_driver_accounts_for_every_message() {
        for (protocol, listeners) in [(Protocol::Redis, 1), (Protocol::JetStream, 1), (Protocol::CoreNats, 3)] {
            // All are due at once, so frames are cut by full buffers on both sides.
            let mut workload = Workload::default();
            (workload.mode, workload.consumers, workload.size) = (Mode::Broadcast, listeners, 1000);
            workload.rate = Rate::PerSecond(1_000_000);
            (workload.warmup, workload.duration) = (Duration::ZERO, Duration::from_millis(5));
            let outcome = std::thread::scope(|scope| {
                run(&workload, &mut Driven::stand_in(protocol, scope, &workload).unwrap(), &Control::default()).unwrap()
            });
            let counts = outcome.counts;
            assert_eq!(outcome.faults(), [""; 0], "{protocol:?}");
            assert!(counts.sent > 0 && counts.received == counts.sent * listeners as u64, "{protocol:?}: {counts:?}");
        }
    }
}
