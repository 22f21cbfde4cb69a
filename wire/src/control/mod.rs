//! Negotiation, authentication and control messages, in BER and in JSON.
//!
//! The first CONTROL event in each direction holds a [`Negotiation`], and every later one a [`Control`].
//! Decoding skips unknown fields and gives absent ones their defaults, since versions differ by appended fields.

mod ber;
mod define;
mod schema;
mod text;

pub use schema::*;
pub use text::{Blob, Text};

use self::ber::{Element, Field};
use crate::event::unpad;
use crate::{Encoding, EventType};

/// Why a message cannot be decoded.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// The BER is malformed or does not fit the schema.
    #[error("bad BER in a control message: {0}")]
    Ber(&'static str),
    /// The JSON is malformed or does not fit the schema.
    #[error("bad JSON in a control message: {}", crate::printable(.0))]
    Json(String),
}

/// A message that fills an event: [`Negotiation`], [`Authentication`] or [`Control`].
pub trait Message {
    /// The type of event that carries it.
    const EVENT_TYPE: EventType;

    /// The message's bytes, without padding.
    fn encode(&self, encoding: Encoding) -> Vec<u8>;
}

/// A request or a response.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Control {
    /// Chosen by the client for a request, and repeated in the response.
    #[serde(rename = "rId", default, skip_serializing_if = "Option::is_none")]
    pub id: Option<i32>,
    /// What is asked or answered.
    #[serde(flatten)]
    pub body: Body,
}

impl Control {
    /// A message with an id.
    pub fn new(id: i32, body: Body) -> Self {
        Self { id: Some(id), body }
    }

    fn write_root(&self, out: &mut Vec<u8>) {
        self.id.write(0, out);
        self.body.write(1, out);
    }

    fn read_root(root: Element<'_>) -> Result<Self, DecodeError> {
        let id = root.child(0)?.map(i32::read).transpose()?;
        Ok(Self { id, body: Body::read(root.child(1)?.ok_or(ber::NO_CHOICE)?)? })
    }
}

/// In BER, a choice at the root sits in field 0 of a sequence.
macro_rules! root_choice {
    ($($name:ident),*) => {$(
        impl $name {
            fn write_root(&self, out: &mut Vec<u8>) {
                self.write(0, out);
            }

            fn read_root(root: Element<'_>) -> Result<Self, DecodeError> {
                Self::read(root.child(0)?.ok_or(ber::NO_CHOICE)?)
            }
        }
    )*};
}

root_choice!(Negotiation, Authentication);

macro_rules! root {
    ($($name:ident in $event_type:ident),*) => {$(
        impl $name {
            /// Reads an event's body, padding included.
            pub fn decode(body: &[u8], encoding: Encoding) -> Result<Self, DecodeError> {
                match encoding {
                    Encoding::Ber => Self::read_root(Element::root(body)?),
                    Encoding::Json => from_json(body),
                }
            }
        }

        impl Message for $name {
            const EVENT_TYPE: EventType = EventType::$event_type;

            fn encode(&self, encoding: Encoding) -> Vec<u8> {
                let mut out = Vec::new();
                match encoding {
                    Encoding::Ber => ber::constructed(ber::SEQUENCE, &mut out, |out| self.write_root(out)),
                    Encoding::Json => serde_json::to_writer(&mut out, self).expect("the schema has only string keys"),
                }
                out
            }
        }
    )*};
}

root!(Negotiation in Control, Authentication in Authentication, Control in Control);

fn from_json<T: serde::de::DeserializeOwned>(body: &[u8]) -> Result<T, DecodeError> {
    // A host or process name in another character set should not cost the client its connection.
    let text = String::from_utf8_lossy(unpad(body).unwrap_or(body));
    // The cause can quote the input, so it is cut to a length fit for a log.
    serde_json::from_str(&text).map_err(|error| DecodeError::Json(error.to_string().chars().take(200).collect()))
}
