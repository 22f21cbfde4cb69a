//! Messages as a raw session sends and receives them.

use tickspool_wire::{
    Compression, Compressor, Confirm, Format, Guid, Properties, PropertyStyle, Stamp, Step, Transcoder, Value,
    write_properties,
};

/// A message to post. Its fields may be set to anything, valid or not.
#[derive(Clone, Debug)]
pub struct Draft {
    /// How to read `data`.
    pub format: Format,
    /// Properties and payload, as sent.
    pub data: Vec<u8>,
    /// The session makes one if there is none.
    pub guid: Option<Guid>,
    /// Whether it asks for an ACK.
    pub wants_ack: bool,
    /// A CRC to state in place of the true one.
    pub crc: Option<u32>,
    /// The condition on which it is stored.
    pub step: Option<Step>,
}

impl Draft {
    /// A payload with new-style properties.
    pub fn new(payload: impl AsRef<[u8]>, properties: &[(&str, Value<'_>)]) -> Self {
        Self::encoded(payload, properties, PropertyStyle::New, Compression::None)
    }

    /// A payload with one integer property.
    pub fn with(payload: impl AsRef<[u8]>, name: &str, value: i64) -> Self {
        Self::new(payload, &[(name, Value::Int64(value))])
    }

    /// A message in any format. With compression, the payload must be one that shrinks.
    pub fn encoded(
        payload: impl AsRef<[u8]>,
        properties: &[(&str, Value<'_>)],
        style: PropertyStyle,
        compression: Compression,
    ) -> Self {
        let mut data = Vec::new();
        let style = write_properties(&mut data, style, properties.iter().copied()).unwrap();
        let format = Format { style, compression };
        let clear_bytes = if format.hides_properties() { 0 } else { data.len() };
        data.extend_from_slice(payload.as_ref());
        if compression != Compression::None {
            let input = data.split_off(clear_bytes);
            assert!(Compressor::new().compress(compression, &input, &mut data), "the payload does not shrink");
        }
        Self::raw(format, data)
    }

    /// Any bytes, said to be in `format`.
    pub fn raw(format: Format, data: impl Into<Vec<u8>>) -> Self {
        Self { format, data: data.into(), guid: None, wants_ack: true, crc: None, step: None }
    }

    /// Gives it a GUID.
    pub fn guid(self, guid: Guid) -> Self {
        Self { guid: Some(guid), ..self }
    }

    /// Asks for no ACK.
    pub fn without_ack(self) -> Self {
        Self { wants_ack: false, ..self }
    }
}

impl From<&str> for Draft {
    fn from(payload: &str) -> Self {
        Self::raw(Format::PLAIN, payload)
    }
}

impl From<String> for Draft {
    fn from(payload: String) -> Self {
        Self::raw(Format::PLAIN, payload)
    }
}

impl From<u32> for Draft {
    fn from(number: u32) -> Self {
        number.to_string().into()
    }
}

/// A PUSH, for one subscription.
#[derive(Clone, Debug)]
pub struct Delivery {
    /// The session's number for the queue.
    pub queue_id: u32,
    /// The session's number for the reader.
    pub sub_id: u32,
    /// Which of the reader's subscriptions it came for, counted from 0.
    pub subscription: usize,
    /// The message's identity.
    pub guid: Guid,
    /// How to read `data`.
    pub format: Format,
    /// Properties and payload, as sent.
    pub data: Vec<u8>,
    /// Whether it is marked as a redelivery, or as set aside before.
    pub is_out_of_order: bool,
    /// Its place in the queue, if the session asked for that extension.
    pub stamp: Option<Stamp>,
}

impl Delivery {
    /// The payload, expanded.
    pub fn payload(&self) -> Vec<u8> {
        let mut transcoder = Transcoder::new();
        let (format, data) = transcoder.expand(self.format, &self.data).unwrap();
        data[Properties::parse(data, format.style).unwrap().area_len()..].to_vec()
    }

    /// The payload, as text.
    pub fn text(&self) -> String {
        String::from_utf8(self.payload()).unwrap()
    }

    /// The properties.
    pub fn properties(&self) -> Properties<'_> {
        assert!(!self.format.hides_properties(), "the broker should have expanded old-style properties");
        Properties::parse(&self.data, self.format.style).unwrap()
    }

    /// The value of a property that must be there.
    #[track_caller]
    pub fn property(&self, name: &str) -> Value<'_> {
        self.properties().get(name).unwrap_or_else(|| panic!("the message has no property {name:?}"))
    }

    /// The record that confirms or rejects it.
    pub fn record(&self) -> Confirm {
        let position = self.stamp.map(|stamp| stamp.position());
        Confirm { queue_id: self.queue_id, guid: self.guid, sub_id: self.sub_id, position }
    }
}

/// The payloads, as text.
pub fn texts(deliveries: &[Delivery]) -> Vec<String> {
    deliveries.iter().map(Delivery::text).collect()
}
