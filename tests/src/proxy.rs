//! A link between two nodes that a test can cut, slow down, tap or have alter bytes.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::loopback::{private_address, stop_listening};

/// Two nodes have this many connections for each partition.
const LANE_COUNT: u8 = 3;

/// One of the connections that two nodes have for each partition.
///
/// They are encrypted, so a proxy tells them apart by their order: a node always dials the first that it lacks. That
/// holds only in a cluster with one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// The log and the elections.
    Raft,
    /// Clients' requests and their replies.
    Clients,
}

/// Passes each connection on to one address.
#[derive(Debug)]
pub struct Proxy {
    listener: TcpListener,
    link: Arc<Link>,
}

#[derive(Debug, Default)]
struct Link {
    /// A bit for each lane that is cut.
    cut_lanes: AtomicU8,
    /// The most that each connection carries in each direction. 0 is no limit.
    bytes_per_second: AtomicU64,
    flip: Mutex<Option<Flip>>,
    sockets: Mutex<Vec<Arc<TcpStream>>>,
    connections: Mutex<Vec<Arc<Carried>>>,
}

/// One connection through the proxy. Its arrays start with the end that dialled.
#[derive(Debug)]
struct Carried {
    lane: Option<u8>,
    /// Whether it has ended or is about to, so that the next connection is for its lane.
    is_over: AtomicBool,
    /// What each end has sent.
    sent: [Mutex<Vec<u8>>; 2],
}

#[derive(Debug)]
enum Flip {
    Plain { pattern: Vec<u8>, offset: usize, mask: u8 },
    Encrypted { lane: Lane, bytes_min: usize },
}

impl Proxy {
    /// The lane for the log and the elections.
    pub const RAFT: Lane = Lane::Raft;
    /// The lane for clients' requests and their replies.
    pub const CLIENTS: Lane = Lane::Clients;

    /// Starts to listen.
    pub fn to(target: SocketAddr) -> Self {
        let proxy = Self { listener: TcpListener::bind((private_address(), 0)).unwrap(), link: Arc::default() };
        let (listener, link) = (proxy.listener.try_clone().unwrap(), Arc::clone(&proxy.link));
        thread::spawn(move || {
            while let Ok((near, _)) = listener.accept() {
                let Ok(far) = TcpStream::connect(target) else { continue };
                let ends = [near, far].map(Arc::new);
                link.sockets.lock().unwrap().extend(ends.clone());
                let connection = link.add_connection();
                for sender in [0, 1] {
                    let [from, to] = [sender, 1 - sender].map(|end| Arc::clone(&ends[end]));
                    let (link, connection) = (Arc::clone(&link), Arc::clone(&connection));
                    thread::spawn(move || link.carry(&from, &to, &connection, sender));
                }
            }
        });
        proxy
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.listener.local_addr().unwrap()
    }

    /// From now on every byte is lost, and neither end is told.
    pub fn cut(&self) {
        self.link.cut_lanes.store(u8::MAX, Ordering::SeqCst);
    }

    /// From now on every byte of one lane is lost, and neither end is told.
    pub fn cut_lane(&self, lane: Lane) {
        self.link.cut_lanes.fetch_or(1 << lane as u8, Ordering::SeqCst);
    }

    /// From now on each connection carries no more than this in each direction.
    pub fn slow_down(&self, bytes_per_second: u64) {
        self.link.bytes_per_second.store(bytes_per_second, Ordering::SeqCst);
    }

    /// The next time that `pattern` passes in plain text, the bits of `mask` flip in its byte at `offset`.
    pub fn flip_once(&self, pattern: impl AsRef<[u8]>, offset: usize, mask: u8) {
        *self.link.flip.lock().unwrap() = Some(Flip::Plain { pattern: pattern.as_ref().to_vec(), offset, mask });
    }

    /// The next time that at least `bytes_min` pass together on a lane, a bit flips in the last TLS record among them.
    pub fn flip_in_record(&self, lane: Lane, bytes_min: usize) {
        *self.link.flip.lock().unwrap() = Some(Flip::Encrypted { lane, bytes_min });
    }

    /// All that has been sent on each connection so far, by the end that dialled and by the other.
    pub fn tapped(&self) -> Vec<[Vec<u8>; 2]> {
        let connections = self.link.connections.lock().unwrap();
        connections.iter().map(|it| it.sent.each_ref().map(|bytes| bytes.lock().unwrap().clone())).collect()
    }

    /// Whether the last flip that was asked for has happened.
    pub fn has_flipped(&self) -> bool {
        self.link.flip.lock().unwrap().is_none()
    }

    /// Ends every connection. New ones work, unless the link is cut.
    pub fn reset(&self) {
        self.link.connections.lock().unwrap().iter().for_each(|it| it.is_over.store(true, Ordering::SeqCst));
        self.link.sockets.lock().unwrap().drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }

    /// Ends every connection, and lets new ones work.
    pub fn mend(&self) {
        self.link.cut_lanes.store(0, Ordering::SeqCst);
        self.reset();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        stop_listening(self.listener.try_clone().unwrap());
        self.reset();
    }
}

impl Link {
    fn add_connection(&self) -> Arc<Carried> {
        let mut connections = self.connections.lock().unwrap();
        let is_free =
            |&lane: &u8| connections.iter().all(|it| it.lane != Some(lane) || it.is_over.load(Ordering::SeqCst));
        let lane = (0..LANE_COUNT).find(is_free);
        let connection = Arc::new(Carried { lane, is_over: AtomicBool::new(false), sent: Default::default() });
        connections.push(Arc::clone(&connection));
        connection
    }

    fn carry(&self, mut from: &TcpStream, mut to: &TcpStream, connection: &Carried, sender: usize) {
        let _ = to.set_nodelay(true);
        let (mut buffer, mut has_gap) = (vec![0; 64 << 10], false);
        // A node can dial again before the end of its last connection is seen here. No lane is free then, and the new
        // connection may be for any that is cut.
        let lanes = connection.lane.map_or(u8::MAX, |lane| 1 << lane);
        let is_cut = || self.cut_lanes.load(Ordering::SeqCst) & lanes != 0;
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            let bytes = &mut buffer[..count];
            connection.sent[sender].lock().unwrap().extend_from_slice(bytes);
            self.alter(bytes, connection);
            // TCP never goes on after a gap.
            has_gap |= is_cut();
            if !has_gap && to.write_all(bytes).is_err() {
                break;
            }
            if let rate @ 1.. = self.bytes_per_second.load(Ordering::SeqCst) {
                thread::sleep(Duration::from_secs_f64(count as f64 / rate as f64));
            }
        }
        connection.is_over.store(true, Ordering::SeqCst);
        if !is_cut() {
            let _ = to.shutdown(Shutdown::Both);
        }
    }

    fn alter(&self, bytes: &mut [u8], connection: &Carried) {
        let mut wanted = self.flip.lock().unwrap();
        match &*wanted {
            Some(Flip::Plain { pattern, offset, mask }) => {
                let Some(start) = memchr::memmem::find(bytes, pattern) else { return };
                bytes[start + offset] ^= mask;
            }
            Some(Flip::Encrypted { lane, bytes_min })
                if connection.lane == Some(*lane as u8) && bytes.len() >= *bytes_min =>
            {
                // A node writes whole records, so the last byte is not in a header, where it could change a length.
                bytes[bytes.len() - 1] ^= 1;
                connection.is_over.store(true, Ordering::SeqCst);
            }
            _ => return,
        }
        *wanted = None;
    }
}
