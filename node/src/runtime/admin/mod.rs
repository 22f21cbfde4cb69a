//! Serves operators: admin commands, metrics and passwords. All of it runs on threads that may block, and asks the
//! shards by message, so that nothing here takes a lock on one or makes a turn long.

mod command;
mod desk;
mod http;
mod metrics;
mod passwords;
mod peek;
mod perform;
mod render;
mod workers;

pub(super) use self::command::ClusterCommand;
pub(super) use self::desk::{Desk, Errand};
pub(super) use self::http::{HTTP_CONNECTIONS_MAX, serve_http};
pub(super) use self::passwords::Passwords;
pub use self::passwords::{Access, User, hash_password};
pub use self::peek::preview;
pub(super) use self::perform::run_command;
pub(super) use self::render::table;
pub(super) use self::workers::Workers;
