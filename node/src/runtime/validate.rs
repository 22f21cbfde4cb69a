//! Finds the settings that this machine or the data directories rule out. It changes nothing, so `tickspool check` runs
//! the very checks that a start begins with.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::path::Path;

use tickspool_core::PartitionId;
use tickspool_journal::{BUDGET_BYTES_MIN, MemberFile, budget_bytes_min, segment_bytes_for};
use tickspool_transport::ipc::IpcListener;

use super::descriptors::ClientLimit;
use super::machine;
use crate::config::{BrokerConfig, IpcConfig};
use crate::error::BrokerError;
use tickspool_offline::{About, partition_path, read_member};

impl BrokerConfig {
    /// Checks the settings against this machine and the data directories that exist, even while a broker uses them.
    /// Returns how many clients the broker could serve at once.
    ///
    /// # Errors
    /// The first reason for which a broker would refuse these settings.
    pub fn validate(&self) -> Result<usize, BrokerError> {
        client_limit(self).map(|limit| limit.connections_max)
    }
}

/// Makes the checks of [`BrokerConfig::validate`].
pub(super) fn client_limit(config: &BrokerConfig) -> Result<ClientLimit, BrokerError> {
    machine::check_cores(&config.cores)?;
    if let Some(path) = &config.domains {
        path.read_dir().map_err(|cause| BrokerError::Domains { path: path.clone(), cause })?;
    }
    check_listeners(config)?;
    check_places(config)?;

    // A member file that cannot be read is damage and not a setting. The start itself reports or repairs that.
    let members = Vec::from_iter(config.data_dirs.iter().map(|path| read_member(path).ok().flatten()));
    check_nodes(config, &members)?;
    let made = members.iter().flatten().next().map(|member| member.partition_count as u16);
    let one_for_each_shard = (config.cores.len() / config.data_dirs.len()).max(1) as u16;
    let partition_count = config.partitions.or(made).unwrap_or(one_for_each_shard);
    let mut segment_files = 0u64;
    for (path, member) in config.data_dirs.iter().zip(&members) {
        segment_files =
            segment_files.saturating_add(segment_files_max(config, partition_count, path, member.as_ref())?);
    }
    ClientLimit::new(config, partition_count, segment_files)
}

/// A port that another program has is left for the start to find, since it may be the broker that is to be restarted.
fn check_listeners(config: &BrokerConfig) -> Result<(), BrokerError> {
    let mut taken = Vec::new();
    let mut claim = |address: SocketAddr| {
        let is_everywhere = |it: &SocketAddr| it.ip().is_unspecified();
        let overlaps = |other: &SocketAddr| {
            other.port() == address.port()
                && (other.ip() == address.ip() || is_everywhere(other) || is_everywhere(&address))
                && other.is_ipv4() == address.is_ipv4()
        };
        if address.port() != 0 && taken.iter().any(overlaps) {
            return Err(io::Error::other("another of this broker's listeners has that port"));
        }
        taken.push(address);
        if is_everywhere(&address) { Ok(()) } else { check_is_local(address) }
    };
    if let Some(address) = config.listen {
        claim(address).map_err(|cause| BrokerError::Listen { address, cause })?;
    }
    if let Some(address) = config.tls_listen() {
        claim(address).map_err(|cause| BrokerError::TlsListen { address, cause })?;
    }
    if let Some(IpcConfig { path, .. }) = &config.ipc {
        IpcListener::check_path(path).map_err(|cause| BrokerError::IpcListen { path: path.clone(), cause })?;
    }
    if let Some(address) = config.admin_listen {
        claim(address).map_err(|cause| BrokerError::AdminListen { address, cause })?;
    }
    let Some(address) = config.cluster.as_ref().map(|cluster| &cluster.peers[&cluster.node]) else { return Ok(()) };
    // As in a bind, it is enough that one of the name's addresses works.
    let nameless = Err(io::Error::other("the name has no address"));
    let claimed = address.to_socket_addrs().and_then(|all| all.fold(nameless, |done, it| done.or_else(|_| claim(it))));
    claimed.map_err(|cause| BrokerError::PeerListen { address: address.clone(), cause })
}

