//! Redis Streams over RESP2: pipelined `XADD`, a blocking `XREADGROUP`, and one `XACK` for many messages.

use std::io::{self, Write};
use std::net::SocketAddr;

use tickspool_bench::Tracker;

use super::socket::{Socket, Stop, counted, line, number};
use super::stand_in::{Imitable, Script};
use super::{ConfirmTimer, Driver};

/// Trimming keeps more messages than may be in flight, so it never takes one that is unread.
const ADD: [&str; 7] = ["XADD", "q", "MAXLEN", "~", "10000", "*", "f"];
/// One read, and so one sync, can take all that is in flight.
const READ: [&str; 11] = ["XREADGROUP", "GROUP", "g", "c", "COUNT", "8192", "BLOCK", "0", "STREAMS", "q", ">"];
const CONFIRM: [&str; 3] = ["XACK", "q", "g"];
/// A transaction that is this long ends without waiting for the answer to the one before.
const TRANSACTION_MESSAGES: u64 = 4096;

#[derive(Debug, PartialEq)]
enum Token<'a> {
    Status,
    Integer(usize),
    Bulk(&'a [u8]),
    /// Its elements follow as further tokens.
    Array(usize),
}

#[inline]
fn token<'a>(input: &mut &'a [u8]) -> Result<Token<'a>, Stop> {
    let line = line(input)?;
    match line.split_first().map(|(kind, rest)| (kind, number(rest))) {
        Some((b'+', _)) => Ok(Token::Status),
        Some((b':', Some(value))) => Ok(Token::Integer(value)),
        Some((b'$', Some(length))) => counted(input, length).map(Token::Bulk),
        Some((b'*', Some(length))) => Ok(Token::Array(length)),
        _ => Err(Stop::unexpected(line)),
    }
}

/// What a consumer reads. A batch is taken an entry at a time, so that a long one need not be whole.
#[derive(Debug, PartialEq)]
enum Reply<'a> {
    Confirmed(usize),
    Batch(usize),
    Entry { id: &'a [u8], payload: &'a [u8] },
}

#[inline]
fn reply<'a>(input: &mut &'a [u8]) -> Result<Reply<'a>, Stop> {
    use Token::{Array, Bulk, Integer};
    let whole = *input;
    match token(input)? {
        Integer(count) => Some(Reply::Confirmed(count)),
        Array(1) => match (token(input)?, token(input)?, token(input)?) {
            (Array(2), Bulk(_), Array(entries @ 1..)) => Some(Reply::Batch(entries)),
            _ => None,
        },
        Array(2) => match (token(input)?, token(input)?, token(input)?, token(input)?) {
            (Bulk(id), Array(2), Bulk(_), Bulk(payload)) => Some(Reply::Entry { id, payload }),
            _ => None,
        },
        _ => None,
    }
    .ok_or_else(|| Stop::unexpected(whole))
}

#[inline]
fn write_bulk(output: &mut Vec<u8>, bytes: &[u8]) {
    for part in [b"$", itoa::Buffer::new().format(bytes.len()).as_bytes(), b"\r\n", bytes, b"\r\n"] {
        output.extend_from_slice(part);
    }
}

/// Writes a command, of which the caller writes `more` further arguments.
fn write_command(output: &mut Vec<u8>, words: &[&str], more: usize) {
    write!(output, "*{}\r\n", words.len() + more).expect("a vector takes any write");
    words.iter().for_each(|word| write_bulk(output, word.as_bytes()));
}

fn add_command() -> Vec<u8> {
    let mut command = Vec::new();
    write_command(&mut command, &ADD, 1);
    command
}

pub(crate) struct Redis {
    producer: Socket,
    consumer: Socket,
    add_command: Vec<u8>,
    /// Redis syncs once for each read from a socket, of about 16 KiB. A transaction makes a sync cover more.
    uses_transactions: bool,
    posted: u64,
    /// The posts that are not in an open transaction.
    executed: u64,
    acked: u64,
    /// The entries that the batch being read has yet to bring.
    batch_left: usize,
    /// The arguments of the next `XACK`.
    ids: Vec<u8>,
    id_count: usize,
    /// Messages received, less those that an `XACK`'s answer has counted.
    unconfirmed: usize,
    confirm_timer: ConfirmTimer,
}

impl Redis {
    pub(crate) fn connect(address: SocketAddr, uses_transactions: bool) -> io::Result<Self> {
        let (producer, mut consumer) = (Socket::connect(address)?, Socket::connect(address)?);
        write_command(&mut consumer.output, &["XGROUP", "CREATE", "q", "g", "$", "MKSTREAM"], 0);
        consumer.wait_for(|input, _| token(input).map(drop))?;
        Ok(Self { uses_transactions, ..Self::over(producer, vec![consumer]) })
    }

    fn poll_producer(&mut self, tracker: &mut Tracker) -> io::Result<()> {
        let open = self.posted - self.executed;
        if self.uses_transactions && open > 0 && (self.acked == self.executed || open >= TRANSACTION_MESSAGES) {
            write_command(&mut self.producer.output, &["EXEC"], 0);
            self.executed = self.posted;
        }
        if !self.producer.exchange()? {
            return Ok(());
        }
        tracker.read_clock();
        self.producer.parse_all(|input, _| {
            // The other tokens are a transaction's OK, QUEUED and array.
            if let Token::Bulk(_id) = token(input)? {
                tracker.acked(0, self.acked);
                self.acked += 1;
            }
            Ok(())
        })
    }

