//! A link between two nodes that a test can cut.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::broker::private_address;
use crate::cluster::stop_listening;

/// Passes each connection on to one address.
#[derive(Debug)]
pub struct Proxy {
    listener: TcpListener,
    link: Arc<Link>,
}

#[derive(Debug, Default)]
struct Link {
    is_cut: AtomicBool,
    sockets: Mutex<Vec<Arc<TcpStream>>>,
}

impl Proxy {
    /// Starts to listen.
    pub fn to(target: SocketAddr) -> Self {
        let proxy = Self { listener: TcpListener::bind((private_address(), 0)).unwrap(), link: Arc::default() };
        let (listener, link) = (proxy.listener.try_clone().unwrap(), Arc::clone(&proxy.link));
        thread::spawn(move || {
            while let Ok((near, _)) = listener.accept() {
                let Ok(far) = TcpStream::connect(target) else { continue };
                let ends = [near, far].map(Arc::new);
                link.sockets.lock().unwrap().extend(ends.clone());
                for [from, to] in [[0, 1], [1, 0]].map(|way| way.map(|end| Arc::clone(&ends[end]))) {
                    let link = Arc::clone(&link);
                    thread::spawn(move || link.carry(&from, &to));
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
        self.link.is_cut.store(true, Ordering::SeqCst);
    }

    /// Ends every connection. New ones work, unless the link is cut.
    pub fn reset(&self) {
        self.link.sockets.lock().unwrap().drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }

    /// Ends every connection, and lets new ones work.
    pub fn mend(&self) {
        self.link.is_cut.store(false, Ordering::SeqCst);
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
    fn carry(&self, mut from: &TcpStream, mut to: &TcpStream) {
        let _ = to.set_nodelay(true);
        let (mut buffer, mut has_gap) = (vec![0; 64 << 10], false);
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            // TCP never goes on after a gap.
            has_gap |= self.is_cut.load(Ordering::SeqCst);
            if !has_gap && to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        if !self.is_cut.load(Ordering::SeqCst) {
            let _ = to.shutdown(Shutdown::Both);
        }
    }
}
