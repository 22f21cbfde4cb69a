//! Tells a service manager how the broker stands, by systemd's notification protocol.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use tickspool_core::{Code, Notice};
use tickspool_node::runtime::LogSink;

const PATIENCE: Duration = Duration::from_secs(1);

/// Sends lines such as `READY=1`, if whoever started us asked for them. A failure is no reason to stop serving.
pub(super) fn notify(state: &str, log: &LogSink) {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else { return };
    let send = || -> io::Result<usize> {
        let address = match name.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name)?,
            None => SocketAddr::from_pathname(&name)?,
        };
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.send_to_addr(state.as_bytes(), &address)
    };
    if let Err(error) = send() {
        log(Notice::warning(
            Code::NotifyFailed,
            format!("cannot tell the service manager at {name:?} of {state:?}: {error}"),
        ));
    }
}
