//! `tickspool top` on a pseudo-terminal, against a real broker.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::sync::{Arc, Mutex};

use crate::harness::{Broker, Process, QUEUE, numbered, until};

const LEAVE_ALTERNATE_SCREEN: &str = "\u{1b}[?1049l";

/// The user's end, and the program's.
fn terminal() -> (File, OwnedFd) {
    let size = libc::winsize { ws_row: 24, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 };
    // Unlike `openpty`, this sets close-on-exec, so that no child keeps the user's end open.
    let user = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx").unwrap();
    // SAFETY: the one pointer is to a local. On success the descriptor is new, and ours.
    unsafe {
        assert_eq!((libc::unlockpt(user.as_raw_fd()), libc::ioctl(user.as_raw_fd(), libc::TIOCSWINSZ, &size)), (0, 0));
        let program = libc::ioctl(user.as_raw_fd(), libc::TIOCGPTPEER, libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC);
        assert!(program >= 0);
        (user, OwnedFd::from_raw_fd(program))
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
fn it_ends_when_its_terminal_is_closed() {
    let broker = Broker::start();
    let (mut user, program) = terminal();
    let top = Process::start_with(&["top", "--broker", &broker.address], |command| {
        command.stdin(program.try_clone().unwrap()).stdout(program.try_clone().unwrap()).stderr(program);
        let take_terminal = || {
            // SAFETY: neither call takes a pointer. They make the terminal the child's own, which then sends it SIGHUP.
            let is_taken = unsafe { libc::setsid() >= 0 && libc::ioctl(0, libc::TIOCSCTTY, 0) == 0 };
            if is_taken { Ok(()) } else { Err(std::io::Error::last_os_error()) }
        };
        // SAFETY: the closure makes only system calls.
        unsafe { command.pre_exec(take_terminal) };
    });
    user.read_exact(&mut [0; 100]).unwrap();
    drop(user);
    assert!(matches!(top.end().code, Some(0 | 1)));
}

#[test]
fn without_a_terminal_it_says_what_a_script_can_use() {
    Broker::start().command(&["top"]).end().assert_failure("queue list --json");
}
