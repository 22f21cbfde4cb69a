//! Decides who may do what when the settings say nothing, and refuses to open a broker to a network by accident.

use std::fmt;
use std::net::SocketAddr;

use anyhow::{Context, ensure};
use tickspool_node::Access;

/// A listener can be reached from other machines, and the settings have no `[access]`.
#[derive(Debug)]
pub(crate) struct AccessMissing {
    flag: &'static str,
    address: SocketAddr,
    /// Whether clients can connect only from this machine, and so may be admins.
    has_local_clients: bool,
}

impl fmt::Display for AccessMissing {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { flag, address, has_local_clients } = self;
        let (what, admin) = match has_local_clients {
            true => ("scrape the metrics, and keep the rights of clients on this machine", "\nadmin = [\"*\"]"),
            false => ("read and write", ""),
        };
        write!(
            out,
            "{flag} {address} is not loopback, so the file that --config names must say who may do what. Give it \
             users, or add these lines to let anyone who can reach that address {what}:\n\n\
             [access.anonymous]\nread = [\"*\"]\nwrite = [\"*\"]{admin}"
        )
    }
}

impl std::error::Error for AccessMissing {}

/// Without settings, every listener must be on loopback, and whoever is on this machine has every right.
pub(super) fn resolve(listen: SocketAddr, http: Option<SocketAddr>, access: Option<Access>) -> anyhow::Result<Access> {
    let is_loopback = |address: SocketAddr| address.ip().to_canonical().is_loopback();
    let has_local_clients = is_loopback(listen);
    let Some(access) = access else {
        let mut listeners = [("--listen", listen)].into_iter().chain(http.map(|http| ("--admin-listen", http)));
        return match listeners.find(|&(_, address)| !is_loopback(address)) {
            Some((flag, address)) => Err(AccessMissing { flag, address, has_local_clients }.into()),
            None => Ok(Access::open()),
        };
    };
    ensure!(
        has_local_clients || access.anonymous.admin.is_empty(),
        "anonymous clients cannot be admins on {listen}, which is not loopback; give a user that right"
    );
    access.check().map_err(anyhow::Error::msg).context("in the [access] settings")?;
    Ok(access)
}
