//! `tickspool top` on a pseudo-terminal, against a real broker.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

use crate::harness::{Broker, Process, QUEUE, numbered, until};

const LEAVE_ALTERNATE_SCREEN: &str = "\u{1b}[?1049l";

/// The user's end, and the program's.
fn terminal() -> (File, OwnedFd) {
    let (mut user, mut program) = (0, 0);
    let size = libc::winsize { ws_row: 24, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the pointers are to locals, or null where that is allowed. On success both descriptors are new, and ours.
    unsafe {
        assert_eq!(libc::openpty(&mut user, &mut program, null_mut(), null(), &size), 0);
        (File::from_raw_fd(user), OwnedFd::from_raw_fd(program))
    }
}

#[test]
fn it_follows_a_broker_through_a_restart_and_gives_the_terminal_back() {
    let broker = Broker::start();
    broker.post(QUEUE, &numbered(37, 10));
    let (mut user, program) = terminal();
    let top = Process::start_with(&["top", "--interval", "100ms", "--broker", &broker.address], |command| {
        command.stdin(program.try_clone().unwrap()).stdout(program);
        // SAFETY: the closure makes one system call, which takes no pointer. It parts the child from our own terminal.
        unsafe { command.pre_exec(|| if libc::setsid() < 0 { Err(std::io::Error::last_os_error()) } else { Ok(()) }) };
    });
    let (shown, mut reader) = (Arc::new(Mutex::new(Vec::new())), user.try_clone().unwrap());
    let (sink, mut chunk) = (Arc::clone(&shown), [0; 4096]);
    std::thread::spawn(move || {
        while let Ok(count @ 1..) = reader.read(&mut chunk) {
            sink.lock().unwrap().extend(&chunk[..count]);
        }
    });
    let see = |text: &str| until(text, || String::from_utf8_lossy(&shown.lock().unwrap()).find(text));

    see("local.priority/test");
    see("370B");
    let broker = broker.crash();
    broker.post("bmq://local.priority/later", &["one"]);
    see("local.priority/later");
    user.write_all(b"q").unwrap();
    top.end().success();
    see(LEAVE_ALTERNATE_SCREEN);
}

#[test]
fn without_a_terminal_it_says_what_a_script_can_use() {
    Broker::start().command(&["top"]).end().assert_failure("queue list --json");
}
