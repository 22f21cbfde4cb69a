//! The read-only HTTP listener: `/metrics`, `/healthz` and `/readyz`, one request to a connection.
//!
//! Scrapes and health checks have separate limits, so that slow scrapers never delay a health check.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tickspool_wire::admin::{Answer, Command, CommandError, ShardSample};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;

use super::handle::NodeHandle;
use crate::metrics;

/// A connection beyond this many closes the oldest, so that silent connections keep nobody out.
const UNFINISHED_REQUESTS_MAX: usize = 64;
/// This many scrapes are answered at once, and as many health checks.
const ANSWERS_MAX: usize = 16;
/// The most descriptors that HTTP holds: those connections, one that has just been accepted, and its own few.
pub(super) const CONNECTIONS_MAX: usize = UNFINISHED_REQUESTS_MAX + 2 * ANSWERS_MAX + 8;
/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;
const REQUEST_BYTES_MAX: usize = 8 << 10;
const REQUEST_PATIENCE: Duration = Duration::from_secs(4);
/// How long a connection has for its request and the whole of its answer.
const CONNECTION_PATIENCE: Duration = Duration::from_secs(14);
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(100);

struct Server {
    node: NodeHandle,
    shard_count: usize,
    scrapes: Arc<Semaphore>,
    health_checks: Arc<Semaphore>,
}

/// Makes the body of one path's answer, or gives the reason for a 503.
type Page = fn(&Server) -> Result<String, String>;

/// A connection's place among those being answered. It keeps that until it closes.
type Place = Arc<OnceLock<OwnedSemaphorePermit>>;

/// Serves on a thread of its own, and returns where.
pub(super) fn start(listener: std::net::TcpListener, node: NodeHandle, shard_count: usize) -> io::Result<SocketAddr> {
    rustix::net::listen(&listener, BACKLOG)?;
    listener.set_nonblocking(true)?;
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_io().enable_time().thread_name("http-answers").build()?;
    let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
    let [scrapes, health_checks] = [(); 2].map(|()| Arc::new(Semaphore::new(ANSWERS_MAX)));
    let (server, address) = (Arc::new(Server { node, shard_count, scrapes, health_checks }), listener.local_addr()?);
    std::thread::Builder::new()
        .name("http-listener".to_owned())
        .spawn(move || runtime.block_on(server.listen(listener)))?;
    Ok(address)
}

impl Server {
    async fn listen(self: Arc<Self>, listener: TcpListener) {
        let mut unfinished = VecDeque::<(JoinHandle<()>, Weak<OnceLock<OwnedSemaphorePermit>>)>::new();
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY_PAUSE).await;
                continue;
            };
            unfinished.retain(|(_, place)| place.upgrade().is_some_and(|place| place.get().is_none()));
            if unfinished.len() >= UNFINISHED_REQUESTS_MAX {
                unfinished.pop_front().into_iter().for_each(|(task, _)| task.abort());
            }
            let place = Place::default();
            let watched = Arc::downgrade(&place);
            unfinished.push_back((tokio::spawn(Arc::clone(&self).serve(socket, place)), watched));
            // Under a flood of connections, each is read before the next ones push it out.
            tokio::task::yield_now().await;
        }
    }

    async fn serve(self: Arc<Self>, socket: TcpStream, place: Place) {
        let respond = service_fn(|request| {
            let (server, place) = (Arc::clone(&self), Arc::clone(&place));
            async move {
                let (status, body) =
                    server.answer(request.method().clone(), request.uri().path().to_owned(), &place).await;
                let response =
                    Response::builder().status(status).header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
                Ok::<_, Infallible>(response.body(body).expect("the header is valid"))
            }
        });
        let mut settings = http1::Builder::new();
        settings
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_PATIENCE)
            .max_buf_size(REQUEST_BYTES_MAX)
            .keep_alive(false)
            .half_close(true)
            .title_case_headers(true);
        // A connection that breaks concerns only its client.
        let _ =
            tokio::time::timeout(CONNECTION_PATIENCE, settings.serve_connection(TokioIo::new(socket), respond)).await;
    }

    async fn answer(self: Arc<Self>, method: Method, path: String, place: &Place) -> (StatusCode, String) {
        let (places, find): (_, Page) = match path.as_str() {
            _ if method != Method::GET && method != Method::HEAD => {
                return (StatusCode::METHOD_NOT_ALLOWED, "this listener is read-only\n".into());
            }
            "/metrics" => (&self.scrapes, |server| server.scrape().map_err(|error| error.to_string())),
            "/healthz" => (&self.health_checks, Self::liveness),
            "/readyz" => (&self.health_checks, Self::readiness),
            _ => return (StatusCode::NOT_FOUND, "there are /metrics, /healthz and /readyz\n".into()),
        };
        let found = match Arc::clone(places).try_acquire_owned().map(|permit| place.set(permit)) {
            Ok(_) => {
                tokio::task::spawn_blocking(move || find(&self)).await.unwrap_or_else(|error| Err(error.to_string()))
            }
            Err(_) => Err(format!("the limit is {ANSWERS_MAX} such requests at once")),
        };
        found.map_or_else(|reason| (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"), |body| (StatusCode::OK, body))
    }

    fn scrape(&self) -> Result<String, CommandError> {
        let samples = self.samples()?;
        match (self.node.run(Command::ClusterStatus)?, self.node.run(Command::ListOwnQueues)?) {
            (Answer::Cluster(status), Answer::Queues(queues)) => {
                Ok(metrics::page(&status, &samples, self.shard_count - samples.len(), &queues))
            }
            other => unreachable!("the node has answered {other:?}"),
        }
    }

    fn liveness(&self) -> Result<String, String> {
        match self.shard_count - self.samples().map_err(|error| error.to_string())?.len() {
            0 => Ok("ok\n".to_owned()),
            silent => Err(format!("{silent} shards do not answer")),
        }
    }

    fn readiness(&self) -> Result<String, String> {
        self.node.ask(|node| node.readiness()).map_err(|error| error.to_string())?.map(|()| "ok\n".to_owned())
    }

    /// The samples of the shards that answer in time.
    fn samples(&self) -> Result<Vec<ShardSample>, CommandError> {
        Ok(if let Answer::Shards(samples) = self.node.run(Command::ShowShards)? { samples } else { Vec::new() })
    }
}
