//! A real broker process, with a loopback address and a folder of its own.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use tempfile::TempDir;
use tickspool_client::{Client, Config};
use tickspool_wire::control::{AdminCommand, Body};

use crate::loopback::{free_address, private_address};
use crate::programs::scratch_root;
use crate::transport::Transport;
use crate::{
    Authority, Data, Dialect, Domain, Endpoint, PATIENCE, Role, Session, Want, host, tickspool, wait_for, wait_until,
};

/// A queue in the domain `test`, which [`Broker::with`] defines.
pub const QUEUE: &str = "bmq://test/q";

/// What a broker starts from: its folder and its flags.
///
/// By default it has two partitions, on two cores if there are two. New queues go to the emptier partition, so the
/// first two that a test opens lie on different shards.
#[derive(Debug)]
pub struct Setup {
    folder: TempDir,
    flags: BTreeMap<&'static str, Vec<String>>,
    /// Present if its clients use shared memory.
    socket_folder: Option<TempDir>,
    /// Present if its clients use TLS, which they then prefer to shared memory.
    tls_address: Option<SocketAddr>,
}

impl Default for Setup {
    fn default() -> Self {
        let folder = tempfile::Builder::new().prefix("broker-").tempdir_in(scratch_root()).unwrap();
        let data = folder.path().join("data");
        let setup = Self { folder, flags: BTreeMap::new(), socket_folder: None, tls_address: None }
            .flag("--listen", SocketAddr::from((private_address(), 0)))
            .flag("--data-dir", data.display())
            .flag("--journal-bytes", "128MiB")
            .flag("--partitions", 2)
            .flag("--admin-listen", SocketAddr::from((private_address(), 0)))
            .flag("--shutdown-timeout", "0s")
            .cores(2);
        match Transport::current() {
            Transport::Tcp => setup,
            Transport::Ipc => setup.over_ipc(),
            Transport::Tls => setup.over_tls(),
        }
    }
}

impl Setup {
    /// The defaults, with `domain` under the name `test`.
    pub fn with(domain: Domain) -> Self {
        Self::default().domain("test", domain)
    }

    /// Has it listen for shared memory, and the harness's clients connect that way.
    pub fn over_ipc(mut self) -> Self {
        // A socket's path has at most 107 bytes, and both the checkout and `$TMPDIR` can be deep.
        self.socket_folder = Some(tempfile::Builder::new().prefix("tickspool-").tempdir_in("/tmp").unwrap());
        let socket = self.socket_path();
        self.flag("--listen-ipc", socket.display())
    }

    /// Has it listen for TLS, and the harness's clients connect that way.
    ///
    /// Its folder gains `broker.pem` and `broker.key`, and the [trusted](Authority::trusted) authority's `ca.pem`.
    pub fn over_tls(mut self) -> Self {
        let address = *self.tls_address.insert(free_address());
        fs::write(self.path("ca.pem"), Authority::trusted().pem()).unwrap();
        let (certificate, key) = Authority::trusted().issue(address.ip()).write(&self.path("broker"));
        self.flag("--tls-listen", address).flag("--tls-cert", certificate.display()).flag("--tls-key", key.display())
    }

    /// The socket of a broker that is [over shared memory](Self::over_ipc), in a folder of its own.
    pub fn socket_path(&self) -> PathBuf {
        self.socket_folder.as_ref().expect("a broker over shared memory").path().join("broker.sock")
    }

    /// Adds a domain file. With none, the broker has its built-in domains.
    pub fn domain(self, name: &str, file: impl Display) -> Self {
        self.write_domain(name, file);
        let domains = self.path("domains");
        self.flag("--domains", domains.display())
    }

    /// Sets a flag of `tickspool serve`.
    pub fn flag(self, name: &'static str, value: impl Display) -> Self {
        self.flags(name, [value])
    }

    /// Sets a flag once for each value.
    pub fn flags(mut self, name: &'static str, values: impl IntoIterator<Item: Display>) -> Self {
        self.set(name, values);
        self
    }

    /// Leaves a flag to the broker's default.
    pub fn without(mut self, name: &'static str) -> Self {
        self.flags.remove(name);
        self
    }

    /// Runs on this many of the allowed CPUs, or on all if there are fewer.
    pub fn cores(self, count: usize) -> Self {
        self.flag("--cores", first_cpus(count))
    }

    /// One partition on one core, with this budget.
    pub fn small_journal(self, bytes: impl Display) -> Self {
        self.flag("--journal-bytes", bytes).flag("--partitions", 1).cores(1)
    }

