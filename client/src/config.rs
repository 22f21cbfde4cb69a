//! The settings of a client.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use tickspool_transport::{Address, BadAddress, Security};

use crate::Error;
use crate::post::ProducerName;

const DEFAULT_BROKER: &str = "localhost:30114";
const BROKER_VARIABLE: &str = "BMQ_BROKER_URI";
/// An ACK finds its post by the 22-bit counter in the GUID.
const POSTS_MAX: usize = 1 << 22;
/// Stands in for "for ever", and can be added to a time without overflow.
const TIMEOUT_MAX: Duration = Duration::from_secs(1 << 32);

/// The settings of a client. An address converts into one with the defaults.
///
/// ```
/// use std::time::Duration;
/// use tickspool_client::Config;
///
/// let config = Config::with_brokers(["10.0.0.1:30114", "10.0.0.2:30114"]).request_timeout(Duration::from_secs(10));
/// assert_eq!(config.brokers().len(), 2);
/// ```
#[derive(Debug, Clone)]
pub struct Config {
    pub(crate) brokers: Vec<String>,
    pub(crate) wait_for_broker: Duration,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) request_timeout: Duration,
    pub(crate) close_timeout: Duration,
    pub(crate) post_timeout: Duration,
    pub(crate) silence_timeout: Option<Duration>,
    pub(crate) reconnect: bool,
    pub(crate) extensions: bool,
    pub(crate) post_bytes_max: usize,
    pub(crate) posts_max: usize,
    pub(crate) broadcast_bytes_max: usize,
    pub(crate) stats_interval: Duration,
    pub(crate) producer: Option<ProducerName>,
    pub(crate) credentials: Option<Credentials>,
    allows_plain_password: bool,
    tls_ca: Option<PathBuf>,
    tls_identity: Option<(PathBuf, PathBuf)>,
}

/// `user:password`, which is never printed.
#[derive(Clone)]
pub(crate) struct Credentials(pub(crate) Vec<u8>);

impl std::fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Credentials")
    }
}

impl Config {
    /// The defaults, for the broker at `host:port` or `tcp://host:port`, over TLS at `tls://host:port`, or
    /// through shared memory at `ipc:PATH`.
    pub fn new(broker: impl ToString) -> Self {
        Self::with_brokers([broker])
    }

    /// The defaults, for several brokers that are tried in turn. The client also moves to the next when a node of a
    /// cluster freezes or has no leader.
    pub fn with_brokers(brokers: impl IntoIterator<Item: ToString>) -> Self {
        let bare = |address: String| address.strip_prefix("tcp://").unwrap_or(&address).to_owned();
        Self {
            brokers: brokers.into_iter().map(|broker| bare(broker.to_string())).collect(),
            wait_for_broker: Duration::ZERO,
            connect_timeout: None,
            request_timeout: Duration::from_secs(300),
            close_timeout: Duration::from_secs(30),
            post_timeout: Duration::from_secs(5),
            silence_timeout: None,
            reconnect: true,
            extensions: true,
            post_bytes_max: 128 << 20,
            posts_max: 1 << 20,
            broadcast_bytes_max: 64 << 20,
            stats_interval: Duration::from_secs(300),
            producer: None,
            credentials: None,
            allows_plain_password: false,
            tls_ca: None,
            tls_identity: None,
        }
    }

    /// The defaults, for the broker named by `BMQ_BROKER_URI`, or else `localhost:30114`.
    pub fn from_env() -> Self {
        Self::new(std::env::var(BROKER_VARIABLE).unwrap_or_else(|_| DEFAULT_BROKER.into()))
    }

    /// Authenticates each connection with the BASIC mechanism. Over plain TCP the client connects only to
    /// loopback addresses, unless it is [allowed](Self::allow_plain_password) more.
    #[must_use]
    pub fn credentials(mut self, user: &str, password: impl AsRef<[u8]>) -> Self {
        self.credentials = Some(Credentials([user.as_bytes(), b":", password.as_ref()].concat()));
        self
    }

    /// Whether the password may cross a network without TLS, where anyone on the path can read it. Off by default.
    pub fn allow_plain_password(self, allow: bool) -> Self {
        Self { allows_plain_password: allow, ..self }
    }

    /// A PEM file of the authorities that may sign the certificate of a broker at `tls://`. By default they are the
    /// system's. The chain and the name are always checked.
    pub fn tls_ca(self, file: impl Into<PathBuf>) -> Self {
        Self { tls_ca: Some(file.into()), ..self }
    }

    /// PEM files of a client certificate and its key, which make the client the user that the certificate names.
    /// They are read for each connection, so renewed ones need no restart.
    pub fn tls_certificate(self, certificate_file: impl Into<PathBuf>, key_file: impl Into<PathBuf>) -> Self {
        Self { tls_identity: Some((certificate_file.into(), key_file.into())), ..self }
    }

