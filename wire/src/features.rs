//! The feature string of an identity: `FIELD:VALUE,VALUE;FIELD:VALUE`.

use std::fmt;

use crate::Encoding;

/// The features that we know, out of those that the other end lists. `Display` writes the feature string.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Features {
    /// `PROTOCOL_ENCODING:BER`.
    pub ber: bool,
    /// `PROTOCOL_ENCODING:JSON`.
    pub json: bool,
    /// `MPS:MESSAGE_PROPERTIES_EX`: new-style properties.
    pub new_properties: bool,
    /// `SUBSCRIPTIONS:CONFIGURE_STREAM`: the configure request that carries expressions.
    pub configure_stream: bool,
    /// `COMPRESSION:LZ4`, an extension: compression type 7.
    pub lz4: bool,
    /// `TICKSPOOL:SEQUENCE`, an extension: a stamp on each PUSH and a position on each CONFIRM and REJECT.
    pub sequence: bool,
    /// `TICKSPOOL:REJECT`, an extension: REJECT events from a client.
    pub reject: bool,
    /// `TICKSPOOL:RECEIPT`, an extension: receipts for the confirms that ask, and a queue's durability on opening it.
    pub receipt: bool,
    /// `TICKSPOOL:EXCLUSIVE`, an extension: a reader that is its app's only one.
    pub exclusive: bool,
    /// `TICKSPOOL:CHECKSUM`, an extension of SEQUENCE: each PUSH carries the CRC of its data.
    pub checksum: bool,
    /// `TICKSPOOL:CAUSE`, an extension: an ACK says why its message was not stored.
    pub cause: bool,
    /// `TICKSPOOL:FAILOVER`, an extension: the broker sends heartbeats without being asked, and says when it has no
    /// leader.
    pub failover: bool,
    /// `TICKSPOOL:RESUME`, an extension: numbered and conditional posts, and queues that are kept while idle.
    pub resume: bool,
    /// `TICKSPOOL:ADMIN`, an extension: an admin session exchanges [typed commands and answers](crate::admin).
    pub admin: bool,
    /// `TICKSPOOL:FEED`, an extension of SEQUENCE: replay, snapshots and conflation, with marks among the PUSHes.
    pub feed: bool,
    /// `TICKSPOOL:DECIMAL`, an extension: a client may mark a string property as an exact decimal.
    pub decimal: bool,
}

impl Features {
    /// Everything that we know.
    pub const ALL: Self = Self {
        ber: true,
        json: true,
        new_properties: true,
        configure_stream: true,
        lz4: true,
        sequence: true,
        reject: true,
        receipt: true,
        exclusive: true,
        checksum: true,
        cause: true,
        failover: true,
        resume: true,
        admin: true,
        feed: true,
        decimal: true,
    };

    /// Reads a feature string. Unknown fields and values are ignored, and only the first field of a name counts.
    pub fn parse(text: &str) -> Self {
        let mut features = Self::default();
        for (name, value, flag) in features.table() {
            *flag = text
                .split(';')
                .filter_map(|field| field.split_once(':'))
                .find(|&(field, _)| field == name)
                .is_some_and(|(_, values)| values.split(',').any(|listed| listed == value));
        }
        features
    }

    /// What a broker advertises to a client with these features: the standard ones, and the extensions it listed.
    pub fn answer(&self) -> Self {
        Self { ber: true, json: true, new_properties: true, configure_stream: true, ..*self }
    }

    /// These features, less every extension.
    pub fn standard(&self) -> Self {
        let Self { ber, json, new_properties, configure_stream, .. } = *self;
        Self { ber, json, new_properties, configure_stream, ..Self::default() }
    }

    /// The encoding in which to answer a client with these features.
    pub fn encoding(&self) -> Encoding {
        if self.json && !self.ber { Encoding::Json } else { Encoding::Ber }
    }

    /// Field, value and flag of each feature. The values of one field are adjacent.
    fn table(&mut self) -> [(&'static str, &'static str, &mut bool); 16] {
        [
            ("PROTOCOL_ENCODING", "BER", &mut self.ber),
            ("PROTOCOL_ENCODING", "JSON", &mut self.json),
            ("MPS", "MESSAGE_PROPERTIES_EX", &mut self.new_properties),
            ("SUBSCRIPTIONS", "CONFIGURE_STREAM", &mut self.configure_stream),
            ("COMPRESSION", "LZ4", &mut self.lz4),
            ("TICKSPOOL", "SEQUENCE", &mut self.sequence),
            ("TICKSPOOL", "REJECT", &mut self.reject),
            ("TICKSPOOL", "RECEIPT", &mut self.receipt),
            ("TICKSPOOL", "EXCLUSIVE", &mut self.exclusive),
            ("TICKSPOOL", "CHECKSUM", &mut self.checksum),
            ("TICKSPOOL", "CAUSE", &mut self.cause),
            ("TICKSPOOL", "FAILOVER", &mut self.failover),
            ("TICKSPOOL", "RESUME", &mut self.resume),
            ("TICKSPOOL", "ADMIN", &mut self.admin),
            ("TICKSPOOL", "FEED", &mut self.feed),
            ("TICKSPOOL", "DECIMAL", &mut self.decimal),
        ]
    }
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut features = *self;
        let mut previous = None;
        for (name, value, _) in features.table().into_iter().filter(|(_, _, flag)| **flag) {
            match previous.replace(name) {
                None => write!(f, "{name}:{value}")?,
                Some(previous) if previous == name => write!(f, ",{value}")?,
                Some(_) => write!(f, ";{name}:{value}")?,
            }
        }
        Ok(())
    }
}