    /// A path in the folder, which holds `data` and `domains`.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().join(relative)
    }

    /// Starts the broker and waits until it listens.
    #[track_caller]
    pub fn start(self) -> Broker {
        self.try_start(|_| {}).unwrap_or_else(|cause| panic!("the broker did not start: {cause}"))
    }

    /// Starts the broker once `prepare` has seen its command. A refusal must be one line and a failing status.
    #[track_caller]
    pub fn try_start(self, prepare: impl FnOnce(&mut Command)) -> Result<Broker, String> {
        let mut broker = self.stopped();
        broker.launch(prepare).map(|()| broker)
    }

    /// The broker, not yet started.
    pub fn stopped(self) -> Broker {
        Broker { setup: self, child: None, address: (Ipv4Addr::UNSPECIFIED, 0).into(), log_start: 0 }
    }

    fn set(&mut self, name: &'static str, values: impl IntoIterator<Item: Display>) {
        self.flags.insert(name, values.into_iter().map(|value| value.to_string()).collect());
    }

    fn write_domain(&self, name: &str, file: impl Display) {
        let path = self.path(&format!("domains/{name}.json"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, file.to_string()).unwrap();
    }
}

/// A `tickspool serve`. Dropping it kills the process, and fails the test if that had died or panicked.
#[derive(Debug)]
pub struct Broker {
    setup: Setup,
    child: Option<Child>,
    address: SocketAddr,
    /// Where the current process's lines begin in the log.
    log_start: usize,
}

impl Broker {
    /// Starts a broker with `domain` under the name `test`.
    #[track_caller]
    pub fn with(domain: Domain) -> Self {
        Setup::with(domain).start()
    }

    /// Where it listens for TCP, which a restart does not change.
    #[track_caller]
    pub fn address(&self) -> SocketAddr {
        assert_eq!(Transport::current(), Transport::Tcp, "a test that is repeated must use `client_address`");
        self.address
    }

    /// Where a broker that is [over TLS](Setup::over_tls) listens for that.
    pub fn tls_address(&self) -> SocketAddr {
        self.setup.tls_address.expect("a broker over TLS")
    }

    /// Where the harness's clients connect: `HOST:PORT`, `tls://HOST:PORT` or `ipc:PATH`.
    pub fn client_address(&self) -> String {
        match (self.setup.tls_address, &self.setup.socket_folder) {
            (Some(address), _) => format!("tls://{address}"),
            (None, Some(_)) => format!("ipc:{}", self.socket_path().display()),
            (None, None) => self.address.to_string(),
        }
    }

    /// The socket of a broker that is [over shared memory](Setup::over_ipc).
    pub fn socket_path(&self) -> PathBuf {
        self.setup.socket_path()
    }

    /// The id of the running process.
    pub fn pid(&self) -> u32 {
        self.child.as_ref().expect("a running broker").id()
    }

    /// Whether it has been started, and not ended since.
    pub(crate) fn is_running(&self) -> bool {
        self.child.is_some()
    }

