//! The read-only HTTP listener: `/metrics`, `/healthz` and `/readyz`, one request to a connection.
//!
//! Scrapes and health checks have separate limits, so that slow scrapers never delay a health check. A broker that
//! has a certificate takes both plain HTTP and HTTPS on the one port, since health checks often have no TLS.

mod guard;
mod pages;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tickspool_transport::tls::{Failure, HANDSHAKE_BYTE};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;

pub(super) use self::guard::{GUARDED, Guard};
use self::guard::{Link, Refusal};
pub(super) use self::pages::Pages;
use super::machine;
use super::tls::user_of;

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
    pages: Pages,
    scrapes: Arc<Semaphore>,
    health_checks: Arc<Semaphore>,
}

/// Makes the body of one path's answer.
type Page = Box<dyn FnOnce(&Pages) -> Result<String, Refusal> + Send>;

/// A connection's place among those being answered. It keeps that until it closes.
type Place = Arc<OnceLock<OwnedSemaphorePermit>>;

/// Serves on a thread of its own, and returns where.
pub(super) fn start(listener: std::net::TcpListener, pages: Pages) -> io::Result<SocketAddr> {
    rustix::net::listen(&listener, BACKLOG)?;
    listener.set_nonblocking(true)?;
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_io().enable_time().thread_name("http-answers").build()?;
    let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
    let [scrapes, health_checks] = [(); 2].map(|()| Arc::new(Semaphore::new(ANSWERS_MAX)));
    let (server, address) = (Arc::new(Server { pages, scrapes, health_checks }), listener.local_addr()?);
    std::thread::Builder::new().name("http-listener".to_owned()).spawn(move || {
        if server.pages.tls().is_some() {
            machine::yield_to_shards();
        }
        runtime.block_on(server.listen(listener))
    })?;
    Ok(address)
}

impl Server {
    async fn listen(self: Arc<Self>, listener: TcpListener) {
        let mut unfinished = VecDeque::<(JoinHandle<_>, Weak<OnceLock<OwnedSemaphorePermit>>)>::new();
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
            unfinished.push_back((
                tokio::spawn(tokio::time::timeout(CONNECTION_PATIENCE, Arc::clone(&self).greet(socket, place))),
                watched,
            ));
            // Under a flood of connections, each is read before the next ones push it out.
            tokio::task::yield_now().await;
        }
    }

    /// Does the TLS handshake, if the client begins one, and then serves its request.
    async fn greet(self: Arc<Self>, socket: TcpStream, place: Place) -> Option<()> {
        let Some(settings) = self.pages.tls() else { return self.serve(socket, Link::Plain, place).await };
        let (mut first, deadline) = ([0], tokio::time::Instant::now() + REQUEST_PATIENCE);
        tokio::time::timeout_at(deadline, socket.peek(&mut first)).await.ok()?.ok()?;
        if first != [HANDSHAKE_BYTE] {
            return self.serve(socket, Link::Plain, place).await;
        }
        let (host, handshake) =
            (socket.peer_addr().ok()?.ip(), TlsAcceptor::from(Arc::clone(&settings.server)).accept(socket));
        let stream = match tokio::time::timeout_at(deadline, handshake).await.ok()? {
            Ok(stream) => stream,
            Err(error) => {
                let cause = Failure(error.downcast::<rustls::Error>().ok()?);
                self.pages.note_failed_handshake(format!("{host}, over HTTP: {cause}"));
                return None;
            }
        };
        let certified_user = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).map(user_of);
        self.serve(stream, Link::Tls { certified_user }, place).await
    }

    async fn serve(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        link: Link,
        place: Place,
    ) -> Option<()> {
        let respond = service_fn(|request| {
            let (server, link, place) = (Arc::clone(&self), link.clone(), Arc::clone(&place));
            async move {
                let (status, body) = match server.answer(request, link, &place).await {
                    Ok(body) => (StatusCode::OK, body),
                    Err((status, reason)) => (status, reason + "\n"),
                };
                let mut response =
                    Response::builder().status(status).header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
                if status == StatusCode::UNAUTHORIZED {
                    response = response.header(WWW_AUTHENTICATE, "Basic realm=\"tickspool\"");
                }
                Ok::<_, Infallible>(response.body(body).expect("the headers are valid"))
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
        settings.serve_connection(TokioIo::new(stream), respond).await.ok()
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>, link: Link, place: &Place) -> Result<String, Refusal> {
        let authorization = request.headers().get(AUTHORIZATION).cloned();
        let (places, find): (_, Page) = match request.uri().path() {
            _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
                return Err((StatusCode::METHOD_NOT_ALLOWED, "this listener is read-only".into()));
            }
            "/metrics" => (&self.scrapes, Box::new(move |pages| pages.metrics(link, authorization))),
            "/healthz" => (&self.health_checks, Box::new(Pages::liveness)),
            "/readyz" => (&self.health_checks, Box::new(Pages::readiness)),
            _ => return Err((StatusCode::NOT_FOUND, "there are /metrics, /healthz and /readyz".into())),
        };
        if Arc::clone(places).try_acquire_owned().map(|permit| place.set(permit)).is_err() {
            return Err(pages::unavailable(format!("the limit is {ANSWERS_MAX} such requests at once")));
        }
        tokio::task::spawn_blocking(move || find(&self.pages)).await.map_err(pages::unavailable)?
    }
}
