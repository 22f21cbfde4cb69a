//! A socket that clients connect to.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use tickspool_shard::runtime::{Socket, keepalive};
use tickspool_transport::Address;
use tickspool_transport::ipc::IpcListener;
use tickspool_wire::admin::ClientAddress;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

pub(super) enum Entrance {
    Tcp { socket: TcpListener, heartbeat_interval: Duration, is_tls: bool },
    Ipc { socket: IpcListener, last_number: u32 },
}

/// A new connection.
pub(super) enum Accepted {
    Ready(Arrival),
    NeedsHandshake(TcpStream, SocketAddr),
}

/// A connection that a shard could serve.
pub(super) struct Arrival {
    pub(super) socket: Socket,
    pub(super) address: ClientAddress,
    pub(super) certified_user: Option<String>,
}

impl Entrance {
    pub(super) fn tcp(address: SocketAddr, heartbeat_interval: Duration, is_tls: bool) -> io::Result<Self> {
        let socket = TcpListener::bind(address)?;
        rustix::net::listen(&socket, BACKLOG)?;
        socket.set_nonblocking(true)?;
        Ok(Self::Tcp { socket, heartbeat_interval, is_tls })
    }

    /// Where a client finds it.
    pub(super) fn address(&self) -> io::Result<Address> {
        Ok(match self {
            Self::Tcp { socket, is_tls: false, .. } => Address::Tcp(socket.local_addr()?.to_string()),
            Self::Tcp { socket, is_tls: true, .. } => Address::Tls(socket.local_addr()?.to_string()),
            Self::Ipc { socket, .. } => Address::Ipc(socket.path().to_owned()),
        })
    }

    pub(super) fn is_tls(&self) -> bool {
        matches!(self, Self::Tcp { is_tls: true, .. })
    }

    /// After this many connections the node thread turns to its other work, however fast more arrive.
    pub(super) fn accepts_per_turn(&self) -> usize {
        match self {
            Self::Tcp { is_tls: false, .. } => 1024,
            // Each of these is real work: a handshake, or memory to zero and map.
            Self::Tcp { is_tls: true, .. } | Self::Ipc { .. } => 32,
        }
    }

    /// `ConnectionAborted` means that a client has gone already, and `QuotaExceeded` that one has been refused.
    pub(super) fn accept(&mut self) -> io::Result<Accepted> {
        let (socket, address) = match self {
            Self::Tcp { socket, heartbeat_interval, is_tls } => {
                let (client, address) = socket.accept()?;
                let prepared = client.set_nonblocking(true).and(client.set_nodelay(true));
                prepared
                    .and(keepalive::enable(&client, *heartbeat_interval))
                    .or(Err(io::ErrorKind::ConnectionAborted))?;
                if *is_tls {
                    return Ok(Accepted::NeedsHandshake(client, address));
                }
                (client.into(), address.into())
            }
            Self::Ipc { socket, last_number } => {
                let (client, pid) = socket.accept()?;
                *last_number = last_number.wrapping_add(1);
                (client.into(), ClientAddress::Ipc { pid, number: *last_number })
            }
        };
        Ok(Accepted::Ready(Arrival { socket, address, certified_user: None }))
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
