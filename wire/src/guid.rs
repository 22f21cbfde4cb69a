//! The 16-byte identity of a message.

use std::fmt;
use std::hash::{Hash, Hasher};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The identity of a message: any 16 bytes but all zeros.
///
/// The C++ SDK and our client use this layout, which the accessors assume:
///
/// ```text
/// | version 1 (2 bits) | counter (22 bits) | tick (56 bits) | client id (48 bits) |
/// ```
#[derive(
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    FromBytes,
    IntoBytes,
    KnownLayout,
    Immutable,
    Unaligned,
    serde::Serialize,
    serde::Deserialize,
)]
#[repr(transparent)]
pub struct Guid(pub [u8; 16]);

const COUNTER_MASK: u32 = (1 << 22) - 1;
const TICK_MASK: u64 = (1 << 56) - 1;

impl Guid {
    /// No GUID.
    pub const ZERO: Self = Self([0; 16]);

    /// Builds a GUID from the low 22 bits of `counter` and the low 56 bits of `tick`.
    #[inline]
    pub fn from_parts(counter: u32, tick: u64, client_id: [u8; 6]) -> Self {
        let [a, b, c, d, e, f] = client_id;
        let bits = 1 << 126
            | u128::from(counter & COUNTER_MASK) << 104
            | u128::from(tick & TICK_MASK) << 48
            | u128::from(u64::from_be_bytes([0, 0, a, b, c, d, e, f]));
        Self(bits.to_be_bytes())
    }

    /// The layout's version, 1 for the one shown above.
    #[inline]
    pub fn version(self) -> u8 {
        self.0[0] >> 6
    }

    /// How many GUIDs its generator had made before, modulo 2^22.
    #[inline]
    pub fn counter(self) -> u32 {
        (u128::from_be_bytes(self.0) >> 104) as u32 & COUNTER_MASK
    }

    /// Nanoseconds since its generator started.
    #[inline]
    pub fn tick(self) -> u64 {
        (u128::from_be_bytes(self.0) >> 48) as u64 & TICK_MASK
    }

    /// The generator's identity.
    #[inline]
    pub fn client_id(self) -> [u8; 6] {
        let [.., a, b, c, d, e, f] = self.0;
        [a, b, c, d, e, f]
    }

    /// Whether this is [`Guid::ZERO`].
    #[inline]
    pub fn is_zero(self) -> bool {
        self == Self::ZERO
    }
}

impl Hash for Guid {
    // One integer is cheaper to hash than a slice and its length.
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u128(u128::from_be_bytes(self.0));
    }
}

impl From<[u8; 16]> for Guid {
    fn from(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }
}

/// 32 upper-case hex digits, as BlazingMQ's tools print it.
impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032X}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Debug for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
