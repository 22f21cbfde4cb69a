//! The flags that make a broker one node of a cluster.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use tickspool_node::ClusterConfig;
use tickspool_shard::NodeId;
use tickspool_shard::Secret;

const SECRET_BYTES: std::ops::RangeInclusive<usize> = 16..=4096;
const SECRETS_MAX: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Peer(NodeId, String);

impl FromStr for Peer {
    type Err = &'static str;

    /// The name is not looked up here, since another node's may not exist yet.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let has_port = |address: &str| {
            address
                .rsplit_once(':')
                .is_some_and(|(host, port)| !host.is_empty() && matches!(port.parse::<u16>(), Ok(1..)))
        };
        let (node, address) =
            text.split_once('=').filter(|(_, address)| has_port(address)).ok_or("write ID=HOST:PORT")?;
        Ok(Self(NodeId(node_id(node)?), address.to_owned()))
    }
}

pub(crate) fn node_id(text: &str) -> Result<u16, &'static str> {
    text.parse().ok().filter(|&id| id > 0).ok_or("a node's id is from 1 to 65535")
}

pub(super) fn config(
    node: Option<u16>,
    peers: Vec<Peer>,
    secret_files: &[PathBuf],
) -> anyhow::Result<Option<ClusterConfig>> {
    let node = match (node, peers.is_empty(), secret_files.is_empty()) {
        (None, true, true) => return Ok(None),
        (Some(node), false, false) => NodeId(node),
        _ => bail!("a node of a cluster needs all of --node-id, --peer and --cluster-secret-file"),
    };
    let mut addresses = BTreeMap::new();
    for Peer(peer, address) in peers {
        ensure!(!addresses.contains_key(&peer), "node {peer} has more than one --peer");
        if let Some((other, _)) = addresses.iter().find(|&(_, known)| *known == address) {
            bail!("nodes {other} and {peer} have the same address in --peer");
        }
        addresses.insert(peer, address);
    }
    ensure!(addresses.contains_key(&node), "node {node} needs a --peer of its own, which is where it listens");
    ensure!(secret_files.len() <= SECRETS_MAX, "the limit is {SECRETS_MAX} of --cluster-secret-file");
    let read = |path: &PathBuf| read_secret(path).with_context(|| format!("cannot use the secret in {path:?}"));
    let secrets = secret_files.iter().map(read).collect::<anyhow::Result<_>>()?;
    Ok(Some(ClusterConfig { node, peers: addresses, secrets }))
}

/// An editor may change a text file's encoding or its last line feed, and must not change the secret by that.
fn read_secret(path: &Path) -> anyhow::Result<Secret> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(*SECRET_BYTES.end() as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= *SECRET_BYTES.end(), "it is longer than {} bytes", SECRET_BYTES.end());
    let secret = tickspool_core::decode_text(&bytes).map_or(bytes, |text| text.trim().into());
    ensure!(
        SECRET_BYTES.contains(&secret.len()),
        "it is shorter than {} bytes; make one with `head -c 32 /dev/urandom | base64`",
        SECRET_BYTES.start()
    );
    Ok(Secret(secret))
}
