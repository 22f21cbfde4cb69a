//! Administers a Tickspool broker or cluster, as the `tickspool` command does.
//!
//! ```no_run
//! use tickspool_client::Config;
//! use tickspool_client::admin::{AdminClient, Answer, Command};
//!
//! let mut admin = AdminClient::connect(&Config::new("127.0.0.1:30114"))?;
//! if let Answer::Queues(queues) = admin.run(&Command::ListQueues { domain: None })? {
//!     queues.iter().for_each(|queue| println!("{} holds {}", queue.uri(), queue.stored.messages));
//! }
//! # Ok::<(), tickspool_client::admin::AdminError>(())
//! ```

use std::io::{self, Read, Write};
use std::time::Duration;

use tickspool_transport::BlockingStream;
pub use tickspool_wire::admin::*;
use tickspool_wire::control::{
    AdminCommand, Authentication, AuthenticationRequest, Blob, Body, ClientIdentity, ClientType, Control, Negotiation,
    PROTOCOL_VERSION, Status, StatusCategory,
};
use tickspool_wire::{Encoding, EventWriter, Features, frame, printable};

use crate::config::Config;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
/// Several times what the largest message takes in a peek.
const ANSWER_BYTES_MAX: usize = 1 << 30;

/// Why a command has no answer.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AdminError {
    /// The broker has refused the command, or could not finish it. The connection can be used again.
    #[error("{}", printable(.0.to_string()))]
    Command(CommandError),
    /// There is no connection. A command that had been sent may or may not have been carried out.
    #[error("cannot use a broker at {broker}: {cause}")]
    Connection {
        /// The last address that was tried.
        broker: String,
        /// What went wrong there.
        cause: io::Error,
    },
}

/// A blocking admin session. It does not reconnect.
#[derive(Debug)]
pub struct AdminClient {
    broker: String,
    socket: BlockingStream,
}

impl AdminClient {
    /// Connects to the first of the configuration's brokers that answers, with its credentials.
    ///
    /// # Errors
    /// None answers, or none takes the credentials.
    pub fn connect(config: &Config) -> Result<Self, AdminError> {
        let mut outcome =
            Err(AdminError::Connection { broker: "no address".to_owned(), cause: io::ErrorKind::InvalidInput.into() });
        for broker in config.brokers() {
            let failure = |cause| AdminError::Connection { broker: broker.clone(), cause };
            outcome = outcome.or_else(|_| Self::connect_to(broker, config).map_err(failure));
        }
        outcome
    }

    /// Carries out a command, and waits for its answer.
    ///
    /// # Errors
    /// The broker refuses it, or the connection fails.
    pub fn run(&mut self, command: &Command) -> Result<Answer, AdminError> {
        self.exchange(command)
            .map_err(|cause| AdminError::Connection { broker: self.broker.clone(), cause })?
            .map_err(AdminError::Command)
    }

    fn connect_to(broker: &str, config: &Config) -> io::Result<Self> {
        let socket =
            BlockingStream::connect(&broker.parse().map_err(io::Error::other)?, &config.security(), CONNECT_TIMEOUT)?;
        let mut client = Self { broker: broker.to_owned(), socket };
        client.socket.set_timeout(GREETING_TIMEOUT)?;
        if let Some(credentials) = &config.credentials {
            let request =
                AuthenticationRequest { mechanism: "BASIC".to_owned(), data: Some(Blob(credentials.0.clone())) };
            client.send(|writer| writer.control(&Authentication::Request(request), Encoding::Ber))?;
            let Ok(Authentication::Response(response)) = Authentication::decode(&client.receive()?, Encoding::Ber)
            else {
                return Err(not_a_broker());
            };
            check(&response.status)?;
        }
        let identity = Negotiation::ClientIdentity(ClientIdentity {
            protocol_version: PROTOCOL_VERSION,
            client_type: ClientType::Admin,
            process_name: "tickspool".to_owned(),
            pid: std::process::id() as i32,
            features: Features { admin: true, ..Features::default() }.to_string(),
            ..ClientIdentity::default()
        });
        client.send(|writer| writer.control(&identity, Encoding::Ber))?;
        let Ok(Negotiation::BrokerResponse(response)) = Negotiation::decode(&client.receive()?, Encoding::Ber) else {
            return Err(not_a_broker());
        };
        check(&response.result)?;
        if !Features::parse(&response.broker_identity.features).admin {
            return Err(io::Error::other("it takes no typed admin commands; use the tools that came with it"));
        }
        client.socket.set_timeout(ANSWER_TIMEOUT).map(|()| client)
    }

    fn exchange(&mut self, command: &Command) -> io::Result<Result<Answer, CommandError>> {
        let request = Control::new(1, Body::AdminCommand(AdminCommand { command: serde_json::to_string(command)? }));
        self.send(|writer| writer.control(&request, Encoding::Ber))?;
        let mut line = String::new();
        while !line.ends_with('\n') {
            match Control::decode(&self.receive()?, Encoding::Ber).map(|control| control.body) {
                Ok(Body::AdminCommandResponse(part)) if line.len() < ANSWER_BYTES_MAX => line += &part.text,
                Ok(Body::Status(status)) => return Err(io::Error::other(printable(status.message))),
                _ => return Err(not_a_broker()),
            }
        }
        serde_json::from_str(&line)
            .map_err(|error| io::Error::other(format!("its answer is not one of this release: {error}")))
    }

    fn send(&mut self, write: impl FnOnce(&mut EventWriter)) -> io::Result<()> {
        let mut writer = EventWriter::new();
        write(&mut writer);
        self.socket.write_all(&writer.take())
    }

    /// The body of the next event. An admin session is sent nothing unasked.
    fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut event = vec![0; 8];
        self.socket
            .read_exact(&mut event)
            .map_err(|error| io::Error::new(error.kind(), format!("it has not answered: {error}")))?;
        // The header alone shows whether the length is within the protocol's limit.
        frame(&event).map_err(|_| not_a_broker())?;
        let length = u32::from_be_bytes([event[0], event[1], event[2], event[3]]);
        (&mut self.socket).take(u64::from(length).saturating_sub(8)).read_to_end(&mut event)?;
        let header =
            frame(&event).map_err(|_| not_a_broker())?.ok_or_else(|| io::Error::other("it closed the connection"))?;
        Ok(event.split_off(header.header_length))
    }
}

fn check(status: &Status) -> io::Result<()> {
    if status.category == StatusCategory::Success { Ok(()) } else { Err(io::Error::other(printable(&status.message))) }
}

fn not_a_broker() -> io::Error {
    io::Error::other("it is not a broker")
}
