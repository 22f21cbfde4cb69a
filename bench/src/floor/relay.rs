//! A transport's floor: a thread that copies bytes from one connection to another.

use std::io::{self, ErrorKind};
use std::sync::{Arc, mpsc};

use bytes::BytesMut;

use super::DURATION_MAX;
use super::pipe::{BUFFER_BYTES, Pipe};
use crate::error::cannot;
use crate::{Control, Error, Mode, Outcome, Target, Tracker, Workload, host, run};

/// Unsent bytes beyond this are back-pressure.
const OUTPUT_BYTES_MAX: usize = 1 << 20;

/// Drives a [`Relay`] on `core` at the workload's transport, rate and size, for a second at most.
pub fn relay_floor(workload: &Workload, core: Option<usize>, control: &Control) -> Result<Outcome, Error> {
    let workload = Workload {
        mode: Mode::Priority,
        queues: 1,
        producers: 1,
        consumers: 1,
        properties: Arc::default(),
        warmup: workload.warmup.min(DURATION_MAX / 5),
        duration: workload.duration.min(DURATION_MAX),
        ..workload.clone()
    };
    run(&workload, &mut Relay::start(&workload, core)?, control)
}

/// A bare relay, as a target for one producer and one consumer. It blocks on TCP, and polls shared memory. A delivery
/// stands for the ACK too.
#[derive(Debug)]
pub struct Relay {
    producer: Pipe,
    consumer: Pipe,
    size: usize,
    output: Vec<u8>,
    written: usize,
    input: BytesMut,
    delivered: u64,
}

impl Relay {
    /// Starts a relay for the workload's transport and size. Its thread ends when this is dropped.
    pub fn start(workload: &Workload, core: Option<usize>) -> Result<Self, Error> {
        let (producer, consumer, copy) = Pipe::relayed(workload.transport).map_err(cannot("connect to the relay"))?;
        let (sender, pinned) = mpsc::channel();
        std::thread::spawn(move || {
            let _ = sender.send(core.map_or(Ok(()), host::pin));
            copy()
        });
        pinned.recv().expect("the relay's thread reports before anything else")?;
        let (size, input) = (workload.size, BytesMut::with_capacity(BUFFER_BYTES + workload.size));
        Ok(Self { producer, consumer, size, output: Vec::new(), written: 0, input, delivered: 0 })
    }

    #[inline]
    fn receive(&mut self, tracker: &mut Tracker) -> Result<(), Error> {
        moved(self.consumer.read(&mut self.input))?;
        let filled = self.input.len();
        if filled >= self.size {
            tracker.read_clock();
            for payload in self.input.chunks_exact(self.size) {
                tracker.acked(0, self.delivered);
                tracker.delivered(0, payload);
                self.delivered += 1;
            }
            let rest = filled % self.size;
            self.input.copy_within(filled - rest.., 0);
            self.input.truncate(rest);
        }
        Ok(())
    }
}

impl Target for Relay {
    #[inline]
    fn post(&mut self, _stream: usize, payload: &[u8]) -> Result<bool, Error> {
        let has_room = self.output.len() < OUTPUT_BYTES_MAX;
        if has_room {
            self.output.extend_from_slice(payload);
        }
        Ok(has_room)
    }

    fn poll(&mut self, tracker: &mut Tracker) -> Result<(), Error> {
        if !self.output.is_empty() {
            self.written += moved(self.producer.write(&self.output[self.written..]))?;
            if self.written == self.output.len() {
                self.output.clear();
                self.written = 0;
            }
        }
        tracker.spin_for_deliveries(|tracker| self.receive(tracker))
    }
}

/// The bytes that a non-blocking read or write moved.
#[inline]
fn moved(result: io::Result<usize>) -> Result<usize, Error> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        result => result,
    }
    .map_err(|error| cannot("reach the relay")(error))
}
