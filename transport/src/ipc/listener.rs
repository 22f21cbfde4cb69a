//! The socket at which a broker hands out shared memory, and who may use it.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};

use super::greeting;
use super::stream::{IpcStream, socket_address, unix_socket};

/// The most clients of one listener at once. Their regions come to 2 GiB.
pub const CLIENTS_MAX: usize = 4096;
/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

/// A non-blocking listener. Its socket is removed when it is dropped.
#[derive(Debug)]
pub struct IpcListener {
    socket: UnixListener,
    path: PathBuf,
    /// Whoever has locked `PATH.lock` owns the path, so two brokers that start together cannot both take it over.
    _lock: File,
    /// Each client holds a share.
    places: Arc<()>,
}

impl IpcListener {
    /// Finds what would make [`bind`](Self::bind) fail whether or not another broker is there. It changes nothing.
    pub fn check_path(path: &Path) -> io::Result<()> {
        socket_address(path)?;
        match path.symlink_metadata() {
            Ok(found) if found.file_type().is_socket() => Ok(()),
            Ok(_) => Err(io::Error::other("something that is not a socket is there")),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            Err(_) if std::path::absolute(path)?.parent().is_some_and(Path::is_dir) => Ok(()),
            Err(_) => Err(io::Error::other("its folder does not exist")),
        }
    }

    /// Listens for this process's user, and for the members of `group` if there is one. It replaces a socket that
    /// nobody listens on.
    pub fn bind(path: &Path, group: Option<u32>) -> io::Result<Self> {
        Self::check_path(path)?;
        let lock = lock(path)?;
        remove_stale(path)?;
        let socket = OwnedFd::from(unix_socket()?);
        rustix::net::bind(&socket, &socket_address(path)?)?;
        let listener = Self { socket: socket.into(), path: path.to_owned(), _lock: lock, places: Arc::default() };
        // Nobody can connect before the call to listen, so the mode that the umask gave is never in force.
        std::os::unix::fs::lchown(path, None, group).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot give it to the group, which this user must be in: {error}"))
        })?;
        fs::set_permissions(path, Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 }))?;
        rustix::net::listen(&listener.socket, BACKLOG)?;
        Ok(listener)
    }

    /// Where its socket is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The next client, with its process id. `QuotaExceeded` means that one was refused for the limit on their number,
    /// and `ConnectionAborted` that one has gone.
    pub fn accept(&self) -> io::Result<(IpcStream, u32)> {
        let (socket, _) = self.socket.accept()?;
        if Arc::strong_count(&self.places) > CLIENTS_MAX {
            let reason = format!("the limit is {CLIENTS_MAX} clients over shared memory; close some, or use TCP");
            greeting::refuse(&socket, &reason);
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, reason));
        }
        let pid = peer_pid(socket.as_fd());
        match IpcStream::offer(socket, Some(Arc::clone(&self.places))) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(io::ErrorKind::ConnectionAborted.into()),
            outcome => Ok((outcome?, pid)),
        }
    }
}

impl AsFd for IpcListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for IpcListener {
    fn drop(&mut self) {
        // If it stays, the next start replaces it.
        let _ = fs::remove_file(&self.path);
    }
}

/// It is 0 for a process in a container that this one cannot see into.
fn peer_pid(socket: BorrowedFd<'_>) -> u32 {
    nix::sys::socket::getsockopt(&socket, nix::sys::socket::sockopt::PeerCredentials).map_or(0, |it| it.pid() as u32)
}

fn lock(path: &Path) -> io::Result<File> {
    let flags = OFlags::CREATE | OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path.with_added_extension("lock"), flags, Mode::RUSR | Mode::WUSR)?);
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(io::Error::new(io::ErrorKind::AddrInUse, "another broker listens there")),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// The lock alone is no proof that a socket is stale: it may be another program's, or its lock file may have been removed.
fn remove_stale(path: &Path) -> io::Result<()> {
    match IpcStream::connect(path) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => match fs::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        },
        _ => Err(io::Error::new(io::ErrorKind::AddrInUse, "another program listens there, or another user owns it")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_live_socket_is_never_replaced_even_without_its_lock_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("broker.sock");
        drop(UnixListener::bind(&path).unwrap());
        let first = IpcListener::bind(&path, None).unwrap();
        assert_eq!(IpcListener::bind(&path, None).unwrap_err().kind(), io::ErrorKind::AddrInUse);
        fs::remove_file(folder.path().join("broker.sock.lock")).unwrap();
        assert_eq!(IpcListener::bind(&path, None).unwrap_err().kind(), io::ErrorKind::AddrInUse);

        // The second attempt looked by connecting, and has gone.
        assert_eq!(first.accept().unwrap_err().kind(), io::ErrorKind::ConnectionAborted);
        let client = IpcStream::connect(&path).unwrap();
        assert_eq!(first.accept().unwrap().1, std::process::id());
        client.establish().unwrap();
        drop(first);
        assert!(!path.exists());
    }
}
