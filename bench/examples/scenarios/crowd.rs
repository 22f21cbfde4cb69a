//! Many connections, each with a queue of its own, and then oversized input, all under a cap on the broker's memory.
//!
//! The cap is `RLIMIT_DATA`, which needs no privilege. It counts all that the broker has mapped to write to, whether or
//! not it has touched that, and an allocation beyond it ends the broker. The kernel's socket buffers are not in it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tickspool_bench::LocalBroker;
use tickspool_client::{Config, Event, PollClient, Queue, QueueOptions};
use tickspool_wire::control::{
    Body, ClientIdentity, ClientType, Control, Negotiation, OpenQueue, QueueHandleParameters,
};
use tickspool_wire::{
    AckIter, AckStatus, Compression, Compressor, DATA_BYTES_MAX, DATA_EVENT_BYTES_MAX, Encoding, EventHeader,
    EventType, EventWriter, Format, Guid, PropertyStyle, Put, write_properties,
};

use crate::backlog_clients::spin;
use crate::brokers::{GIB, Journal, MIB, at_most, process_counter};
use crate::rig::Rig;

const CAP_BYTES: u64 = GIB;
/// Together they send more than the cap.
const STALLED_CLIENTS: usize = 20;
const UNFINISHED_BYTES: usize = 60 << 20;

pub(crate) fn measure(rig: &Rig, connections: usize, message_bytes: usize) -> Result<()> {
    let folder = rig.folder()?;
    let broker = rig.start(folder.path(), Journal::DEFAULT)?;
    let pid = Pid::from_raw(broker.process_id() as i32);
    prlimit(pid, Resource::Data, Rlimit { current: Some(CAP_BYTES), maximum: Some(CAP_BYTES) })?;
    if let Err(error) = load(rig, &broker, connections, message_bytes) {
        return Err(broker.stop().err().map_or(error, Into::into));
    }
    let peak = process_counter(&broker, "status", "VmHWM")? * 1024;
    println!();
    at_most("peak resident MiB", (peak / MIB) as f64, (CAP_BYTES / MIB) as f64);
    Ok(broker.stop()?)
}

fn load(rig: &Rig, broker: &LocalBroker, connections: usize, message_bytes: usize) -> Result<()> {
    let report = |what: String| {
        let mib = |field| process_counter(broker, "status", field).map(|kib| kib / 1024);
        println!("{what}: {} MiB resident, {} at most, {} mapped", mib("VmRSS")?, mib("VmHWM")?, mib("VmData")?);
        anyhow::Ok(())
    };
    let mut crowd = Crowd::gather(rig, broker, connections)?;
    report(format!("{connections} connections have each opened a queue"))?;
    for bytes in [128, message_bytes] {
        crowd.echo(rig, bytes)?;
        report(format!("all have posted, received and confirmed {bytes} bytes at once"))?;
    }

    let mut oversized = Raw::connect(broker)?;
    oversized.0.write_all(&put_header(DATA_EVENT_BYTES_MAX + 4))?;
    oversized.expect_refusal("over the limit")?;
    let taken = Raw::connect(broker)?.post(Format::PLAIN, &vec![0; DATA_BYTES_MAX + 1], 1)?;
    ensure!(taken == 0, "an oversized message was taken");
    report("an oversized event and an oversized message are refused".into())?;

    let (format, mut data, mut packed) =
        (Format { style: PropertyStyle::Old, compression: Compression::Zlib }, vec![], vec![]);
    write_properties(&mut data, format.style, [("n", 1.into())])?;
    data.resize(4 << 20, 0);
    Compressor::new().compress(format.compression, &data, &mut packed);
    crowd.poll()?;
    let taken = Raw::connect(broker)?.post(format, &packed, 512)?;
    report(format!("of 512 messages that expand to 4 MiB, {} are refused", 512 - taken))?;

    let (mut stalled, unfinished) = (Vec::new(), vec![0; UNFINISHED_BYTES]);
    for _ in 0..STALLED_CLIENTS {
        let mut client = Raw::connect(broker)?;
        client.0.write_all(&put_header(DATA_BYTES_MAX)).and_then(|()| client.0.write_all(&unfinished))?;
        stalled.push(client);
        crowd.poll()?;
    }
    stalled[0].expect_refusal("unfinished events")?;
    report(format!("{STALLED_CLIENTS} clients have each left {} MiB of an event unfinished", UNFINISHED_BYTES >> 20))?;
    drop(stalled);
    crowd.echo(rig, 128)?;
    report("all the connections have been served again".into())
}

struct Crowd(Vec<(PollClient, Queue)>);

