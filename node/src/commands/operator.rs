//! Whoever has sent a command, and the domain that a name gives them.

use std::sync::Arc;

use tickspool_core::{Domain, covers};
use tickspool_wire::admin::CommandError;
use tickspool_wire::is_valid_domain;

use super::cluster::Cluster;
use super::files;

/// The patterns of the domains in which a command's sender has the admin right.
pub(crate) struct Operator(pub(crate) Vec<String>);

impl Operator {
    pub(crate) fn require_all(&self) -> Result<(), CommandError> {
        self.0
            .iter()
            .any(|pattern| pattern == "*")
            .then_some(())
            .ok_or(CommandError::NotAllowed { domain: "*".to_owned() })
    }

    /// Requires the admin right in at least one domain. A list needs only that, since it leaves out the other domains.
    pub(super) fn require_any(&self) -> Result<(), CommandError> {
        if self.0.is_empty() { self.require_all() } else { Ok(()) }
    }

    pub(super) fn require(&self, domain: &str) -> Result<(), CommandError> {
        if !is_valid_domain(domain) {
            return Err(CommandError::Invalid(format!("{domain:?} is not the name of a domain")));
        }
        covers(&self.0, domain).then_some(()).ok_or_else(|| CommandError::NotAllowed { domain: domain.to_owned() })
    }

    /// The domain that a name leads to, for a command that only reads. That may be one whose removal was cut short.
    pub(super) async fn domain_to_read(&self, cluster: &Cluster, name: &str) -> Result<Arc<Domain>, CommandError> {
        self.require(name)?;
        let info = files::lookup_or_submit(cluster, name).await?;
        let domain = info.target.or_else(|error| info.with_queues.ok_or(error))?;
        self.require(&domain.name).map(|()| domain)
    }

    /// The domain with this name, for a command that drops or moves messages. An alias is refused, so that such a
    /// command never reaches a domain that it does not name.
    pub(super) async fn domain_to_change(&self, cluster: &Cluster, name: &str) -> Result<Arc<Domain>, CommandError> {
        match self.domain_to_read(cluster, name).await? {
            domain if domain.name == name => Ok(domain),
            domain => Err(CommandError::IsAlias { alias: name.to_owned(), target: domain.name.clone() }),
        }
    }
}
