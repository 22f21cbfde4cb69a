//! The broker's first message on the socket. It is `TSPL-IPC` and a version byte, with the region's file attached.
//! A refusal has no file, and its reason follows as text.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

const MAGIC: &[u8] = b"TSPL-IPC";
/// It fixes the region's layout.
const VERSION: u8 = 1;
const GREETING_BYTES_MAX: usize = 512;
const FLAGS: SendFlags = SendFlags::NOSIGNAL.union(SendFlags::DONTWAIT);

/// A new socket has room for either message, so neither is ever cut short.
pub(super) fn offer(socket: &UnixStream, file: BorrowedFd<'_>) -> io::Result<()> {
    let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    rustix::net::sendmsg(socket, &[IoSlice::new(MAGIC), IoSlice::new(&[VERSION])], &mut control, FLAGS)?;
    Ok(())
}

pub(super) fn refuse(socket: &UnixStream, reason: &str) {
    // It fails only for a client that has gone.
    let _ = rustix::net::send(socket, &[MAGIC, &[VERSION], reason.as_bytes()].concat(), FLAGS);
}

/// Gives the region's file, or `WouldBlock` until the greeting has come.
pub(super) fn receive(socket: &UnixStream) -> io::Result<OwnedFd> {
    let (mut bytes, mut space) = ([0; GREETING_BYTES_MAX], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let cause = match (bytes[..received.bytes].strip_prefix(MAGIC), file) {
        (Some([VERSION, ..]), Some(file)) => return Ok(file),
        _ if received.bytes == 0 => "closed by the broker".to_owned(),
        _ if received.flags.contains(ReturnFlags::CTRUNC) => {
            "this process cannot be passed the shared memory; raise its limit on open files".to_owned()
        }
        (Some([VERSION, reason @ ..]), None) => String::from_utf8_lossy(reason).escape_debug().to_string(),
        (Some([version, ..]), _) => {
            format!("its shared memory is of version {version}, and this client's of {VERSION}; upgrade the older")
        }
        _ => "that socket is not a Tickspool broker's".to_owned(),
    };
    Err(io::Error::other(cause))
}
