//! Clients that connect, do a full TLS handshake and leave, on a fixed schedule.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use anyhow::{Context, Result};
use rustls::client::Resumption;
use rustls::{ClientConfig, ClientConnection};
use tickspool_bench::{LocalBroker, on_core};
use tickspool_transport::tls::pem::PemFile;
use tickspool_transport::tls::{TlsLayer, provider};

pub(super) const HANDSHAKES_PER_SECOND: u32 = 500;
/// So many handshakes can be under way at once, so that one slow answer does not lower the rate.
const THREADS: u32 = 4;
const TIMEOUT: Duration = Duration::from_secs(10);

/// How readily the flood's threads get a core that another thread wants.
#[derive(Clone, Copy)]
pub(super) enum Priority {
    Idle,
    Nice(i32),
}

impl Priority {
    pub(super) fn raised(self) -> Option<Self> {
        match self {
            Self::Idle => Some(Self::Nice(19)),
            Self::Nice(11..) => Some(Self::Nice(10)),
            Self::Nice(1..) => Some(Self::Nice(0)),
            Self::Nice(_) => None,
        }
    }

    fn apply_to_this_thread(self) -> io::Result<()> {
        match self {
            // A niceness is added, since a thread may not go below the one that the program was started with.
            Self::Nice(increment) => Ok(rustix::process::nice(increment).map(drop)?),
            Self::Idle => {
                // SAFETY: the structure is of integers, for which zeros are valid, and the call only reads it.
                let status = unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) };
                if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
            }
        }
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Idle => out.write_str("SCHED_IDLE"),
            Self::Nice(increment) => write!(out, "nice {increment}"),
        }
    }
}

pub(super) struct Flood {
    address: SocketAddr,
    /// It is shared, where a real client would read the authority's file for each connection.
    config: Arc<ClientConfig>,
    core: usize,
}

impl Flood {
    pub(super) fn new(broker: &LocalBroker, core: usize) -> Result<Self> {
        let authorities = PemFile::read(broker.authority().context("the broker has no TLS")?)?.authorities()?;
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(authorities)
            .with_no_client_auth();
        config.resumption = Resumption::disabled();
        Ok(Self { address: broker.address(), config: Arc::new(config), core })
    }

    /// Floods the broker while `work` runs. It also returns the handshakes that were completed in each second.
    pub(super) fn during<T>(&self, priority: Priority, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        let (began, is_over) = (Instant::now(), &AtomicBool::new(false));
        thread::scope(|scope| {
            let threads = Vec::from_iter((0..THREADS).map(|index| {
                let first_due = began + Duration::from_secs(index.into()) / HANDSHAKES_PER_SECOND;
                scope.spawn(move || on_core(self.core, || Ok(self.repeat(priority, first_due, is_over)))?)
            }));
            let result = work();
            is_over.store(true, Relaxed);
            let seconds = began.elapsed().as_secs_f64();
            let counts = threads.into_iter().map(|thread| thread.join().expect("the flood does not panic"));
            Ok((result?, f64::from(counts.sum::<Result<u32>>()?) / seconds))
        })
    }

    /// Does one thread's share, and returns how many handshakes that was.
    fn repeat(&self, priority: Priority, first_due: Instant, is_over: &AtomicBool) -> Result<u32> {
        priority.apply_to_this_thread().with_context(|| format!("cannot run a thread at {priority}"))?;
        let (interval, mut count) = (Duration::from_secs(THREADS.into()) / HANDSHAKES_PER_SECOND, 0);
        loop {
            thread::sleep((first_due + interval * count).saturating_duration_since(Instant::now()));
            if is_over.load(Relaxed) {
                return Ok(count);
            }
            self.shake_hands().context("a handshake of the flood has failed")?;
            count += 1;
        }
    }

    fn shake_hands(&self) -> Result<()> {
        let socket = TcpStream::connect(self.address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        let mut layer = TlsLayer::new(ClientConnection::new(Arc::clone(&self.config), self.address.ip().into())?);
        layer.shake_hands_by(&socket, Instant::now() + TIMEOUT)?;
        layer.close(&socket);
        Ok(())
    }
}
