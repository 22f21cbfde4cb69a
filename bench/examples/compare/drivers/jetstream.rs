//! JetStream as a work queue on file: asynchronous publishes, and a durable pull consumer that acks each message.

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use serde_json::{Value, json};
use tickspool_bench::Tracker;

use super::socket::{PAUSE, Socket, TIMEOUT};
use super::stand_in::{Imitable, Script};
use super::{ConfirmTimer, Driver, nats};

/// A stream answers in order, so all posts share one reply subject, which the server then finds in its cache.
const POST_SUBJECTS: &str = "q acks";
const PULL_MESSAGES: usize = 4096;
/// One is being served while the next is on its way.
const OPEN_PULLS: usize = 2;

pub(crate) struct JetStream {
    producer: Socket,
    consumer: Socket,
    answered: u64,
    received: usize,
    confirms: Vec<u8>,
    confirm_timer: ConfirmTimer,
}

impl JetStream {
    pub(crate) fn connect(address: SocketAddr) -> io::Result<Self> {
        let mut producer = nats::connect(address, None, Some("acks"))?;
        let stream = json!({ "name": "q", "subjects": ["q"], "retention": "workqueue", "storage": "file" });
        call(&mut producer, "STREAM.CREATE.q", &stream)?;
        let consumer = json!({ "durable_name": "c", "ack_policy": "explicit", "max_ack_pending": 65_536 });
        call(&mut producer, "CONSUMER.DURABLE.CREATE.q.c", &json!({ "stream_name": "q", "config": consumer }))?;
        Ok(Self::over(producer, vec![nats::connect(address, None, Some("pulled"))?]))
    }
}

/// Calls JetStream's API on the producer's connection, while no post awaits its answer.
fn call(producer: &mut Socket, method: &str, request: &Value) -> io::Result<Value> {
    let subjects = format!("$JS.API.{method} acks");
    nats::write_publish(&mut producer.output, subjects.as_bytes(), request.to_string().as_bytes());
    loop {
        let answer = producer.wait_for(|input, output| {
            Ok(nats::message(input, output)?.map(|message| serde_json::from_slice::<Value>(message.payload)))
        })?;
        if let Some(answer) = answer.transpose()? {
            let refusal = answer.get("error").map(|error| io::Error::other(format!("{method} failed: {error}")));
            return refusal.map_or(Ok(answer), Err);
        }
    }
}

fn write_pull(output: &mut Vec<u8>) {
    let request = json!({ "batch": PULL_MESSAGES }).to_string();
    nats::write_publish(output, b"$JS.API.CONSUMER.MSG.NEXT.q.c pulled", request.as_bytes());
}

/// The server writes `error` before `stream`, if there is one.
#[inline]
fn is_acceptance(answer: &[u8]) -> bool {
    answer.starts_with(br#"{"stream":"#)
}

impl Driver for JetStream {
    #[inline]
    fn post(&mut self, payload: &[u8]) {
        nats::write_publish(&mut self.producer.output, POST_SUBJECTS.as_bytes(), payload);
    }

    fn poll(&mut self, tracker: &mut Tracker) -> io::Result<()> {
        if self.producer.exchange()? {
            tracker.read_clock();
            self.producer.parse_all(|input, output| {
                let Some(answer) = nats::message(input, output)? else { return Ok(()) };
                if is_acceptance(answer.payload) {
                    tracker.acked(0, self.answered);
                } else {
                    tracker.refused(0, self.answered, answer.payload.escape_ascii());
                }
                self.answered += 1;
                Ok(())
            })?;
        }
        if self.consumer.exchange()? {
            let now_ns = tracker.read_clock();
            self.consumer.parse_all(|input, output| {
                let Some(message) = nats::message(input, output)? else { return Ok(()) };
                tracker.delivered(0, message.payload);
                nats::write_publish(&mut self.confirms, message.reply_subject, b"");
                self.received += 1;
                if self.received.is_multiple_of(PULL_MESSAGES) {
                    write_pull(output);
                }
                Ok(())
            })?;
            if self.confirm_timer.fires(now_ns) {
                self.consumer.output.append(&mut self.confirms);
            }
        }
        Ok(())
    }

    /// A work queue drops each message once it is acked.
    fn finish(&mut self) -> io::Result<()> {
        self.consumer.output.append(&mut self.confirms);
        let deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline {
            self.consumer.flush()?;
            if call(&mut self.producer, "STREAM.INFO.q", &json!({}))?["state"]["messages"] == 0 {
                return Ok(());
            }
            std::thread::sleep(PAUSE);
        }
        Err(io::Error::other("the stream still holds messages that were acked"))
    }
}

impl Imitable for JetStream {
    fn over(producer: Socket, mut consumers: Vec<Socket>) -> Self {
        let mut consumer = consumers.remove(0);
        (0..OPEN_PULLS).for_each(|_| write_pull(&mut consumer.output));
        Self {
            producer,
            consumer,
            answered: 0,
            received: 0,
            confirms: Vec::new(),
            confirm_timer: ConfirmTimer::default(),
        }
    }

    fn script(size: usize) -> Script {
        let ack = r#"{"stream":"q","seq":100000}"#;
        Script {
            post_header_bytes: format!("PUB {POST_SUBJECTS} {size}\r\n").len(),
            ack: format!("MSG acks 1 {}\r\n{ack}\r\n", ack.len()),
            batch_header: |_| String::new(),
            delivery_header: format!("MSG q 1 $JS.ACK.q.c.1.100000.100000.1700000000000000000.0 {size}\r\n"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_ack_accepts_a_post() {
        assert!(is_acceptance(br#"{"stream":"q","seq":7}"#));
        assert!(!is_acceptance(br#"{"error":{"code":429,"description":"too many requests"},"stream":"q","seq":0}"#));
        assert!(!is_acceptance(b""));
    }
}
