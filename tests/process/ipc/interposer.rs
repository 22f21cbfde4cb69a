//! Stands between a broker's socket and one client, and so gets hold of the memory that they share.

use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use tickspool_client::{Config, PollClient};
use tickspool_tests::{Broker, PATIENCE};

/// A client that does not reconnect, and the file of its region.
pub(super) fn connect(broker: &Broker) -> (PollClient, File) {
    let path = broker.socket_path().with_file_name("interposer.sock");
    let listener = UnixListener::bind(&path).unwrap();
    let config = Config::new(format!("ipc:{}", path.display())).connect_timeout(PATIENCE).request_timeout(PATIENCE);
    let upstream = UnixStream::connect(broker.socket_path()).unwrap();
    let interposer = thread::spawn(move || {
        let (downstream, _) = listener.accept().unwrap();
        let region = pass_greeting(&upstream, &downstream);
        relay_wakeups(&upstream, &downstream);
        relay_wakeups(&downstream, &upstream);
        region
    });
    let client = PollClient::connect(config.reconnect(false)).unwrap();
    fs::remove_file(path).unwrap();
    (client, interposer.join().unwrap())
}

fn pass_greeting(broker: &UnixStream, client: &UnixStream) -> File {
    let (mut bytes, mut space) = ([0; 512], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received =
        rustix::net::recvmsg(broker, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC);
    let length = received.unwrap().bytes;
    let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else { panic!("no file was passed") };
    let region = File::from(files.next().unwrap());

    let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [region.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
    rustix::net::sendmsg(client, &[IoSlice::new(&bytes[..length])], &mut control, SendFlags::NOSIGNAL).unwrap();
    region
}

/// The thread ends when either side closes, and passes that on.
fn relay_wakeups(from: &UnixStream, to: &UnixStream) {
    let [mut from, mut to] = [from, to].map(|socket| socket.try_clone().unwrap());
    thread::spawn(move || {
        let _ = io::copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Both);
    });
}
