//! A bare relay that answers as a rival would, to show how fast that rival's driver can go.
//!
//! It parses nothing. Posts have one length, so it finds their payloads by counting, and wraps them in fixed text.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread::Scope;

use tickspool_bench::Workload;

use super::Driver;
use super::socket::Socket;

const POSTS_PER_READ_MAX: usize = 1024;

/// The text around a payload, which in both protocols is followed by CR LF.
pub(super) struct Script {
    pub(super) post_header_bytes: usize,
    pub(super) ack: String,
    /// Comes before this many deliveries.
    pub(super) batch_header: fn(usize) -> String,
    pub(super) delivery_header: String,
}

/// A driver whose server a [`Script`] can imitate.
pub(super) trait Imitable: Driver {
    /// Drives connections that need no more setting up.
    fn over(producer: Socket, consumers: Vec<Socket>) -> Self;

    fn script(size: usize) -> Script;
}

/// Starts a stand-in on the calling thread's cores, and returns its driver. Its threads end when that is dropped.
pub(super) fn start<'scope, D: Imitable>(scope: &'scope Scope<'scope, '_>, workload: &Workload) -> io::Result<D> {
    let (producer, source) = connected_pair()?;
    let (mut consumers, mut sinks) = (Vec::new(), Vec::new());
    for _ in 0..workload.consumers {
        let (consumer, mut sink) = connected_pair()?;
        consumers.push(consumer);
        sinks.push(sink.try_clone()?);
        scope.spawn(move || {
            let mut confirms = vec![0; 256 << 10];
            while sink.read(&mut confirms).is_ok_and(|count| count > 0) {}
        });
    }
    let (script, size) = (D::script(workload.size), workload.size);
    // The driver notices a failure, as a closed connection.
    scope.spawn(move || relay(&script, size, source, sinks));
    Ok(D::over(producer, consumers))
}

fn connected_pair() -> io::Result<(Socket, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let near = Socket::connect(listener.local_addr()?)?;
    let (far, _) = listener.accept()?;
    far.set_nodelay(true).map(|()| (near, far))
}

fn relay(script: &Script, size: usize, mut source: TcpStream, mut sinks: Vec<TcpStream>) -> io::Result<()> {
    let post_bytes = script.post_header_bytes + size + 2;
    let acks = script.ack.repeat(POSTS_PER_READ_MAX);
    let (mut input, mut filled, mut deliveries) = (vec![0; POSTS_PER_READ_MAX * post_bytes], 0, Vec::new());
    loop {
        while filled < post_bytes {
            match source.read(&mut input[filled..])? {
                0 => return Ok(()),
                count => filled += count,
            }
        }
        let posts = filled / post_bytes;
        deliveries.clear();
        deliveries.extend_from_slice((script.batch_header)(posts).as_bytes());
        for post in input[..filled].chunks_exact(post_bytes) {
            deliveries.extend_from_slice(script.delivery_header.as_bytes());
            deliveries.extend_from_slice(&post[script.post_header_bytes..]);
        }
        source.write_all(&acks.as_bytes()[..posts * script.ack.len()])?;
        sinks.iter_mut().try_for_each(|sink| sink.write_all(&deliveries))?;
        input.copy_within(posts * post_bytes..filled, 0);
        filled %= post_bytes;
    }
}
