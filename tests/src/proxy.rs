//! A link between two nodes that a test can cut, slow down or have alter bytes.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::broker::private_address;
use crate::cluster::stop_listening;

/// A node that dials starts with this many bytes, and names the lane of the connection at this offset.
const HELLO_BYTES: usize = 52;
const LANE_AT: usize = 18;

/// One of the connections that two nodes have for each partition.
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
}

#[derive(Debug)]
struct Flip {
    lane: Lane,
    pattern: Vec<u8>,
    offset: usize,
    mask: u8,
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
                // The dialler speaks first, so the other direction has the lane by the time that it has any bytes.
                let lane = Arc::new(AtomicU8::new(0));
                for way in [[0, 1], [1, 0]] {
                    let [from, to] = way.map(|end| Arc::clone(&ends[end]));
                    let (link, lane) = (Arc::clone(&link), Arc::clone(&lane));
                    thread::spawn(move || link.carry(&from, &to, &lane, way[0] == 0));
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

    /// The next time that `pattern` passes on a lane, the bits of `mask` flip in its byte at `offset`.
    pub fn flip_once(&self, lane: Lane, pattern: impl AsRef<[u8]>, offset: usize, mask: u8) {
        *self.link.flip.lock().unwrap() = Some(Flip { lane, pattern: pattern.as_ref().to_vec(), offset, mask });
    }

    /// Whether the last flip that was asked for has happened.
    pub fn has_flipped(&self) -> bool {
        self.link.flip.lock().unwrap().is_none()
    }

    /// Ends every connection. New ones work, unless the link is cut.
    pub fn reset(&self) {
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
    fn carry(&self, mut from: &TcpStream, mut to: &TcpStream, lane: &AtomicU8, is_from_dialler: bool) {
        let _ = to.set_nodelay(true);
        let (mut buffer, mut has_gap, mut is_first) = (vec![0; 64 << 10], false, is_from_dialler);
        let is_cut = || self.cut_lanes.load(Ordering::SeqCst) & 1 << lane.load(Ordering::SeqCst) != 0;
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            let bytes = &mut buffer[..count];
            let is_hello = std::mem::take(&mut is_first) && count == HELLO_BYTES && bytes.starts_with(b"TSPLPEER");
            if is_hello {
                lane.store(bytes[LANE_AT], Ordering::SeqCst);
            }
            self.alter(bytes, lane.load(Ordering::SeqCst));
            // TCP never goes on after a gap.
            has_gap |= is_cut();
            if !has_gap && to.write_all(bytes).is_err() {
                break;
            }
            if let rate @ 1.. = self.bytes_per_second.load(Ordering::SeqCst) {
                thread::sleep(Duration::from_secs_f64(count as f64 / rate as f64));
            }
        }
        if !is_cut() {
            let _ = to.shutdown(Shutdown::Both);
        }
    }

    fn alter(&self, bytes: &mut [u8], lane: u8) {
        let mut wanted = self.flip.lock().unwrap();
        if let Some(flip) = wanted.as_ref().filter(|flip| flip.lane as u8 == lane)
            && let Some(start) = memchr::memmem::find(bytes, &flip.pattern)
        {
            bytes[start + flip.offset] ^= flip.mask;
            *wanted = None;
        }
    }
}
