//! The NATS client protocol, which core NATS and JetStream share.

use std::io;
use std::net::SocketAddr;

use tickspool_transport::Security;

use super::socket::{Socket, Stop, counted, line, number};

#[derive(Debug, PartialEq)]
enum Frame<'a> {
    Message(Message<'a>),
    Ping,
    Pong,
    Info,
}

#[derive(Debug, PartialEq)]
pub(super) struct Message<'a> {
    /// Empty if no reply is asked for.
    pub(super) reply_subject: &'a [u8],
    pub(super) payload: &'a [u8],
}

#[inline]
fn frame<'a>(input: &mut &'a [u8]) -> Result<Frame<'a>, Stop> {
    let line = line(input)?;
    if let Some((reply_subject, size)) = line.strip_prefix(b"MSG ").and_then(message_arguments) {
        return Ok(Frame::Message(Message { reply_subject, payload: counted(input, size)? }));
    }
    match line {
        b"PING" => Ok(Frame::Ping),
        b"PONG" => Ok(Frame::Pong),
        _ if line.starts_with(b"INFO ") => Ok(Frame::Info),
        _ => Err(Stop::unexpected(line)),
    }
}

/// The last two of `subject subscription [reply-subject] size`.
#[inline]
fn message_arguments(arguments: &[u8]) -> Option<(&[u8], usize)> {
    let last_space = arguments.iter().rposition(|&byte| byte == b' ')?;
    let reply_subject = arguments[..last_space].splitn(3, |&byte| byte == b' ').nth(2).unwrap_or_default();
    Some((reply_subject, number(&arguments[last_space + 1..])?))
}

/// Takes a frame, answers it if it is a PING, and returns it if it is a message.
#[inline]
pub(super) fn message<'a>(input: &mut &'a [u8], output: &mut Vec<u8>) -> Result<Option<Message<'a>>, Stop> {
    match frame(input)? {
        Frame::Message(message) => return Ok(Some(message)),
        Frame::Ping => output.extend_from_slice(b"PONG\r\n"),
        Frame::Pong | Frame::Info => {}
    }
    Ok(None)
}

/// `subjects` is the subject, and after a space the one for a reply, if any.
#[inline]
pub(super) fn write_publish(output: &mut Vec<u8>, subjects: &[u8], payload: &[u8]) {
    let mut size = itoa::Buffer::new();
    for part in [b"PUB ", subjects, b" ", size.format(payload.len()).as_bytes(), b"\r\n", payload, b"\r\n"] {
        output.extend_from_slice(part);
    }
}

/// Connects, and waits until the subscription is in force.
pub(super) fn connect(address: SocketAddr, tls: Option<&Security>, subscription: Option<&str>) -> io::Result<Socket> {
    let mut socket = Socket::connect(address)?;
    if let Some(security) = tls {
        // The server sends its INFO line in plain text, and then awaits the handshake.
        socket.wait_for(|input, _| frame(input).map(drop))?;
        socket.start_tls(security)?;
    }
    let subscribe = subscription.map(|subject| format!("SUB {subject} 1\r\n")).unwrap_or_default();
    let greeting = format!("CONNECT {{\"verbose\":false,\"pedantic\":false}}\r\n{subscribe}PING\r\n");
    socket.output.extend_from_slice(greeting.as_bytes());
    while !socket.wait_for(|input, _| Ok(frame(input)? == Frame::Pong))? {}
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::super::socket::check_framing;
    use super::*;

    #[test]
    fn frames_are_parsed_however_they_are_cut() {
        let message = |reply_subject, payload| Frame::Message(Message { reply_subject, payload });
        let cases: [(&[u8], _); 6] = [
            (b"MSG q 1 4\r\na\r\nb\r\n", message(b"", b"a\r\nb")),
            (b"MSG q 12 $JS.ACK.q.c.1.7.7.17.0 2\r\nhi\r\n", message(b"$JS.ACK.q.c.1.7.7.17.0", b"hi")),
            (b"MSG a 1 0\r\n\r\n", message(b"", b"")),
            (b"INFO {\"max_payload\":1048576} \r\n", Frame::Info),
            (b"PING\r\n", Frame::Ping),
            (b"PONG\r\n", Frame::Pong),
        ];
        for (bytes, expected) in cases {
            assert_eq!(frame(&mut &bytes[..]).unwrap(), expected);
            check_framing(bytes, |input| frame(input).map(drop));
        }
    }

    #[test]
    fn a_ping_is_answered_and_an_error_fails_in_the_servers_words() {
        let (mut input, mut output) = (&b"PING\r\n-ERR 'Slow Consumer'\r\n"[..], Vec::new());
        assert_eq!(message(&mut input, &mut output).unwrap(), None);
        assert_eq!(output, b"PONG\r\n");
        let result = message(&mut input, &mut output);
        assert!(matches!(result, Err(Stop::Failed(error)) if error.to_string().contains("Slow Consumer")));
    }

    #[test]
    fn a_publish_names_its_size() {
        let mut output = Vec::new();
        write_publish(&mut output, b"q a", b"hello");
        assert_eq!(output, b"PUB q a 5\r\nhello\r\n");
    }
}