/// Binding a datagram socket asks the kernel whether the address is this machine's, and takes no listener's port.
fn check_is_local(mut address: SocketAddr) -> io::Result<()> {
    address.set_port(0);
    match UdpSocket::bind(address) {
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => Err(error),
        _ => Ok(()),
    }
}

/// Each data directory must be a folder of its own on a disk, or be possible to make there.
fn check_places(config: &BrokerConfig) -> Result<(), BrokerError> {
    let (mut places, mut unusable) = (Vec::new(), 0);
    for path in &config.data_dirs {
        let absolute = std::path::absolute(path).about(path)?;
        let existing = absolute.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("/"));
        if !existing.is_dir() {
            // With several data directories, a minority of them may be unusable.
            unusable += 1;
            if 2 * unusable >= config.data_dirs.len() {
                return Err(io::ErrorKind::NotADirectory).about(path).map_err(BrokerError::from);
            }
        } else if rustix::fs::statfs(existing).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC) {
            let cause = "tmpfs keeps nothing through a reboot".to_owned();
            return Err(tickspool_offline::DirectoryError::NoDirectIo { path: path.clone(), cause }.into());
        }
        let missing = absolute.strip_prefix(existing).unwrap_or(&absolute);
        let place = existing.canonicalize().map_or(absolute.clone(), |existing| existing.join(missing));
        if let Some(earlier) = places.iter().position(|earlier| *earlier == place) {
            let cause = format!("it is the same folder as {:?}; give each --data-dir once", config.data_dirs[earlier]);
            return Err(io::Error::other(cause)).about(path).map_err(BrokerError::from);
        }
        places.push(place);
    }
    Ok(())
}

fn check_nodes(config: &BrokerConfig, members: &[Option<MemberFile>]) -> Result<(), BrokerError> {
    let made =
        Vec::from_iter(config.data_dirs.iter().zip(members).filter_map(|(path, it)| Some((path, (*it)?.member_id))));
    for (index, &(path, node)) in made.iter().enumerate() {
        if config.cluster.as_ref().is_some_and(|cluster| u64::from(cluster.node.0) != node) {
            return Err(tickspool_offline::DirectoryError::OtherNode { path: path.clone(), made: node }.into());
        }
        if let Some(&(earlier, _)) = made[..index].iter().find(|&&(_, earlier)| earlier == node) {
            return Err(BrokerError::SameNode(earlier.clone(), path.clone()));
        }
    }
    Ok(())
}

/// The most segment files that one data directory can have. It fails if the budget or the partitions do not fit.
fn segment_files_max(
    config: &BrokerConfig,
    partition_count: u16,
    path: &Path,
    member: Option<&MemberFile>,
) -> Result<u64, BrokerError> {
    let partitions = u32::from(partition_count);
    if let Some(made) = member.map(|member| member.partition_count).filter(|&made| made != partitions) {
        return Err(BrokerError::PartitionCount { made });
    }
    let budget_bytes = config.journal_bytes / u64::from(partitions);
    let budget_min = member.map_or(BUDGET_BYTES_MIN, |member| budget_bytes_min(member.segment_bytes));
    let segment_bytes = member.map(|member| member.segment_bytes).or_else(|| segment_bytes_for(budget_bytes).ok());
    let Some(segment_bytes) = segment_bytes.filter(|_| budget_bytes >= budget_min) else {
        return Err(tickspool_offline::DirectoryError::Budget {
            partitions,
            bytes_min: budget_min * u64::from(partitions),
        }
        .into());
    };
    // After its budget was lowered, a journal has more files than that allows until their messages are consumed.
    let present = |partition| partition_path(path, PartitionId(partition)).read_dir().map_or(0, Iterator::count) as u64;
    Ok((0..partition_count).map(|partition| present(partition).max(budget_bytes / u64::from(segment_bytes))).sum())
}
