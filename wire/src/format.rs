//! How a message's application data is laid out.

use crate::Features;

/// The most application data in one message, as sent and once expanded.
pub const DATA_BYTES_MAX: usize = 64 << 20;

/// Whether application data starts with a properties area, and of which kind.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum PropertyStyle {
    /// The data is all payload.
    #[default]
    None = 0,
    /// Property headers hold lengths, and compression covers the area as well as the payload.
    Old = 1,
    /// Property headers hold offsets, and compression covers the payload only.
    New = 2,
}

/// A compression algorithm.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Compression {
    /// The bytes as they are.
    #[default]
    None = 0,
    /// One RFC 1950 stream. Every BlazingMQ SDK reads it.
    Zlib = 1,
    /// The expanded size as a little-endian `u32`, then one LZ4 block. A Tickspool extension.
    Lz4 = 7,
}

impl Compression {
    #[inline]
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        match code {
            0 => Some(Self::None),
            1 => Some(Self::Zlib),
            7 => Some(Self::Lz4),
            _ => None,
        }
    }
}

/// All that is needed to read a message's application data. Store it with the data.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Format {
    /// The kind of properties area.
    pub style: PropertyStyle,
    /// The compression.
    pub compression: Compression,
}

impl Format {
    /// No properties and no compression.
    pub const PLAIN: Self = Self { style: PropertyStyle::None, compression: Compression::None };

    /// A stable encoding for storage: the style in bits 1-0, the wire's compression type in bits 4-2.
    #[inline]
    pub fn to_byte(self) -> u8 {
        self.style as u8 | (self.compression as u8) << 2
    }

    /// The inverse of [`to_byte`](Self::to_byte).
    #[inline]
    pub fn from_byte(byte: u8) -> Option<Self> {
        let style = match byte & 3 {
            0 => PropertyStyle::None,
            1 => PropertyStyle::Old,
            2 => PropertyStyle::New,
            _ => return None,
        };
        Some(Self { style, compression: Compression::from_code(byte >> 2)? })
    }

    /// Whether the properties are compressed too, so that the data must be expanded before they can be read.
    #[inline]
    pub fn hides_properties(self) -> bool {
        self.style == PropertyStyle::Old && self.compression != Compression::None
    }

    /// Whether a client or broker with these features can read the data as it is.
    #[inline]
    pub fn is_readable_by(self, reader: &Features) -> bool {
        (self.style != PropertyStyle::New || reader.new_properties)
            && (self.compression != Compression::Lz4 || reader.lz4)
    }
}
