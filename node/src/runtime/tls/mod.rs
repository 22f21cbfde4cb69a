//! TLS for clients and for HTTP: the broker's certificates, and the handshakes that are done before a shard is involved.

mod certificate;
mod handshakes;
mod settings;

pub use self::certificate::Validity;
pub(super) use self::certificate::user_of;
pub(super) use self::handshakes::{Handshakes, Secured};
pub use self::settings::check_certificates;
pub(super) use self::settings::{Settings, SettingsInForce};
