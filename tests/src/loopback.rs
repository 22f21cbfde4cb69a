//! Addresses on loopback that belong to one test.

use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU8, Ordering};

/// An address in 127/8 that no other running test has. While a broker is down, nothing else can then take its port,
/// and a client that reconnects cannot reach the wrong broker.
pub(crate) fn private_address() -> Ipv4Addr {
    static NEXT: AtomicU8 = AtomicU8::new(0);
    let [.., high, low] = std::process::id().to_be_bytes();
    Ipv4Addr::new(127, 1 + high % 250, low, 1 + NEXT.fetch_add(1, Ordering::Relaxed) % 254)
}

/// Closing the socket would not be enough, since another test's child has a copy of it from its fork until its exec.
pub(crate) fn free_address() -> SocketAddr {
    let listener = TcpListener::bind((private_address(), 0)).unwrap();
    let address = listener.local_addr().unwrap();
    stop_listening(listener);
    address
}

/// This ends an `accept` on any copy of the socket too.
pub(crate) fn stop_listening(listener: TcpListener) {
    TcpStream::from(OwnedFd::from(listener)).shutdown(Shutdown::Both).unwrap();
}
