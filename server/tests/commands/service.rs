//! `tickspool serve` as a service manager sees it: its notifications and its log.

use std::io::{BufRead, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use tickspool_client::{Client, QueueOptions};

use crate::harness::{Ended, PATIENCE, Process, QUEUE, folder, signal};

struct Service {
    process: Process,
    address: String,
    _folder: TempDir,
}

impl Service {
    fn start(flags: &[&str], prepare: impl FnOnce(&mut Command)) -> Self {
        let folder = folder();
        let usual = ["serve", "--listen", "127.0.0.1:0", "--journal-bytes", "256MiB", "--partitions", "1"];
        let flags = [flags, &["--admin-listen", "127.0.0.1:0"]].concat();
        let mut process =
            Process::start_with(&[&usual, &flags[..]].concat(), |it| prepare(it.current_dir(folder.path())));
        let line = process.output().lines().next().unwrap_or_else(|| panic!("{}", process.errors())).unwrap();
        Self { address: line.strip_prefix("listening on ").unwrap().into(), process, _folder: folder }
    }

    /// Each visit draws one warning.
    fn offend(&self, visits: usize) {
        for _ in 0..visits {
            let mut socket = TcpStream::connect(&self.address).unwrap();
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            socket.write_all(&[0; 8]).unwrap();
            socket.read_to_end(&mut Vec::new()).expect("the broker should hang up");
        }
    }

    fn assert_serves(&self) {
        let mut client = Client::connect(&self.address).unwrap();
        let queue = client.open(QUEUE, QueueOptions::writer()).unwrap();
        client.send(queue, "hello").unwrap();
        client.close().unwrap();
    }

    fn stop(self) -> Ended {
        signal(self.process.id(), libc::SIGTERM);
        let ended = self.process.end();
        assert_eq!(ended.code, Some(0), "{ended:?}");
        ended
    }
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// A pipe that has no room, and the bytes that fill it.
fn full_pipe() -> (std::io::PipeReader, std::io::PipeWriter, usize) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    // SAFETY: the call takes no pointer.
    let capacity = usize::try_from(unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_GETPIPE_SZ) }).unwrap();
    writer.write_all(&vec![b'\n'; capacity]).unwrap();
    (reader, writer, capacity)
}

#[test]
fn a_service_manager_hears_when_it_is_ready_and_when_it_stops() {
    let (folder, name) = (tempfile::tempdir().unwrap(), format!("tickspool-test-{}", std::process::id()));
    let path = folder.path().join("notify");
    for (variable, address) in [
        (path.display().to_string(), SocketAddr::from_pathname(&path)),
        (format!("@{name}"), SocketAddr::from_abstract_name(&name)),
    ] {
        let manager = UnixDatagram::bind_addr(&address.unwrap()).unwrap();
        manager.set_read_timeout(Some(PATIENCE)).unwrap();
        let hear = || {
            let mut bytes = [0; 256];
            let count = manager.recv(&mut bytes).unwrap();
            String::from_utf8_lossy(&bytes[..count]).into_owned()
        };
        let service = Service::start(&[], |command| _ = command.env("NOTIFY_SOCKET", variable));
        assert_eq!(hear(), format!("READY=1\nSTATUS=listening on {}", service.address));
        service.assert_serves();
        service.stop();
        assert_eq!(hear(), "STOPPING=1");
    }
}

#[test]
fn a_json_log_has_codes_as_fields_and_counts_what_it_holds_back() {
    let service = Service::start(&["--log-format", "json", "--log-level", "warn"], |_| {});
    service.offend(100);
    let mut lines = json_lines(&service.stop().errors);
    assert!(lines.iter().all(|line| line["level"] == "warn"), "{lines:?}");
    lines.retain(|line| line["code"] == "PROTOCOL_ERROR");
    assert!(lines.len() < 100);
    assert_eq!(lines.iter().map(|line| line["repeats"].as_u64().unwrap_or(1)).sum::<u64>(), 100);
}

#[test]
fn a_json_log_has_the_cause_of_a_failed_start() {
    let folder = folder();
    let arguments = ["serve", "--log-format", "json", "--domains", "nowhere"];
    let ended = Process::start_with(&arguments, |command| _ = command.current_dir(folder.path())).end();
    ended.assert_failure("nowhere");
    assert_eq!(Vec::from_iter(json_lines(&ended.errors).iter().map(|line| &line["code"])), ["FATAL"]);
}

#[test]
fn a_log_that_nobody_reads_holds_up_neither_clients_nor_a_stop() {
    let (_reader, writer, _) = full_pipe();
    let service = Service::start(&[], |command| _ = command.stderr(writer));
    service.offend(3);
    service.assert_serves();
    service.stop();
}

#[test]
fn lines_that_a_stalled_reader_misses_are_counted() {
    let (reader, writer, filling) = full_pipe();
    let service = Service::start(&[], |command| _ = command.stderr(writer));
    service.offend(4500);
    let log = std::thread::spawn(move || std::io::read_to_string(reader).unwrap().split_off(filling));
    service.stop();
    let log = log.join().unwrap();
    assert!(log.contains("ERROR LOG_DROPPED: ") && log.contains("more like it"), "{log}");
}
