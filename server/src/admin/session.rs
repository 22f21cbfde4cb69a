//! An admin session: text goes in, and text comes back.

use std::io::{Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use tickspool_wire::control::{
    AdminCommand, Body, ClientIdentity, ClientType, Control, Negotiation, PROTOCOL_VERSION, StatusCategory,
};
use tickspool_wire::{Encoding, EventType, EventWriter, frame};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(super) struct Args {
    /// The broker; repeat it to name several, which are tried in turn
    #[arg(long = "broker", value_name = "HOST:PORT", default_value = "localhost:30114", global = true)]
    brokers: Vec<String>,
}

pub(super) struct Session {
    socket: TcpStream,
    input: Vec<u8>,
}

impl Args {
    pub(super) fn connect(&self) -> anyhow::Result<Session> {
        let mut outcome = Err(anyhow!("no broker was named"));
        for broker in &self.brokers {
            let refused = || format!("cannot reach a broker at {broker}; start one, or give --broker");
            outcome = outcome.or_else(|_| Session::connect(broker).with_context(refused));
        }
        outcome
    }
}

impl Session {
    pub(super) fn run(&mut self, command: &str) -> anyhow::Result<String> {
        let request = Control::new(1, Body::AdminCommand(AdminCommand { command: command.to_owned() }));
        let (answer, encoding) = self.exchange(|writer| writer.control(&request, Encoding::Ber))?;
        match Control::decode(&answer, encoding)?.body {
            Body::AdminCommandResponse(response) => Ok(response.text),
            Body::Status(status) => bail!("{}", status.message),
            _ => bail!("the broker's answer is not one to a command"),
        }
    }

    fn connect(broker: &str) -> anyhow::Result<Self> {
        let mut socket = Err(std::io::Error::other("the name has no address"));
        for address in broker.trim_start_matches("tcp://").to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
        }
        let mut session = Self { socket: socket?, input: Vec::new() };
        let identity = Negotiation::ClientIdentity(ClientIdentity {
            protocol_version: PROTOCOL_VERSION,
            client_type: ClientType::Admin,
            process_name: "tickspool".to_owned(),
            pid: std::process::id() as i32,
            ..ClientIdentity::default()
        });
        session.socket.set_read_timeout(Some(CONNECT_TIMEOUT))?;
        let (answer, encoding) = session.exchange(|writer| writer.control(&identity, Encoding::Ber))?;
        let Negotiation::BrokerResponse(response) = Negotiation::decode(&answer, encoding)? else {
            bail!("it is not a broker")
        };
        ensure!(response.result.category == StatusCategory::Success, "{}", response.result.message);
        session.socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        Ok(session)
    }

    /// Sends an event, and returns the body of the next control event.
    fn exchange(&mut self, write: impl FnOnce(&mut EventWriter)) -> anyhow::Result<(Vec<u8>, Encoding)> {
        let mut writer = EventWriter::new();
        write(&mut writer);
        self.socket.write_all(&writer.take())?;
        let mut chunk = [0; 16 << 10];
        loop {
            if let Some(header) = frame(&self.input)? {
                let body = self.input.drain(..header.length).skip(header.header_length).collect();
                if header.event_type == EventType::Control {
                    return Ok((body, header.encoding));
                }
            } else {
                let count = self.socket.read(&mut chunk).context("the broker has not answered")?;
                ensure!(count > 0, "the broker closed the connection");
                self.input.extend(&chunk[..count]);
            }
        }
    }
}
