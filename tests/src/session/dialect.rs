//! The kinds of client that a raw session can pass for.

use tickspool_wire::control::{ClientIdentity, ClientLanguage, ClientType, GuidInfo, PROTOCOL_VERSION};
use tickspool_wire::{Encoding, Features};

/// How a session speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// As the C++ and Python SDKs: BER, and GUIDs of its own.
    Cpp,
    /// As the Java SDK: JSON only, correlation ids, and no event but CONTROL, PUSH and ACK.
    Java,
    /// As an early Java SDK, which also has only old-style properties and the older configure request.
    OldJava,
    /// As the Rust client, with all of Tickspool's extensions.
    Native,
    /// As an admin tool.
    Admin,
}

impl Dialect {
    /// What such a client says first.
    pub fn identity(self, client_id: [u8; 6]) -> ClientIdentity {
        let client_id = client_id.iter().filter(|_| !self.is_java()).map(|byte| format!("{byte:02X}")).collect();
        ClientIdentity {
            protocol_version: PROTOCOL_VERSION,
            client_type: if self == Self::Admin { ClientType::Admin } else { ClientType::Client },
            sdk_language: if self.is_java() { ClientLanguage::Java } else { ClientLanguage::Cpp },
            process_name: "tickspool-tests".into(),
            features: self.features().to_string(),
            guid_info: GuidInfo { client_id, nanoseconds_from_epoch: 0 },
            ..ClientIdentity::default()
        }
    }

    pub(super) fn features(self) -> Features {
        match self {
            Self::Cpp | Self::Admin => Features::parse("PROTOCOL_ENCODING:BER,JSON;MPS:MESSAGE_PROPERTIES_EX"),
            Self::Java => Features::parse("PROTOCOL_ENCODING:JSON;MPS:MESSAGE_PROPERTIES_EX"),
            Self::OldJava => Features::parse("PROTOCOL_ENCODING:JSON"),
            Self::Native => Features::ALL,
        }
    }

    pub(super) fn encoding(self) -> Encoding {
        if self.is_java() { Encoding::Json } else { Encoding::Ber }
    }

    pub(super) fn is_java(self) -> bool {
        matches!(self, Self::Java | Self::OldJava)
    }
}
