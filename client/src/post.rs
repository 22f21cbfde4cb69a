//! A message to post, and its result.

use crate::{AckCause, AckStatus, Compression, Guid, Progress, Queue, Value};

/// A message to post. A reference to any bytes or text converts into one.
///
/// ```
/// use tickspool_client::{Compression, Post};
///
/// let properties = [("qty", 300.into()), ("sym", "VOD.L".into())];
/// let post = Post::new("the payload").properties(&properties).compression(Compression::Lz4);
/// ```
#[derive(Debug, Clone, Copy)]
pub struct Post<'a> {
    pub(crate) payload: &'a [u8],
    pub(crate) properties: &'a [(&'a str, Value<'a>)],
    pub(crate) compression: Compression,
    pub(crate) name: Name,
    pub(crate) wants_ack: bool,
    pub(crate) is_delete: bool,
}

/// What makes a post the same as an earlier one.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Name {
    Fresh,
    Guid(Guid),
    Key(Guid),
    Number(u64),
    /// Its GUID is fresh, and the producer's progress prevents a repeat.
    Reaching(Progress),
}

/// What stands for a producer's name on the wire.
///
/// In the GUID of a numbered post it takes the places of the client id and the counter, and the number that of the
/// tick.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ProducerName {
    client_id: [u8; 6],
    counter: u32,
    /// What the broker keeps the producer's progress under.
    pub(crate) hash: u64,
}

impl ProducerName {
    pub(crate) fn new(name: &[u8]) -> Self {
        let [a, b, c, d, e, f, g, h, i, ..] = digest(b"producer:", name);
        let hash = u64::from_be_bytes([a, b, c, d, e, f, g, h]);
        Self { client_id: [a, b, c, d, e, f], counter: u32::from_be_bytes([0, g, h, i]), hash }
    }

    #[inline]
    pub(crate) fn guid(self, number: u64) -> Option<Guid> {
        Some(Guid::from_parts(self.counter, number, self.client_id)).filter(|guid| guid.tick() == number)
    }
}

/// The first 16 bytes of a SHA-1, as in a name-based UUID. It can never change, or an upgrade would store posts twice.
fn digest(kind: &[u8], name: &[u8]) -> [u8; 16] {
    let mut hasher = sha1_smol::Sha1::from(kind);
    hasher.update(name);
    let [first @ .., _, _, _, _] = hasher.digest().bytes();
    first
}

impl<'a> Post<'a> {
    /// A message with this payload, of 1 byte to 64 MiB.
    #[inline]
    pub fn new(payload: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self {
            payload: payload.as_ref(),
            properties: &[],
            compression: Compression::None,
            name: Name::Fresh,
            wants_ack: true,
            is_delete: false,
        }
    }

    /// Up to 255 named values, which subscriptions can test. Names are unique and start with a letter or digit.
    #[inline]
    pub fn properties(self, properties: &'a [(&'a str, Value<'a>)]) -> Self {
        Self { properties, ..self }
    }

    /// Makes the message remove its key's last value, in a domain that keeps those. The key is the one among its
    /// [properties](Self::properties) that the domain names. Readers that have the key get the message, and
    /// [`Message::is_delete`](crate::Message::is_delete) tells them what it means.
    #[inline]
    pub fn delete(self) -> Self {
        Self { is_delete: true, ..self }
    }

    /// A hint to compress the payload. It is ignored under 1 KiB, when nothing is gained, and for LZ4 when the broker
    /// lacks it. Consumers always get the original.
    #[inline]
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// Your own identity for the message, such as a trade's id. Within its deduplication time a queue stores each key
    /// once, whoever posts it, so it is safe to post again after a crash or an unknown result. A queue that does not
    /// deduplicate gives an error.
    pub fn key(self, key: impl AsRef<[u8]>) -> Self {
        Self { name: Name::Key(Guid(digest(b"key:", key.as_ref()))), ..self }
    }

    /// Like [`key`](Self::key), for a [named producer](crate::Config::producer) that numbers its messages, as with a
    /// feed's sequence. Numbers are below 2^56. The broker holds them as ranges, so consecutive ones take none of the
    /// room that it has for keys.
    #[inline]
    pub fn number(self, number: u64) -> Self {
        Self { name: Name::Number(number), ..self }
    }

    /// The progress that a [resumable](crate::QueueOptions::resumable) writer has made once this message is stored. It
    /// takes the place of a key or a number.
    ///
    /// The message is stored only if the broker still has the digest of the post before it, and is otherwise refused
    /// with [`AckCause::OutOfStep`]. So give each post a digest of its own, and never 0.
    #[inline]
    pub fn reaching(self, progress: Progress) -> Self {
        Self { name: Name::Reaching(progress), ..self }
    }

    /// The message's GUID itself, such as [`Ack::guid`] of a post whose result is unknown. Within its deduplication
    /// time, a queue stores each GUID once.
    #[inline]
    pub fn guid(self, guid: Guid) -> Self {
        Self { name: Name::Guid(guid), ..self }
    }

    /// Asks for no ACK. Once sent, the message is not sent again, and a failure is only an
    /// [`Event::PostDropped`](crate::Event::PostDropped).
    #[inline]
    pub fn without_ack(self) -> Self {
        Self { wants_ack: false, ..self }
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Post<'a> {
    #[inline]
    fn from(payload: &'a T) -> Self {
        Self::new(payload)
    }
}

/// Ties an [`Ack`] to its post.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(pub(crate) u64);

impl Token {
    /// How many posts this client had taken before, on any queue. Use it to index your own tables.
    #[inline]
    pub fn index(self) -> u64 {
        self.0
    }
}

/// The result of a post. Each post that asked for one gets exactly one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ack {
    /// What the post returned.
    pub token: Token,
    /// Where it was posted.
    pub queue: Queue,
    /// The message's identity, which consumers see too.
    pub guid: Guid,
    /// The result, as the standard protocol puts it. [`is_in_doubt`](Self::is_in_doubt) tells what a failure means.
    pub status: AckStatus,
    /// Why the broker did not store the message this time, with the limit that it met. Only a Tickspool broker reports
    /// it.
    pub cause: Option<AckCause>,
    pub(crate) is_in_doubt: bool,
}

impl Ack {
    /// Whether the broker accepted the message.
    #[inline]
    pub fn is_success(&self) -> bool {
        self.status == AckStatus::Success
    }

    /// Whether the queue had accepted this key, number or GUID before, and so stored nothing now. That is a success.
    /// After a lost connection, the earlier copy may have been this very post. Only a Tickspool broker reports it.
    #[inline]
    pub fn is_duplicate(&self) -> bool {
        self.cause == Some(AckCause::Duplicate)
    }

    /// Whether the post failed, and the message may be in the queue all the same. Its status is then
    /// [`AckStatus::Unknown`].
    #[inline]
    pub fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }
}
