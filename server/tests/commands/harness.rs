//! Starts brokers and commands, and ends them when a test does.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tickspool_client::{Client, Message, QueueOptions};

pub(crate) const QUEUE: &str = "bmq://local.priority/test";
/// Only a test that is failing waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) fn folder() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub(crate) fn until<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub(crate) fn signal(process: u32, signal: libc::c_int) {
    // SAFETY: `kill` takes no pointers.
    assert_eq!(unsafe { libc::kill(process as libc::pid_t, signal) }, 0);
}

/// The lines `1` to `count`, padded to `width`.
pub(crate) fn numbered(count: usize, width: usize) -> Vec<String> {
    (1..=count).map(|number| format!("{number:0width$}")).collect()
}

/// A `tickspool` that is killed when this is dropped.
pub(crate) struct Process {
    child: Child,
    errors: tempfile::NamedTempFile,
}

#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) code: Option<i32>,
    pub(crate) output: String,
    pub(crate) errors: String,
}

impl Ended {
    /// Its standard output, provided that it succeeded.
    #[track_caller]
    pub(crate) fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.output
    }

    #[track_caller]
    pub(crate) fn assert_failure(&self, cause: &str) {
        assert!(matches!(self.code, Some(1 | 2)) && self.errors.contains(cause), "no {cause:?} in {self:?}");
    }
}

impl Process {
    pub(crate) fn start(arguments: &[&str]) -> Self {
        Self::start_with(arguments, |_| {})
    }

    pub(crate) fn start_with(arguments: &[&str], prepare: impl FnOnce(&mut Command)) -> Self {
        let errors = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_tickspool"));
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors.reopen().unwrap());
        prepare(&mut command);
        Self { child: command.spawn().unwrap(), errors }
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn input(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    pub(crate) fn output(&mut self) -> BufReader<ChildStdout> {
        BufReader::new(self.child.stdout.take().unwrap())
    }

    pub(crate) fn errors(&self) -> String {
        fs::read_to_string(self.errors.path()).unwrap()
    }

    /// Gives it all its input, and waits for its end.
    pub(crate) fn feed(mut self, bytes: impl Into<Vec<u8>>) -> Ended {
        let (mut input, bytes) = (self.input(), bytes.into());
        std::thread::spawn(move || input.write_all(&bytes));
        self.end()
    }

    pub(crate) fn end(mut self) -> Ended {
        let reader = self.child.stdout.take().map(|output| std::thread::spawn(|| std::io::read_to_string(output)));
        let status = until("a process to end", || self.child.try_wait().unwrap());
        let output = reader.map(|reader| reader.join().unwrap().unwrap()).unwrap_or_default();
        Ended { code: status.code(), output, errors: self.errors() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) struct Broker {
    process: Process,
    pub(crate) address: String,
    folder: TempDir,
}

impl Broker {
    /// A broker with the built-in domains.
    pub(crate) fn start() -> Self {
        Self::start_in(folder(), "127.0.0.1:0")
    }

    /// A broker whose `local.priority` holds only so many messages.
    pub(crate) fn with_quota(messages: u64) -> Self {
        let folder = folder();
        let limits = format!(r#"{{"messages": {messages}, "bytes": 1000000000}}"#);
        let definition = format!(
            r#"{{"definition": {{"parameters": {{
                "mode": {{"priority": {{}}}}, "consistency": {{"strong": {{}}}}, "messageTtl": 3600,
                "storage": {{"config": {{"fileBacked": {{}}}}, "domainLimits": {limits}, "queueLimits": {limits}}}
            }}}}}}"#
        );
        fs::create_dir(folder.path().join("domains")).unwrap();
        fs::write(folder.path().join("domains/local.priority.json"), definition).unwrap();
        Self::start_in(folder, "127.0.0.1:0")
    }

    fn start_in(folder: TempDir, address: &str) -> Self {
        let [data, domains] = ["data", "domains"].map(|name| folder.path().join(name));
        let mut arguments = vec!["serve", "--listen", address, "--journal-bytes", "256MiB", "--partitions", "1"];
        arguments.extend(["--admin-listen", "127.0.0.1:0", "--shutdown-timeout", "0s"]);
        arguments.extend(["--data-dir", data.to_str().unwrap()]);
        if domains.exists() {
            arguments.extend(["--domains", domains.to_str().unwrap()]);
        }
        let mut process = Process::start(&arguments);
        let line = process.output().lines().next().unwrap_or_else(|| panic!("{}", process.errors())).unwrap();
        Self { address: line.strip_prefix("listening on ").unwrap().into(), process, folder }
    }

    /// Kills it, and starts it again on the same port.
    pub(crate) fn crash(self) -> Self {
        drop(self.process);
        Self::start_in(self.folder, &self.address)
    }

    pub(crate) fn signal(&self, number: libc::c_int) {
        signal(self.process.id(), number);
    }

    /// Starts a client command against this broker.
    pub(crate) fn command(&self, arguments: &[&str]) -> Process {
        Process::start(&[arguments, &["--broker", &self.address]].concat())
    }

    pub(crate) fn post(&self, uri: &str, lines: &[impl AsRef<str>]) {
        let input: String = lines.iter().map(|line| format!("{}\n", line.as_ref())).collect();
        self.command(&["post", uri]).feed(input).success();
    }

    /// Takes every message that [`QUEUE`] holds. A marker posted behind them shows where they end.
    pub(crate) fn drain(&self) -> Vec<Message> {
        let mut client = Client::connect(&self.address).unwrap();
        let queue = client.open(QUEUE, QueueOptions::read_write()).unwrap();
        let marker = client.send(queue, "marker").unwrap();
        let mut messages = Vec::new();
        loop {
            let message = client.receive_timeout(PATIENCE).unwrap().expect("the marker never came");
            client.confirm(&message).unwrap();
            if message.guid() == marker {
                client.close().unwrap();
                return messages;
            }
            messages.push(message);
        }
    }

    pub(crate) fn drain_text(&self) -> Vec<String> {
        self.drain().iter().map(|message| String::from_utf8(message.payload().into()).unwrap()).collect()
    }
}
