//! Turns a broker's address into sockets to try, one after another.

use std::io;
use std::net::SocketAddr;

use tickspool_transport::ipc::IpcStream;
use tickspool_transport::{Address, Security};

use super::socket::Socket;
use crate::{Config, Error};

pub(super) struct Dialler {
    brokers: Vec<Address>,
    security: Security,
    /// The one that is being dialled.
    broker: usize,
    is_resolved: bool,
    /// The addresses of its name that are still to be tried, last first.
    addresses: Vec<SocketAddr>,
    /// Rotates the addresses of a name, so that one that never answers does not use up every attempt.
    attempts: usize,
}

impl Dialler {
    pub(super) fn new(config: &Config) -> Result<Self, Error> {
        let (brokers, security) = (config.addresses()?, config.security());
        Ok(Self { brokers, security, broker: 0, is_resolved: true, addresses: Vec::new(), attempts: 0 })
    }

    /// Starts on a broker. Unless this gives a socket or an error, the broker's name is [unresolved](Self::unresolved).
    pub(super) fn begin(&mut self, broker: usize) -> Option<io::Result<Socket>> {
        self.cancel();
        self.broker = broker;
        if let Address::Ipc(path) = &self.brokers[broker] {
            return Some(IpcStream::connect(path).map(Socket::Ipc));
        }
        self.is_resolved = false;
        None
    }

    pub(super) fn cancel(&mut self) {
        self.addresses.clear();
        self.is_resolved = true;
    }

    /// The `host:port` that the driver must resolve next.
    #[inline]
    pub(super) fn unresolved(&self) -> Option<&str> {
        match &self.brokers[self.broker] {
            Address::Tcp(name) | Address::Tls(name) if !self.is_resolved => Some(name),
            _ => None,
        }
    }

    /// Takes what that name stands for. Returns whether that is several nodes.
    pub(super) fn resolved(&mut self, addresses: impl Iterator<Item = SocketAddr>) -> bool {
        (self.addresses, self.is_resolved) = (addresses.collect(), true);
        let rotation = self.attempts / self.brokers.len() % self.addresses.len().max(1);
        self.attempts += 1;
        self.addresses.rotate_left(rotation);
        self.addresses.reverse();
        // One machine often has an address of each family, as `localhost` does.
        let has_sibling = |one: &SocketAddr| self.addresses.iter().any(|it| one != it && one.is_ipv4() == it.is_ipv4());
        self.addresses.iter().any(has_sibling)
    }

    /// Starts to connect to the next address that allows it. With none left, it gives `error`, or a later one.
    pub(super) fn next(&mut self, mut error: io::Error) -> io::Result<Socket> {
        while let Some(address) = self.addresses.pop() {
            let tls = match &self.brokers[self.broker] {
                Address::Tls(name) => self.security.begin_tls(name).map(Some),
                _ => self.security.check_plain(address).map(|()| None),
            };
            match tls.and_then(|tls| Socket::connect_tcp(address, tls)) {
                Ok(socket) => return Ok(socket),
                Err(next) => error = next,
            }
        }
        Err(error)
    }

    /// Gives up on the name's other addresses, since one has answered and its failure is the one to report.
    pub(super) fn stop_trying(&mut self) {
        self.addresses.clear();
    }
}
