//! The read-only HTTP listener: `/metrics`, `/healthz` and `/readyz`, one request to a connection.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use super::{Desk, Workers, metrics};

const THREADS: usize = 4;
const WAITING_MAX: usize = 64;
/// A request must come within this many reads, each of which waits this long. So a slow one holds a thread briefly.
const READS_MAX: usize = 4;
const READ_PATIENCE: Duration = Duration::from_secs(1);
const WRITE_PATIENCE: Duration = Duration::from_secs(10);
const REQUEST_BYTES_MAX: usize = 8 << 10;

pub(crate) fn serve_http(listener: TcpListener, desk: Desk) -> io::Result<()> {
    let workers = Workers::start("http", THREADS, WAITING_MAX)?;
    let accept = move || {
        for socket in listener.incoming() {
            let desk = desk.clone();
            match socket {
                // A connection that finds no room, or breaks, concerns only its client.
                Ok(socket) => _ = workers.offer(move || drop(answer(&socket, &desk))),
                #[expect(clippy::disallowed_methods, reason = "this thread is for blocking")]
                Err(_) => std::thread::sleep(READ_PATIENCE),
            }
        }
    };
    std::thread::Builder::new().name("http-listener".to_owned()).spawn(accept).map(drop)
}

fn answer(mut socket: &TcpStream, desk: &Desk) -> io::Result<()> {
    socket.set_read_timeout(Some(READ_PATIENCE))?;
    socket.set_write_timeout(Some(WRITE_PATIENCE))?;
    let request = read_request(socket)?;
    let (status, body) =
        match request.as_ref().map(|(method, path)| (method.as_str(), path.split('?').next().unwrap_or(""))) {
            Some(("GET" | "HEAD", path)) => route(path, desk),
            Some(_) => ("405 Method Not Allowed", "this listener is read-only\n".to_owned()),
            None => ("400 Bad Request", format!("give an HTTP request of up to {REQUEST_BYTES_MAX} bytes\n")),
        };
    let kind = "text/plain; version=0.0.4; charset=utf-8";
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    socket.write_all(head.as_bytes())?;
    if request.is_some_and(|(method, _)| method == "HEAD") { Ok(()) } else { socket.write_all(body.as_bytes()) }
}

/// The method and the path.
fn read_request(mut socket: &TcpStream) -> io::Result<Option<(String, String)>> {
    let (mut bytes, mut length) = ([0; REQUEST_BYTES_MAX], 0);
    for _ in 0..READS_MAX {
        length += socket.read(&mut bytes[length..])?;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..length]) {
            Ok(httparse::Status::Partial) => {}
            Ok(httparse::Status::Complete(_)) => {
                return Ok(request.method.map(Into::into).zip(request.path.map(Into::into)));
            }
            Err(_) => break,
        }
    }
    Ok(None)
}

fn route(path: &str, desk: &Desk) -> (&'static str, String) {
    let ok = |()| "ok\n".to_owned();
    let outcome = match path {
        "/metrics" => metrics::scrape(desk),
        "/healthz" => desk
            .samples()
            .and_then(|(_, silent)| if silent == 0 { Ok(()) } else { Err(format!("{silent} shards do not answer")) })
            .map(ok),
        "/readyz" => desk.ask_host(|broker| broker.readiness()).flatten().map(ok),
        _ => return ("404 Not Found", "there are /metrics, /healthz and /readyz\n".to_owned()),
    };
    outcome.map_or_else(|reason| ("503 Service Unavailable", reason + "\n"), |body| ("200 OK", body))
}
