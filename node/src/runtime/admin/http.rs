//! The read-only HTTP listener: `/metrics`, `/healthz` and `/readyz`, one request to a connection.
//!
//! No thread waits for a request: connections stay in a [`Lobby`] until theirs is whole. Scrapes, whose answers are
//! large and may be read slowly, have threads of their own, so that they never delay a health check.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use tickspool_shard::runtime::monotonic_nanos;

use super::{Desk, Workers, metrics};
use crate::runtime::lobby::{Lobby, REQUEST_BYTES_MAX};
use tickspool_shard::runtime::Sockets;

const UNFINISHED_REQUESTS_MAX: usize = 64;
/// Scrapes have this many threads and places to wait, and health checks as many again.
const THREADS: usize = 4;
const WAITING_MAX: usize = 16;
/// The most descriptors that HTTP clients hold, with one that has just been accepted.
pub(crate) const HTTP_CONNECTIONS_MAX: usize = UNFINISHED_REQUESTS_MAX + 2 * (THREADS + WAITING_MAX) + 1;
/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;
const REQUEST_PATIENCE: Duration = Duration::from_secs(4);
/// For the whole of an answer.
const WRITE_PATIENCE: Duration = Duration::from_secs(10);
/// How soon to try again when `accept` has failed.
const RETRY_NANOS: u64 = 100_000_000;

struct Server {
    desk: Desk,
    scrapes: Workers,
    health_checks: Workers,
}

/// A status line and a body.
type Answer = (&'static str, String);

pub(crate) fn serve_http(listener: TcpListener, desk: Desk) -> io::Result<()> {
    let scrapes = Workers::start("http-metrics", THREADS, WAITING_MAX)?;
    let server = Server { desk, scrapes, health_checks: Workers::start("http-health", THREADS, WAITING_MAX)? };
    rustix::net::listen(&listener, BACKLOG)?;
    listener.set_nonblocking(true)?;
    let serve = move || {
        let Err(error) = server.listen(&listener);
        tracing::error!("NO_METRICS: the HTTP listener has stopped: {error}");
    };
    std::thread::Builder::new().name("http-listener".to_owned()).spawn(serve).map(drop)
}

impl Server {
    fn listen(&self, listener: &TcpListener) -> io::Result<std::convert::Infallible> {
        let mut sockets = Sockets::new()?;
        sockets.wake_on(listener)?;
        let is_whole = |bytes: &[u8]| !matches!(parse(bytes), Ok(None));
        let mut lobby = Lobby::new(UNFINISHED_REQUESTS_MAX, REQUEST_PATIENCE, is_whole);
        loop {
            let now = monotonic_nanos();
            // Under a flood of connections this goes on and on, and each is served as the next ones push it out.
            let retry = loop {
                match listener.accept() {
                    Ok(client) if client.0.set_nonblocking(true).is_ok() => {
                        let oldest = lobby.admit(client, &mut sockets, monotonic_nanos());
                        oldest.into_iter().for_each(|(socket, _)| self.dispatch(socket));
                    }
                    Ok(_) => {}
                    Err(error) => break (error.kind() != io::ErrorKind::WouldBlock).then_some(now + RETRY_NANOS),
                }
            };
            lobby.take_ready(&mut sockets, now).into_iter().for_each(|(socket, _)| self.dispatch(socket));
            if let Some(due) = retry.into_iter().chain(lobby.deadline()).min() {
                sockets.wake_by(due, now)?;
            }
            sockets.changes(true)?.for_each(drop);
        }
    }

    /// Answers a request that has arrived, or gives it to a thread if that could mean waiting.
    fn dispatch(&self, socket: TcpStream) {
        let mut bytes = [0; REQUEST_BYTES_MAX];
        let Ok(length) = (&socket).read(&mut bytes) else { return };
        let request = parse(&bytes[..length]).ok().flatten();
        let (socket, wants_body) = (Arc::new(socket), request.is_none_or(|(method, _)| method != "HEAD"));
        let defer = |workers: &Workers, find: fn(&Desk) -> Result<String, String>| {
            let (socket, desk) = (Arc::clone(&socket), self.desk.clone());
            let is_taken = workers.offer(move || {
                let answer = find(&desk).map_or_else(unavailable, |body| ("200 OK", body));
                // A connection that breaks concerns only its client.
                let _ = socket.set_nonblocking(false).and_then(|()| send(&socket, &answer, wants_body));
            });
            (!is_taken).then(|| unavailable(format!("the limit is {WAITING_MAX} such requests waiting")))
        };
        let at_once = match request.map(|(method, target)| (method, target.split('?').next().unwrap_or(""))) {
            Some(("GET" | "HEAD", "/metrics")) => defer(&self.scrapes, metrics::scrape),
            Some(("GET" | "HEAD", "/healthz")) => defer(&self.health_checks, liveness),
            Some(("GET" | "HEAD", "/readyz")) => defer(&self.health_checks, readiness),
            Some(("GET" | "HEAD", _)) => Some(("404 Not Found", "there are /metrics, /healthz and /readyz\n".into())),
            Some(_) => Some(("405 Method Not Allowed", "this listener is read-only\n".into())),
            None => Some(("400 Bad Request", format!("give an HTTP request of up to {REQUEST_BYTES_MAX} bytes\n"))),
        };
        // The socket does not block, and so short an answer always fits its empty buffer.
        let _ = at_once.map(|answer| send(&socket, &answer, wants_body));
    }
}

/// The method and the target, or `None` if the request has not ended yet.
fn parse(bytes: &[u8]) -> Result<Option<(&str, &str)>, httparse::Error> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut request = httparse::Request::new(&mut headers);
    let is_complete = request.parse(bytes)?.is_complete();
    Ok(request.method.zip(request.path).filter(|_| is_complete))
}

fn liveness(desk: &Desk) -> Result<String, String> {
    match desk.samples()? {
        (_, 0) => Ok("ok\n".to_owned()),
        (_, silent) => Err(format!("{silent} shards do not answer")),
    }
}

fn readiness(desk: &Desk) -> Result<String, String> {
    desk.ask_host(|broker| broker.readiness()).flatten().map(|()| "ok\n".to_owned())
}

fn unavailable(reason: String) -> Answer {
    ("503 Service Unavailable", reason + "\n")
}

fn send(mut socket: &TcpStream, (status, body): &Answer, wants_body: bool) -> io::Result<()> {
    let (kind, length) = ("text/plain; version=0.0.4; charset=utf-8", body.len());
    let head =
        format!("HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
    let deadline = monotonic_nanos() + WRITE_PATIENCE.as_nanos() as u64;
    for mut rest in [head.as_bytes(), if wants_body { body.as_bytes() } else { &[] }] {
        while !rest.is_empty() {
            // Once no time is left this fails, since a timeout cannot be zero.
            let left = Duration::from_nanos(deadline.saturating_sub(monotonic_nanos()));
            socket.set_write_timeout(Some(left))?;
            match socket.write(rest) {
                Ok(count) => rest = &rest[count..],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(())
}