    /// A path in its folder, which holds `data` and `domains`.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.setup.path(relative)
    }

    /// Its data directory.
    pub fn data(&self) -> Data {
        Data(self.path("data"))
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.end(libc::SIGKILL);
    }

    /// Stops it with SIGTERM, which must succeed.
    pub fn stop(&mut self) {
        let status = self.end(libc::SIGTERM);
        assert!(status.success(), "a clean stop ended with {status}");
    }

    /// Sends a signal and waits for the process to end.
    pub fn end(&mut self, signal: i32) -> ExitStatus {
        let child = self.child.as_mut().expect("a running broker");
        assert_eq!(child.try_wait().unwrap(), None, "the broker had already ended");
        host::signal(child.id(), signal);
        self.wait_for_end()
    }

    /// Sends a signal, and does not wait.
    pub fn signal(&self, signal: i32) {
        host::signal(self.pid(), signal);
    }

    /// Sends SIGTERM, and does not wait.
    pub fn begin_stop(&self) {
        host::signal(self.pid(), libc::SIGTERM);
    }

    /// Waits for the process to end.
    pub fn wait_for_end(&mut self) -> ExitStatus {
        let child = self.child.as_mut().expect("a running broker");
        let status = wait_for("the broker to end", || child.try_wait().unwrap());
        self.child = None;
        status
    }

    /// Starts it again, on the same address and data.
    #[track_caller]
    pub fn start(&mut self) {
        self.start_with(|_| {});
    }

    /// Starts it again, on the same address and data, once `prepare` has adjusted its command.
    #[track_caller]
    pub fn start_with(&mut self, prepare: impl FnOnce(&mut Command)) {
        self.launch(prepare).unwrap_or_else(|cause| panic!("the broker did not start again: {cause}"));
    }

    /// Starts it again, and does not wait for it to listen.
    pub fn begin_start(&mut self) {
        self.spawn(|_| {});
    }

    /// Starts it again once `prepare` has adjusted its command, and does not wait for it to listen.
    pub fn begin_start_with(&mut self, prepare: impl FnOnce(&mut Command)) {
        self.spawn(prepare);
    }

    /// Tries to start it again, and returns the one line with which it refuses.
    #[track_caller]
    pub fn start_refused(&mut self) -> String {
        self.launch(|_| {}).expect_err("the broker should refuse to start")
    }

    /// Waits until it gives up by itself, and returns its last line.
    #[track_caller]
    pub fn wait_for_failure(&mut self) -> String {
        assert_eq!(self.wait_for_end().code(), Some(1));
        self.log().lines().last().unwrap_or_default().to_owned()
    }

    /// `kill -9`, then a start.
    #[track_caller]
    pub fn crash_and_restart(&mut self) {
        self.kill();
        self.start();
    }

    /// Changes the number of cores for the next start.
    pub fn set_cores(&mut self, count: usize) {
        self.set_flags("--cores", [first_cpus(count)]);
    }

    /// Changes a flag for the next start. It is given once for each value.
    pub fn set_flags(&mut self, name: &'static str, values: impl IntoIterator<Item: Display>) {
        self.setup.set(name, values);
    }

    /// Halts the process, whose sockets stay open.
    pub fn freeze(&self) {
        host::signal(self.pid(), libc::SIGSTOP);
        wait_until("the broker to halt", || host::is_stopped(self.pid()));
    }

    /// Lets a frozen process go on.
    pub fn thaw(&self) {
        host::signal(self.pid(), libc::SIGCONT);
    }

    /// Writes a domain file, and does not tell the broker.
    pub fn write_domain(&self, name: &str, file: impl Display) {
        self.setup.write_domain(name, file);
    }

    /// Replaces the file of the domain `test`, and waits until that is in force.
    #[track_caller]
    pub fn reconfigure(&self, domain: Domain) {
        self.write_domain("test", domain);
        assert_eq!(self.admin("DOMAINS RECONFIGURE test YES").trim(), "SUCCESS");
    }

    /// Runs the `tickspool` command against it. `words` are split at spaces.
    #[track_caller]
    pub fn command(&self, words: &str) -> crate::Report {
        self.command_with_input(words, "")
    }

    /// Runs the `tickspool` command against it, with `input` as standard input.
    #[track_caller]
    pub fn command_with_input(&self, words: &str, input: impl Display) -> crate::Report {
        let mut command = crate::tickspool();
        command.args(words.split(' ')).args(["--broker", &self.client_address()]);
        if let Some(file) = self.ca_file() {
            command.arg("--tls-ca").arg(file);
        }
        crate::Report::of(crate::run(&mut command, input.to_string().as_bytes()))
    }

    /// Runs `tickspool domain apply` with a name and any flags.
    #[track_caller]
    pub fn apply(&self, name_and_flags: &str, file: impl Display) -> crate::Report {
        self.command_with_input(&format!("domain apply {name_and_flags} -"), file)
    }

    /// Runs an admin command and returns the answer.
    pub fn admin(&self, command: &str) -> String {
        match self.session(Dialect::Admin).request(Body::AdminCommand(AdminCommand { command: command.into() })) {
            Body::AdminCommandResponse(response) => response.text,
            other => panic!("{command:?} was answered with {other:?}"),
        }
    }

    /// What the latest process has logged.
    pub fn log(&self) -> String {
        self.whole_log().split_off(self.log_start)
    }

    /// Waits for a line that holds `text`, and returns it.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        let find =
            || self.log().split_inclusive('\n').find(|it| it.contains(text) && it.ends_with('\n')).map(Into::into);
        wait_for(&format!("{text:?} in the log"), find)
    }

    /// The Rust client's settings for this broker.
    pub fn config(&self) -> Config {
        let config = self.ca_file().into_iter().fold(Config::new(self.client_address()), Config::tls_ca);
        config.connect_timeout(PATIENCE).request_timeout(PATIENCE).post_timeout(PATIENCE)
    }

    /// The Rust client, connected. It does not reconnect, so a broker that drops it fails the test.
    pub fn client(&self) -> Client {
        Client::connect(self.config().reconnect(false)).unwrap()
    }

    /// A raw session that has negotiated.
    pub fn session(&self, dialect: Dialect) -> Session {
        Session::connect(self.client_address(), dialect)
    }

    /// A writer that speaks as the C++ and Python SDKs do.
    #[track_caller]
    pub fn producer(&self, uri: &str) -> Endpoint {
        self.session(Dialect::Cpp).into_producer(uri)
    }

    /// A reader of everything that speaks as the C++ and Python SDKs do.
    #[track_caller]
    pub fn consumer(&self, uri: &str) -> Endpoint {
        self.subscriber(uri, &[Want::all()])
    }

    /// A reader with these subscriptions that speaks as the C++ and Python SDKs do.
    #[track_caller]
    pub fn subscriber(&self, uri: &str, wants: &[Want]) -> Endpoint {
        self.session(Dialect::Cpp).into_consumer(uri, wants)
    }

    /// A reader of everything that has Tickspool's extensions.
    #[track_caller]
    pub fn native_consumer(&self, uri: &str) -> Endpoint {
        self.session(Dialect::Native).into_consumer(uri, &[Want::all()])
    }

    /// The reason for which an open is refused.
    #[track_caller]
    pub fn refusal(&self, uri: &str, role: Role) -> tickspool_wire::control::Status {
        self.session(Dialect::Cpp).try_open(uri, role).expect_err("the open should be refused")
    }

    fn ca_file(&self) -> Option<PathBuf> {
        self.setup.tls_address.map(|_| self.path("ca.pem"))
    }

    fn whole_log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("log")).unwrap_or_default()).into_owned()
    }

    fn spawn(&mut self, prepare: impl FnOnce(&mut Command)) -> &mut Child {
        assert!(self.child.is_none(), "the broker is still running");
        self.log_start = self.whole_log().len();
        let (output, log) = (self.path("output"), File::options().create(true).append(true).open(self.path("log")));
        let mut command = tickspool();
        command.arg("serve");
        for (name, values) in &self.setup.flags {
            command.args(values.iter().flat_map(|value| [name, value.as_str()]));
        }
        command.current_dir(self.path("")).stdin(Stdio::null());
        prepare(command.stdout(File::create(&output).unwrap()).stderr(log.unwrap()));
        self.child.insert(command.spawn().unwrap())
    }

    #[track_caller]
    fn launch(&mut self, prepare: impl FnOnce(&mut Command)) -> Result<(), String> {
        let output = self.path("output");
        let child = self.spawn(prepare);
        let outcome = wait_for("the broker to listen", || match child.try_wait().unwrap() {
            Some(status) => Some(Err(status)),
            None => fs::read_to_string(&output).ok().filter(|line| line.ends_with('\n')).map(Ok),
        });
        match outcome {
            Ok(line) if self.setup.flags.get("--listen").is_some_and(|values| values == &["off"]) => {
                assert_eq!(line, format!("listening on {}\n", self.client_address()));
                Ok(())
            }
            Ok(line) => {
                let address = line.strip_prefix("listening on ").and_then(|rest| rest.trim_end().parse().ok());
                self.address = address.unwrap_or_else(|| panic!("the broker printed {line:?}"));
                self.set_flags("--listen", [self.address]);
                Ok(())
            }
            Err(status) => {
                self.child = None;
                assert!(status.code().is_some_and(|code| code != 0), "a failed start ended with {status}");
                assert_eq!(self.log().lines().count(), 1, "a failed start should print one line");
                Err(self.log())
            }
        }
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let mut ended = None;
        if let Some(mut child) = self.child.take() {
            ended = child.try_wait().ok().flatten();
            let _ = child.kill().and_then(|()| child.wait());
        }
        let log = self.whole_log();
        if std::thread::panicking() {
            eprintln!("--- the broker's log (ended by itself: {ended:?}) ---\n{log}");
        } else {
            assert!(ended.is_none() && !log.contains("panicked"), "the broker failed ({ended:?}):\n{log}");
        }
    }
}

fn first_cpus(count: usize) -> String {
    host::allowed_cpus().iter().take(count).map(usize::to_string).collect::<Vec<_>>().join(",")
}
