//! Whether the broker's certificates load, and for how long they are valid.

use tickspool_node::TlsConfig;
use tickspool_node::runtime::check_certificates;

use super::report::{Check, Finding};

const CHECK: Check = Check("certificates");

/// One finding for each certificate that needs attention, or else one for the first to expire.
pub(super) fn check(config: &TlsConfig) -> Vec<Finding> {
    let mut validities = match check_certificates(config) {
        Ok(validities) => validities,
        Err(error) => return vec![CHECK.fail(error.to_string(), "check --tls-cert, --tls-key and --tls-client-ca")],
    };
    validities.sort_by_key(|validity| validity.not_after);
    let due = validities.iter().filter(|validity| validity.needs_attention());
    let warnings =
        Vec::from_iter(due.map(|it| CHECK.warn(it.to_string(), "replace the file; a running broker reloads it")));
    if warnings.is_empty() { vec![CHECK.ok(validities[0].to_string())] } else { warnings }
}
