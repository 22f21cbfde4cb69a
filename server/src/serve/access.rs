//! Decides who may do what when the settings say nothing, and refuses to open a broker to a network by accident.

use std::fmt;
use std::net::SocketAddr;

use anyhow::{Context, bail};
use tickspool_node::Access;

/// A listener can be reached from other machines, and the settings have no `[access]`.
#[derive(Debug)]
pub(crate) struct AccessMissing {
    flag: &'static str,
    address: SocketAddr,
}

impl fmt::Display for AccessMissing {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { flag, address } = self;
        write!(
            out,
            "{flag} {address} is not loopback, so the file that --config names must say who may do what. Give it \
             users, or add these lines to let anyone who can reach that address read and write:\n\n\
             [access.anonymous]\nread = [\"*\"]\nwrite = [\"*\"]"
        )
    }
}

impl std::error::Error for AccessMissing {}

/// Without settings, clients must connect on loopback, and whoever is on this machine has every right.
pub(super) fn resolve(
    plain: Option<SocketAddr>,
    tls: Option<SocketAddr>,
    access: Option<Access>,
) -> anyhow::Result<Access> {
    let mut listeners = [("--listen", plain), ("--tls-listen", tls)].into_iter();
    let exposed = listeners.find_map(|(flag, address)| {
        address.filter(|it| !it.ip().to_canonical().is_loopback()).map(|address| AccessMissing { flag, address })
    });
    let Some(access) = access else { return exposed.map_or(Ok(Access::open()), |missing| Err(missing.into())) };
    if let Some(AccessMissing { address, .. }) = exposed.filter(|_| !access.anonymous.admin.is_empty()) {
        bail!("anonymous clients cannot be admins on {address}, which is not loopback; give a user that right");
    }
    access.check().map_err(anyhow::Error::msg).context("in the [access] settings")?;
    Ok(access)
}