impl Crowd {
    fn gather(rig: &Rig, broker: &LocalBroker, connections: usize) -> Result<Self> {
        let mut crowd = Self(Vec::new());
        while crowd.0.len() < connections {
            let first = crowd.0.len();
            for number in first..connections.min(first + 500) {
                let mut client = PollClient::connect(Config::from(broker.address()).reconnect(false))?;
                let uri = format!("bmq://{}/crowd-{number}", LocalBroker::DOMAIN);
                let queue = client.start_open(uri, QueueOptions::read_write())?;
                crowd.0.push((client, queue));
            }
            crowd.await_count(rig, crowd.0.len() - first, |client| match client.next_event() {
                Some(Event::Completed { result, .. }) => Ok(result.map(|_| 1)?),
                _ => Ok(0),
            })?;
        }
        Ok(crowd)
    }

    /// Each posts a message, and gets its ACK and the message.
    fn echo(&mut self, rig: &Rig, bytes: usize) -> Result<()> {
        let payload = vec![b'.'; bytes];
        self.0.iter_mut().try_for_each(|(client, queue)| client.post(*queue, &payload).map(drop))?;
        self.await_count(rig, 2 * self.0.len(), |client| {
            let ack = client.next_ack().map(|ack| ack.result()).transpose()?;
            let message = client.next_message().transpose()?;
            if let Some(message) = &message {
                ensure!(message.payload() == payload, "a message came back changed");
                client.confirm(message)?;
            }
            Ok(usize::from(ack.is_some()) + usize::from(message.is_some()))
        })?;
        self.poll()
    }

    fn await_count(
        &mut self,
        rig: &Rig,
        mut awaited: usize,
        take: impl Fn(&mut PollClient) -> Result<usize>,
    ) -> Result<()> {
        spin(&rig.control, || {
            self.poll()?;
            let taken = self.0.iter_mut().map(|(client, _)| take(client)).sum::<Result<usize>>()?;
            awaited = awaited.checked_sub(taken).context("more came than was asked for")?;
            Ok((awaited > 0).then_some(taken > 0))
        })
    }

    fn poll(&mut self) -> Result<()> {
        Ok(self.0.iter_mut().try_for_each(|(client, _)| client.poll().map(drop))?)
    }
}

/// A connection that sends what the client would refuse to.
struct Raw(TcpStream);

impl Raw {
    fn connect(broker: &LocalBroker) -> Result<Self> {
        let mut raw = Self(TcpStream::connect(broker.address())?);
        raw.0.set_read_timeout(Some(Duration::from_secs(30)))?;
        let identity = ClientIdentity { client_type: ClientType::Client, ..ClientIdentity::default() };
        raw.ask(|writer| writer.control(&Negotiation::ClientIdentity(identity), Encoding::Ber))?;
        Ok(raw)
    }

    /// Posts copies of a message at once, and returns how many were taken.
    fn post(&mut self, format: Format, data: &[u8], copies: usize) -> Result<usize> {
        let (uri, flags) = (format!("bmq://{}/large", LocalBroker::DOMAIN), QueueHandleParameters::WRITE);
        let handle_parameters = QueueHandleParameters { uri, flags, write_count: 1, ..Default::default() };
        let open = Control::new(1, Body::OpenQueue(OpenQueue { handle_parameters }));
        let opened = Control::decode(&self.ask(|writer| writer.control(&open, Encoding::Ber))?, Encoding::Ber)?;
        ensure!(matches!(opened.body, Body::OpenQueueResponse(_)), "an open was answered with {opened:?}");
        // This client makes no GUIDs, so these are correlation ids.
        let put = Put::new(0, Guid([1; 16]), format, data);
        let mut acks = Vec::from_iter(AckIter::new(&self.ask(|writer| (0..copies).for_each(|_| writer.put(&put)))?)?);
        while acks.len() < copies {
            acks.extend(AckIter::new(&self.receive()?)?);
        }
        Ok(acks.iter().filter(|ack| ack.status == AckStatus::Success).count())
    }

    fn expect_refusal(&mut self, cause: &str) -> Result<()> {
        match Control::decode(&self.receive()?, Encoding::Ber)?.body {
            Body::Status(status) if status.message.contains(cause) => Ok(()),
            other => bail!("{other:?} came in place of a refusal that says {cause:?}"),
        }
    }

    fn ask(&mut self, write: impl FnOnce(&mut EventWriter)) -> Result<Vec<u8>> {
        let mut writer = EventWriter::new();
        write(&mut writer);
        self.0.write_all(writer.finished())?;
        self.receive()
    }

    /// The body of the next event that is not a heartbeat.
    fn receive(&mut self) -> Result<Vec<u8>> {
        let mut front = [0; 8];
        self.0.read_exact(&mut front)?;
        let header = EventHeader::peek(&front)?.context("a header has eight bytes")?;
        let mut body = vec![0; header.length - front.len()];
        self.0.read_exact(&mut body)?;
        if header.event_type == EventType::HeartbeatRequest { self.receive() } else { Ok(body) }
    }
}

fn put_header(event_bytes: usize) -> [u8; 8] {
    let [a, b, c, d] = (event_bytes as u32).to_be_bytes();
    [a, b, c, d, 0x42, 2, 0, 0]
}