    /// The brokers, each as `host:port`, `tls://host:port` or `ipc:PATH`.
    pub fn brokers(&self) -> &[String] {
        &self.brokers
    }

    /// How long the first connection keeps trying once every broker has failed. By default it does not.
    pub fn wait_for_broker(self, wait_max: Duration) -> Self {
        Self { wait_for_broker: wait_max.min(TIMEOUT_MAX), ..self }
    }

    /// How long one broker has to accept a connection, and then to answer it. By default that is 5 s, but each of
    /// several brokers first gets a try of 1 s.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: Some(timeout.min(TIMEOUT_MAX)), ..self }
    }

    /// How long opening, configuring or closing a queue may take, reconnections included. 300 s by default.
    pub fn request_timeout(self, timeout: Duration) -> Self {
        Self { request_timeout: timeout.min(TIMEOUT_MAX), ..self }
    }

    /// How long closing the client waits for ACKs and for the broker's answer. 30 s by default.
    pub fn close_timeout(self, timeout: Duration) -> Self {
        Self { close_timeout: timeout.min(TIMEOUT_MAX), ..self }
    }

    /// How long a blocking or async post waits for room before it gives [`Error::Full`]. 5 s by default.
    pub fn post_timeout(self, timeout: Duration) -> Self {
        Self { post_timeout: timeout.min(TIMEOUT_MAX), ..self }
    }

    /// How long a broker may be silent before it counts as lost, from 100 ms up to the broker's own limit of about 30
    /// s.
    ///
    /// With several Tickspool nodes to choose from, the default is 250 ms while posts wait and about 1 s otherwise. With
    /// one it is the broker's limit. Other brokers also fall silent under back-pressure, so a short timeout can drop a
    /// healthy one.
    pub fn silence_timeout(self, timeout: Duration) -> Self {
        Self { silence_timeout: Some(timeout.clamp(Duration::from_millis(100), TIMEOUT_MAX)), ..self }
    }

    /// Whether a lost connection is made again, without end. On by default; when off, a loss stops the client.
    pub fn reconnect(self, reconnect: bool) -> Self {
        Self { reconnect, ..self }
    }

    /// Whether to offer Tickspool's extensions, such as LZ4, sequence numbers and checked deliveries. On by default.
    pub fn extensions(self, extensions: bool) -> Self {
        Self { extensions, ..self }
    }

    /// The bytes of posts kept for sending and resending. The last post may overshoot. 128 MiB by default.
    pub fn post_bytes_max(self, bytes: usize) -> Self {
        Self { post_bytes_max: bytes.max(1), ..self }
    }

    /// The posts whose ACK has not been taken. 1,048,576 by default, and at most four times that.
    pub fn posts_max(self, posts: usize) -> Self {
        Self { posts_max: posts.clamp(1, POSTS_MAX), ..self }
    }

    /// The bytes of broadcast messages received but not taken; more are dropped and counted. 64 MiB by default.
    ///
    /// Nothing is dropped from a stored queue, a replay or a conflating reader. Those are paused while 8 MiB wait, or
    /// this much if it is less.
    pub fn broadcast_bytes_max(self, bytes: usize) -> Self {
        Self { broadcast_bytes_max: bytes.max(1), ..self }
    }

    /// How often each queue's statistics go to `tracing`. 300 s by default, and at least 1 s; zero means never.
    pub fn stats_interval(self, interval: Duration) -> Self {
        let floor = if interval.is_zero() { interval } else { Duration::from_secs(1) };
        Self { stats_interval: interval.clamp(floor, TIMEOUT_MAX), ..self }
    }

    /// The name under which [numbered](crate::Post::number) and [resumable](crate::QueueOptions::resumable) posts are
    /// made. It must be the same after a restart, and differ from that of any other producer for the same queue.
    pub fn producer(self, name: impl AsRef<[u8]>) -> Self {
        Self { producer: Some(ProducerName::new(name.as_ref())), ..self }
    }

    pub(crate) fn security(&self) -> Security {
        Security {
            ca_file: self.tls_ca.clone(),
            identity_files: self.tls_identity.clone(),
            guards_password: self.credentials.is_some() && !self.allows_plain_password,
        }
    }

    pub(crate) fn addresses(&self) -> Result<Vec<Address>, Error> {
        if self.brokers.is_empty() {
            return Err(Error::Invalid("no broker is given; name at least one"));
        }
        self.brokers.iter().map(|broker| broker.parse().map_err(|BadAddress(text)| Error::BadAddress(text))).collect()
    }
}

macro_rules! config_from {
    ($($address:ty),*) => {$(
        impl From<$address> for Config {
            fn from(broker: $address) -> Self {
                Self::new(broker)
            }
        }
    )*};
}

config_from!(&str, String, &String, SocketAddr);
