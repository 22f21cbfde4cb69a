//! The socket: who may use it, and what a start does with whatever is at its path.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use tickspool_tests::{Broker, Domain, QUEUE, Setup};

use super::setup;
use crate::assert_mentions;

#[track_caller]
fn refusal_of(path: &Path) -> String {
    let cause = Setup::default().flag("--listen-ipc", path.display()).try_start(|_| {}).unwrap_err();
    assert_mentions(&cause, &["--listen-ipc", path.to_str().unwrap()]);
    cause
}

#[track_caller]
fn assert_serves(broker: &Broker) {
    broker.producer(QUEUE).post("hello");
    broker.consumer(QUEUE).consume(["hello"]);
}

/// A group that this process may give a file to. It is not the one that new files get, if there is another.
fn some_group() -> u32 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let ids = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().split_whitespace();
    let (is_root, own) = (ids("Uid:").nth(1) == Some("0"), ids("Gid:").nth(1).unwrap());
    if is_root { 1 } else { ids("Groups:").find(|&id| id != own).unwrap_or(own).parse().unwrap() }
}

#[test]
fn it_is_private_to_the_brokers_user_unless_a_group_is_named() {
    let mut broker = setup(Domain::priority()).start();
    assert_eq!(broker.socket_path().metadata().unwrap().mode() & 0o7777, 0o600);
    broker.stop();
    broker.set_flags("--ipc-group", [some_group()]);
    broker.start();
    let socket = broker.socket_path().metadata().unwrap();
    assert_eq!((socket.mode() & 0o7777, socket.gid()), (0o660, some_group()));
    assert_serves(&broker);

    let alone = Setup::default().flag("--ipc-group", some_group()).try_start(|_| {});
    assert_mentions(&alone.unwrap_err(), &["--ipc-group needs --listen-ipc"]);
}

#[test]
fn one_that_a_crash_has_left_is_replaced_and_a_clean_stop_leaves_none() {
    let mut broker = setup(Domain::priority()).start();
    broker.kill();
    assert!(broker.socket_path().metadata().unwrap().file_type().is_socket());
    broker.start();
    assert_serves(&broker);
    broker.stop();
    assert!(!broker.socket_path().exists());
}

#[test]
fn that_of_a_live_broker_is_never_replaced_even_while_it_is_frozen_and_has_lost_its_lock_file() {
    let broker = setup(Domain::priority()).start();
    let path = broker.socket_path();
    assert_mentions(&refusal_of(&path), &["another broker listens there"]);
    fs::remove_file(path.with_added_extension("lock")).unwrap();
    broker.freeze();
    assert_mentions(&refusal_of(&path), &["listens there"]);
    broker.thaw();
    assert_serves(&broker);
}

#[test]
fn a_file_or_another_programs_socket_at_the_path_is_left_alone() {
    let setup = setup(Domain::priority());
    let [file, link, socket] = ["file", "link", "socket"].map(|name| setup.socket_path().with_file_name(name));
    fs::write(&file, "precious").and_then(|()| std::os::unix::fs::symlink(&file, &link)).unwrap();
    for path in [&file, &link] {
        assert_mentions(&refusal_of(path), &["not a socket"]);
        assert_eq!(fs::read_to_string(path).unwrap(), "precious");
    }
    let _listener = UnixListener::bind(&socket).unwrap();
    assert_mentions(&refusal_of(&socket), &["another program listens there"]);
    UnixStream::connect(&socket).unwrap();
}

#[test]
fn a_path_that_is_too_long_or_lacks_its_folder_is_refused_by_name() {
    let setup = setup(Domain::priority());
    let socket = setup.socket_path();
    let of_length = |bytes: usize| format!("{:x<bytes$}", socket.to_str().unwrap());
    assert_mentions(&refusal_of(of_length(108).as_ref()), &["107 bytes"]);
    assert_mentions(&refusal_of(&socket.with_file_name("missing/broker.sock")), &["folder does not exist"]);

    let _broker = setup.flag("--listen-ipc", of_length(107)).start();
    tickspool_client::Client::connect(format!("ipc:{}", of_length(107))).unwrap().close().unwrap();
}
