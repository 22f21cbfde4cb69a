//! The network's floor: a thread that copies bytes from one loopback connection to another.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::mpsc;

use super::DURATION_MAX;
use crate::error::cannot;
use crate::{Control, Error, Mode, Outcome, Target, Tracker, Workload, host, run};

const BUFFER_BYTES: usize = 256 << 10;
/// Unsent bytes beyond this are back-pressure.
const OUTPUT_BYTES_MAX: usize = 1 << 20;

/// Drives a [`Relay`] on `core` at the workload's rate and size, for a second at most.
pub fn relay_floor(workload: &Workload, core: Option<usize>, control: &Control) -> Result<Outcome, Error> {
    let workload = Workload {
        mode: Mode::Priority,
        queues: 1,
        producers: 1,
        consumers: 1,
        warmup: workload.warmup.min(DURATION_MAX / 5),
        duration: workload.duration.min(DURATION_MAX),
        ..workload.clone()
    };
    run(&workload, &mut Relay::start(workload.size, core)?, control)
}

/// A bare blocking TCP relay, as a target for one producer and one consumer. A delivery stands for the ACK too.
#[derive(Debug)]
pub struct Relay {
    producer: TcpStream,
    consumer: TcpStream,
    size: usize,
    output: Vec<u8>,
    written: usize,
    input: Vec<u8>,
    filled: usize,
    delivered: u64,
}

impl Relay {
    /// Starts a relay for messages of `size` bytes. Its thread ends when this is dropped.
    pub fn start(size: usize, core: Option<usize>) -> Result<Self, Error> {
        let connect = || connected_pair().map_err(cannot("connect to the relay over loopback"));
        let ((producer, source), (consumer, sink)) = (connect()?, connect()?);
        let (sender, pinned) = mpsc::channel();
        std::thread::spawn(move || {
            let _ = sender.send(core.map_or(Ok(()), host::pin));
            copy(source, sink)
        });
        pinned.recv().expect("the relay's thread reports before anything else")?;
        let input = vec![0; BUFFER_BYTES + size];
        Ok(Self { producer, consumer, size, output: Vec::new(), written: 0, input, filled: 0, delivered: 0 })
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
        self.filled += moved(self.consumer.read(&mut self.input[self.filled..]))?;
        if self.filled >= self.size {
            tracker.read_clock();
            for payload in self.input[..self.filled].chunks_exact(self.size) {
                tracker.acked(0, self.delivered);
                tracker.delivered(0, payload);
                self.delivered += 1;
            }
            let rest = self.filled % self.size;
            self.input.copy_within(self.filled - rest..self.filled, 0);
            self.filled = rest;
        }
        Ok(())
    }
}

/// The generator's non-blocking end of a new connection, and the relay's blocking one.
fn connected_pair() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let near = TcpStream::connect(listener.local_addr()?)?;
    let (far, _) = listener.accept()?;
    near.set_nonblocking(true)?;
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    Ok((near, far))
}

fn copy(mut source: TcpStream, mut sink: TcpStream) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match source.read(&mut buffer)? {
            0 => return Ok(()),
            count => sink.write_all(&buffer[..count])?,
        }
    }
}

/// The bytes that a non-blocking read or write moved.
fn moved(result: io::Result<usize>) -> Result<usize, Error> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        result => result,
    }
    .map_err(cannot("reach the relay"))
}
