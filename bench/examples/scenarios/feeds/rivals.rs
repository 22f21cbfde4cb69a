//! How fast Redis Streams and JetStream read back what they hold. Redis has it in memory, and JetStream in the page cache.

use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tempfile::TempDir;
use tickspool_bench::on_core;

use crate::backlog_clients::PAYLOAD_BYTES;
use crate::rig::Rig;
use crate::rival::RivalServer;

const MESSAGES: usize = 2_000_000;
/// Posts and reads go in steps of this many. Two reads are open at once, so the server never waits for the reader.
const STEP: usize = 4000;

pub(super) struct Rivals {
    redis: Connection,
    jetstream: Connection,
    consumers: usize,
    _servers: ([RivalServer; 2], [TempDir; 2]),
}

struct Connection {
    input: BufReader<TcpStream>,
    output: BufWriter<TcpStream>,
    line: Vec<u8>,
}

impl Rivals {
    /// Starts both on the cores of this thread, which they do not outlive, and fills them.
    pub(super) fn start(rig: &Rig) -> Result<Self> {
        let folders = [rig.folder()?, rig.folder()?];
        let servers =
            [RivalServer::redis(folders[0].path(), false)?, RivalServer::jetstream(folders[1].path(), false)?];
        let (mut redis, mut jetstream) = (Connection::to(&servers[0])?, Connection::to(&servers[1])?);
        jetstream.output.write_all(b"CONNECT {\"verbose\":false}\r\nSUB inbox 1\r\n")?;
        jetstream.call("STREAM.CREATE.q", &json!({ "name": "q", "subjects": ["q"], "storage": "file" }))?;
        let payload = ".".repeat(PAYLOAD_BYTES);
        for first in (1..=MESSAGES).step_by(STEP) {
            for number in first..first + STEP {
                write!(redis.output, "XADD q {number}-0 f {payload}\r\n")?;
                write!(jetstream.output, "PUB q inbox {PAYLOAD_BYTES}\r\n{payload}\r\n")?;
            }
            redis.output.flush().and(jetstream.output.flush())?;
            (0..2 * STEP).try_for_each(|_| redis.read_line().map(drop))?;
            (0..STEP).try_for_each(|_| jetstream.read_message().map(drop))?;
        }
        Ok(Self { redis, jetstream, consumers: 0, _servers: (servers, folders) })
    }

    pub(super) fn replay_rates(&mut self, rig: &Rig) -> Result<(f64, f64)> {
        self.consumers += 1;
        let name = format!("c{}", self.consumers);
        let config =
            json!({ "durable_name": name, "ack_policy": "none", "deliver_policy": "all", "mem_storage": true });
        self.jetstream
            .call(&format!("CONSUMER.DURABLE.CREATE.q.{name}"), &json!({ "stream_name": "q", "config": config }))?;
        let range = |output: &mut BufWriter<_>, first| write!(output, "XRANGE q {first} {}\r\n", first + STEP - 1);
        let request = json!({ "batch": STEP }).to_string();
        let pull = |output: &mut BufWriter<_>, _| {
            write!(output, "PUB $JS.API.CONSUMER.MSG.NEXT.q.{name} inbox {}\r\n{request}\r\n", request.len())
        };
        on_core(rig.generator_core, || {
            let redis = self.redis.read_all(range, Connection::read_entry);
            Ok(redis.and_then(|redis| Ok((redis, self.jetstream.read_all(pull, Connection::read_message)?))))
        })?
    }
}

impl Connection {
    fn to(server: &RivalServer) -> Result<Self> {
        let stream = TcpStream::connect(server.address)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(std::time::Duration::from_secs(30)))?;
        Ok(Self {
            input: BufReader::with_capacity(256 << 10, stream.try_clone()?),
            output: BufWriter::new(stream),
            line: Vec::new(),
        })
    }

    /// Returns the messages a second.
    fn read_all(
        &mut self,
        ask: impl Fn(&mut BufWriter<TcpStream>, usize) -> std::io::Result<()>,
        read: fn(&mut Self) -> Result<&[u8]>,
    ) -> Result<f64> {
        let began = Instant::now();
        ask(&mut self.output, 1)?;
        for next in (1 + STEP..=MESSAGES + 1).step_by(STEP) {
            if next <= MESSAGES {
                ask(&mut self.output, next).and(self.output.flush())?;
            }
            for _ in 0..STEP {
                ensure!(read(self)?.len() == PAYLOAD_BYTES, "a rival gave something other than a message");
            }
        }
        Ok(MESSAGES as f64 / began.elapsed().as_secs_f64())
    }

    fn read_line(&mut self) -> Result<&[u8]> {
        self.line.clear();
        self.input.read_until(b'\n', &mut self.line)?;
        let line = self.line.strip_suffix(b"\r\n").context("a rival closed the connection")?;
        ensure!(!line.starts_with(b"-"), "a rival answered {}", line.escape_ascii());
        Ok(line)
    }

    fn read_counted(&mut self, length: usize) -> Result<&[u8]> {
        self.line.resize(length + 2, 0);
        self.input.read_exact(&mut self.line)?;
        Ok(&self.line[..length])
    }

    /// The payload of the next entry that Redis gives.
    fn read_entry(&mut self) -> Result<&[u8]> {
        const _: () = assert!(PAYLOAD_BYTES == 128);
        while self.read_line()? != b"$128" {}
        self.read_counted(PAYLOAD_BYTES)
    }

    /// The payload of the next message that NATS gives.
    fn read_message(&mut self) -> Result<&[u8]> {
        loop {
            let line = self.read_line()?;
            if line.starts_with(b"MSG ") {
                let length = str::from_utf8(line.rsplit(|&byte| byte == b' ').next().unwrap_or_default())?.parse()?;
                return self.read_counted(length);
            } else if line == b"PING" {
                self.output.write_all(b"PONG\r\n").and(self.output.flush())?;
            }
        }
    }

    fn call(&mut self, method: &str, request: &serde_json::Value) -> Result<()> {
        let request = request.to_string();
        write!(self.output, "PUB $JS.API.{method} inbox {}\r\n{request}\r\n", request.len())
            .and(self.output.flush())?;
        let answer: serde_json::Value = serde_json::from_slice(self.read_message()?)?;
        ensure!(answer.get("error").is_none(), "{method} failed: {answer}");
        Ok(())
    }
}
