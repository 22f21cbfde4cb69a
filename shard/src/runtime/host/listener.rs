//! The socket that clients connect to.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use rustix::net::sockopt;

use crate::runtime::BrokerError;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

pub(super) struct Listener {
    pub(super) socket: TcpListener,
    /// Clients may be waiting, and no edge will say so.
    pub(super) has_failed: bool,
}

impl Listener {
    pub(super) fn bind(address: SocketAddr) -> Result<Self, BrokerError> {
        let bind = || {
            let socket = TcpListener::bind(address)?;
            rustix::net::listen(&socket, BACKLOG)?;
            socket.set_nonblocking(true)?;
            Ok(Self { socket, has_failed: false })
        };
        bind().map_err(|cause| BrokerError::Listen { address, cause })
    }

    /// New clients are refused from here on, and so try another node at once.
    pub(super) fn close(&mut self) {
        // It fails only for a socket that is not listening.
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Read);
        self.has_failed = false;
    }

    pub(super) fn accept(&mut self) -> Option<(TcpStream, SocketAddr)> {
        loop {
            match self.socket.accept() {
                // It fails only for a client that has gone already.
                Ok((socket, _)) if prepare(&socket).is_err() => {}
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                    if !std::mem::replace(&mut self.has_failed, true) {
                        tracing::error!("ACCEPT_FAILED: new clients have to wait: {error}; check `ulimit -n`");
                    }
                    return None;
                }
                accepted => {
                    self.has_failed = false;
                    return accepted.ok();
                }
            }
        }
    }
}

fn prepare(socket: &TcpStream) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    socket.set_nodelay(true)?;
    // The Java SDK cannot take heartbeats, so this is all that notices when its machine is gone.
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(15))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(5))?;
    Ok(sockopt::set_tcp_keepcnt(socket, 3)?)
}
