//! Finds out from TCP that a client's machine is gone, which for an SDK without heartbeats nothing else can tell.
//!
//! Keepalive probes cover only a connection with nothing to send. `TCP_USER_TIMEOUT` would cover the rest, but it also
//! ends a connection whose window stays closed, and so would drop a live consumer that is not reading for a while. So
//! the broker reads the kernel's counters instead: a live machine answers every retransmission and window probe.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::net::sockopt;

/// `TCP_RTO_MAX_MS`, from Linux 6.15, which the libc crate does not name yet.
const TCP_RTO_MAX_MS: libc::c_int = 44;
/// TCP's own timers run in hundreds of milliseconds and in seconds, so a shorter silence proves nothing.
const SILENCE_MIN: Duration = Duration::from_secs(2);
/// One packet may have been sent only a moment ago, or its answer may have been lost.
const UNANSWERED_MIN: u8 = 2;

/// Has the kernel probe the peer about once in each `interval` in which it hears nothing.
pub fn enable(socket: &TcpStream, interval: Duration) -> io::Result<()> {
    let interval = interval.clamp(Duration::from_secs(1), Duration::from_secs(3600));
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, 5 * interval)?;
    sockopt::set_tcp_keepintvl(socket, interval)?;
    sockopt::set_tcp_keepcnt(socket, 6)?;
    // Probes of a closed window otherwise grow to two minutes apart, as they still do where the kernel refuses this.
    let milliseconds = interval.as_millis().min(120_000) as libc::c_int;
    // SAFETY: the pointer and the length are those of one integer, which outlives the call.
    unsafe {
        let (value, length) = ((&raw const milliseconds).cast(), size_of_val(&milliseconds) as libc::socklen_t);
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RTO_MAX_MS, value, length);
    }
    Ok(())
}

/// Whether nothing has come from the peer for `silence`, although the kernel has asked it more than once.
pub(super) fn is_unreachable(socket: &TcpStream, silence: Duration) -> bool {
    // SAFETY: the structure holds only integers, so zeros are a valid value. The kernel writes at most `length` bytes
    // of it, and both outlive the call.
    let (result, info) = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (value, mut length) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
        (libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, value, &raw mut length), info)
    };
    let heard = Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into());
    result == 0 && info.tcpi_retransmits.max(info.tcpi_probes) >= UNANSWERED_MIN && heard >= silence.max(SILENCE_MIN)
}