    fn poll_consumer(&mut self, tracker: &mut Tracker) -> io::Result<()> {
        if !self.consumer.exchange()? {
            return Ok(());
        }
        let now_ns = tracker.read_clock();
        self.consumer.parse_all(|input, output| {
            match reply(input)? {
                Reply::Confirmed(count) => self.unconfirmed = self.unconfirmed.saturating_sub(count),
                Reply::Batch(entries) => self.batch_left = entries,
                Reply::Entry { id, payload } => {
                    tracker.delivered(0, payload);
                    write_bulk(&mut self.ids, id);
                    self.id_count += 1;
                    self.unconfirmed += 1;
                    self.batch_left = self.batch_left.saturating_sub(1);
                    if self.batch_left == 0 {
                        if self.confirm_timer.fires(now_ns) {
                            write_command(output, &CONFIRM, std::mem::take(&mut self.id_count));
                            output.append(&mut self.ids);
                        }
                        write_command(output, &READ, 0);
                    }
                }
            }
            Ok(())
        })?;
        self.consumer.flush()
    }
}

impl Driver for Redis {
    #[inline]
    fn post(&mut self, payload: &[u8]) {
        if self.uses_transactions && self.posted == self.executed {
            write_command(&mut self.producer.output, &["MULTI"], 0);
        }
        self.producer.output.extend_from_slice(&self.add_command);
        write_bulk(&mut self.producer.output, payload);
        self.posted += 1;
    }

    fn poll(&mut self, tracker: &mut Tracker) -> io::Result<()> {
        self.poll_producer(tracker).and_then(|()| self.poll_consumer(tracker))
    }

    fn finish(&mut self) -> io::Result<()> {
        let mut await_count = |socket: &mut Socket, left_over: usize| -> io::Result<()> {
            while self.unconfirmed > left_over {
                let count = socket.wait_for(|input, _| match reply(input)? {
                    Reply::Confirmed(count) => Ok(count),
                    _ => Err(Stop::Failed(io::Error::other("a message came after the last"))),
                })?;
                self.unconfirmed = self.unconfirmed.saturating_sub(count);
            }
            Ok(())
        };
        await_count(&mut self.consumer, self.id_count)?;
        // The consumer's connection is blocked in its read, so the last confirms take the other.
        if self.id_count > 0 {
            write_command(&mut self.producer.output, &CONFIRM, std::mem::take(&mut self.id_count));
            self.producer.output.append(&mut self.ids);
        }
        await_count(&mut self.producer, 0)
    }
}

impl Imitable for Redis {
    fn over(producer: Socket, mut consumers: Vec<Socket>) -> Self {
        let mut consumer = consumers.remove(0);
        write_command(&mut consumer.output, &READ, 0);
        Self {
            producer,
            consumer,
            add_command: add_command(),
            uses_transactions: false,
            posted: 0,
            executed: 0,
            acked: 0,
            batch_left: 0,
            ids: Vec::new(),
            id_count: 0,
            unconfirmed: 0,
            confirm_timer: ConfirmTimer::default(),
        }
    }

    fn script(size: usize) -> Script {
        const ID: &str = "$17\r\n1700000000000-100\r\n";
        Script {
            post_header_bytes: add_command().len() + format!("${size}\r\n").len(),
            ack: ID.into(),
            batch_header: |entries| format!("*1\r\n*2\r\n$1\r\nq\r\n*{entries}\r\n"),
            delivery_header: format!("*2\r\n{ID}*2\r\n$1\r\nf\r\n${size}\r\n"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::socket::check_framing;
    use super::*;

    #[test]
    fn a_consumers_replies_are_parsed_however_they_are_cut() {
        let cases: [(&[u8], _); 3] = [
            (b":1024\r\n", Reply::Confirmed(1024)),
            (b"*1\r\n*2\r\n$1\r\nq\r\n*37\r\n", Reply::Batch(37)),
            (b"*2\r\n$3\r\n5-0\r\n*2\r\n$1\r\nf\r\n$4\r\na\r\nb\r\n", Reply::Entry { id: b"5-0", payload: b"a\r\nb" }),
        ];
        for (frame, expected) in cases {
            assert_eq!(reply(&mut &frame[..]).unwrap(), expected);
            check_framing(frame, |input| reply(input).map(drop));
        }
    }

    #[test]
    fn an_error_a_nil_and_a_trimmed_entry_fail_in_the_servers_words() {
        for (frame, words) in [("-OOM full\r\n", "OOM full"), ("*-1\r\n", "*-1"), ("*2\r\n$1\r\n5\r\n*-1\r\n", "*-1")] {
            let result = reply(&mut frame.as_bytes());
            assert!(matches!(result, Err(Stop::Failed(error)) if error.to_string().contains(words)), "{frame}");
        }
    }

    #[test]
    fn a_command_counts_the_arguments_that_follow_it() {
        let mut output = Vec::new();
        write_command(&mut output, &CONFIRM, 1);
        write_bulk(&mut output, b"5-10");
        assert_eq!(output, b"*4\r\n$4\r\nXACK\r\n$1\r\nq\r\n$1\r\ng\r\n$4\r\n5-10\r\n");
    }
}
