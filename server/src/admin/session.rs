//! An admin session: text goes in, and text comes back.

use std::io::{Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use tickspool_client::Config;
use tickspool_wire::control::{
    AdminCommand, Authentication, AuthenticationRequest, Blob, Body, ClientIdentity, ClientType, Control, Negotiation,
    PROTOCOL_VERSION, StatusCategory,
};
use tickspool_wire::{Encoding, EventWriter, printable};

use super::password::Login;

/// An answer may list a hundred thousand queues or messages, far beyond what other control events may hold.
const ANSWER_BYTES_MAX: usize = tickspool_wire::DATA_EVENT_BYTES_MAX;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(super) struct Args {
    /// The broker; repeat it to name several, which are tried in turn [default: $BMQ_BROKER_URI, or localhost:30114]
    #[arg(long = "broker", value_name = "HOST:PORT", global = true)]
    brokers: Vec<String>,
    #[command(flatten)]
    login: Login,
}

pub(super) struct Session {
    socket: TcpStream,
}

impl Args {
    pub(super) fn connect(&self) -> anyhow::Result<Session> {
        let mut outcome = Err(anyhow!("no broker was named"));
        let credentials = self.login.credentials()?.map(|(user, password)| [user.as_bytes(), b":", &password].concat());
        // As in `post` and `consume`, so that every command reaches the same broker.
        let config = if self.brokers.is_empty() { Config::from_env() } else { Config::with_brokers(&self.brokers) };
        for broker in config.brokers() {
            outcome = outcome.or_else(|_| {
                Session::connect(broker, credentials.as_deref())
                    .with_context(|| format!("cannot use a broker at {broker}"))
            });
        }
        outcome
    }
}

impl Session {
    pub(super) fn run(&mut self, command: &str) -> anyhow::Result<String> {
        let request = Control::new(1, Body::AdminCommand(AdminCommand { command: command.to_owned() }));
        let answer = self.exchange(|writer| writer.control(&request, Encoding::Ber))?;
        match Control::decode(&answer, Encoding::Ber)?.body {
            Body::AdminCommandResponse(response) => {
                failure_in(&response.text).map_or(Ok(response.text), |it| Err(anyhow!(printable(it))))
            }
            Body::Status(status) => bail!(printable(status.message)),
            _ => bail!("the broker's answer is not one to a command"),
        }
    }

    fn connect(broker: &str, credentials: Option<&[u8]>) -> anyhow::Result<Self> {
        let mut socket = Err(std::io::Error::other("the name has no address"));
        for address in broker.to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
        }
        let mut session = Self { socket: socket.map_err(|error| anyhow!("{error}; start one, or give --broker"))? };
        let identity = Negotiation::ClientIdentity(ClientIdentity {
            protocol_version: PROTOCOL_VERSION,
            client_type: ClientType::Admin,
            process_name: "tickspool".to_owned(),
            pid: std::process::id() as i32,
            ..ClientIdentity::default()
        });
        session.socket.set_read_timeout(Some(GREETING_TIMEOUT))?;
        credentials.map(|credentials| session.authenticate(credentials)).transpose()?;
        let answer = session.exchange(|writer| writer.control(&identity, Encoding::Ber))?;
        let Negotiation::BrokerResponse(response) = Negotiation::decode(&answer, Encoding::Ber)? else {
            bail!("it is not a broker")
        };
        ensure!(response.result.category == StatusCategory::Success, printable(response.result.message));
        session.socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        Ok(session)
    }

    fn authenticate(&mut self, credentials: &[u8]) -> anyhow::Result<()> {
        let request = AuthenticationRequest { mechanism: "BASIC".to_owned(), data: Some(Blob(credentials.to_vec())) };
        let answer = self.exchange(|writer| writer.control(&Authentication::Request(request), Encoding::Ber))?;
        let Authentication::Response(response) = Authentication::decode(&answer, Encoding::Ber)? else {
            bail!("it is not a broker")
        };
        ensure!(response.status.category == StatusCategory::Success, printable(response.status.message));
        Ok(())
    }

    /// Sends an event, and returns the body of the next. An admin session is sent nothing unasked.
    fn exchange(&mut self, write: impl FnOnce(&mut EventWriter)) -> anyhow::Result<Vec<u8>> {
        let (mut writer, mut header, mut body) = (EventWriter::new(), [0; 8], Vec::new());
        write(&mut writer);
        self.socket.write_all(&writer.take())?;
        self.socket.read_exact(&mut header).context("it has not answered")?;
        let length = u32::from_be_bytes([header[0], header[1], header[2], header[3]]) as usize;
        ensure!((header.len()..=ANSWER_BYTES_MAX).contains(&length), "it is not a broker");
        (&self.socket).take((length - header.len()) as u64).read_to_end(&mut body)?;
        ensure!(header.len() + body.len() == length, "it closed the connection");
        Ok(body)
    }
}

fn failure_in(answer: &str) -> Option<String> {
    #[derive(serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Failure {
        error: String,
    }
    let as_json = || answer.starts_with('{').then(|| serde_json::from_str::<Failure>(answer).ok()).flatten();
    answer.strip_prefix("error: ").map(Into::into).or_else(|| Some(as_json()?.error))
}
