//! Core NATS: one subject and any number of listeners. It has no ACK, so the first listener's copy stands for one.

use std::io;
use std::net::SocketAddr;

use tickspool_bench::{Tracker, Workload};
use tickspool_transport::Security;

use super::socket::Socket;
use super::stand_in::{Imitable, Script};
use super::{Driver, nats};

pub(crate) struct CoreNats {
    producer: Socket,
    listeners: Vec<Socket>,
    acked: u64,
}

impl CoreNats {
    pub(crate) fn connect(address: SocketAddr, tls: Option<&Security>, workload: &Workload) -> io::Result<Self> {
        let listeners = (0..workload.consumers).map(|_| nats::connect(address, tls, Some("q")));
        Ok(Self::over(nats::connect(address, tls, None)?, listeners.collect::<io::Result<_>>()?))
    }
}

impl Driver for CoreNats {
    #[inline]
    fn post(&mut self, payload: &[u8]) {
        nats::write_publish(&mut self.producer.output, b"q", payload);
    }

    fn poll(&mut self, tracker: &mut Tracker) -> io::Result<()> {
        if self.producer.exchange()? {
            self.producer.parse_all(|input, output| nats::message(input, output).map(drop))?;
        }
        for (index, listener) in self.listeners.iter_mut().enumerate() {
            if !listener.exchange()? {
                continue;
            }
            tracker.read_clock();
            listener.parse_all(|input, output| {
                let Some(message) = nats::message(input, output)? else { return Ok(()) };
                if index == 0 {
                    tracker.acked(0, self.acked);
                    self.acked += 1;
                }
                tracker.delivered(index, message.payload);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Listeners confirm nothing.
    fn finish(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Imitable for CoreNats {
    fn over(producer: Socket, listeners: Vec<Socket>) -> Self {
        Self { producer, listeners, acked: 0 }
    }

    fn script(size: usize) -> Script {
        Script {
            post_header_bytes: format!("PUB q {size}\r\n").len(),
            ack: String::new(),
            batch_header: |_| String::new(),
            delivery_header: format!("MSG q 1 {size}\r\n"),
        }
    }
}
