//! A socket that clients connect to.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use tickspool_shard::runtime::{Socket, keepalive};
use tickspool_transport::ipc::IpcListener;
use tickspool_wire::admin::ClientAddress;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

pub(super) enum Entrance {
    Tcp { socket: TcpListener, heartbeat_interval: Duration },
    Ipc { socket: IpcListener, last_number: u32 },
}

impl Entrance {
    pub(super) fn tcp(address: SocketAddr, heartbeat_interval: Duration) -> io::Result<Self> {
        let socket = TcpListener::bind(address)?;
        rustix::net::listen(&socket, BACKLOG)?;
        socket.set_nonblocking(true)?;
        Ok(Self::Tcp { socket, heartbeat_interval })
    }

    pub(super) fn tcp_address(&self) -> Option<SocketAddr> {
        if let Self::Tcp { socket, .. } = self { socket.local_addr().ok() } else { None }
    }

    /// After this many connections the node thread turns to its other work, however fast more arrive.
    pub(super) fn accepts_per_turn(&self) -> usize {
        match self {
            Self::Tcp { .. } => 1024,
            // Each has its memory zeroed and mapped.
            Self::Ipc { .. } => 32,
        }
    }

    /// `ConnectionAborted` means that a client has gone already, and `QuotaExceeded` that one has been refused.
    pub(super) fn accept(&mut self) -> io::Result<(Socket, ClientAddress)> {
        match self {
            Self::Tcp { socket, heartbeat_interval } => {
                let (client, address) = socket.accept()?;
                let prepared = client.set_nonblocking(true).and(client.set_nodelay(true));
                prepared
                    .and(keepalive::enable(&client, *heartbeat_interval))
                    .or(Err(io::ErrorKind::ConnectionAborted))?;
                Ok((client.into(), address.into()))
            }
            Self::Ipc { socket, last_number } => {
                let (client, pid) = socket.accept()?;
                *last_number = last_number.wrapping_add(1);
                Ok((client.into(), ClientAddress::Ipc { pid, number: *last_number }))
            }
        }
    }
}

impl AsFd for Entrance {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp { socket, .. } => socket.as_fd(),
            Self::Ipc { socket, .. } => socket.as_fd(),
        }
    }
}
