//! Decides what becomes of each queue, and makes one catalog that agrees with all the partitions.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use tickspool_wire::Guid;

use super::feed_plan::{RetainedOutcome, ValuesOutcome, recover_values};
use super::names::KnownNames;
use super::rebuild::{KeptQueue, Rebuild};
use super::records::{QueueFacts, SurvivingRecords};
use super::settings::{bind, is_hidden};
use crate::catalog::Catalog;
use crate::domain::{Domain, Mode, Settings, built_in_domain};
use crate::id::{PartitionId, Place, QueueId, Sequence};
use crate::record::QueueAddress;
use crate::record::codec::Malformed;
use crate::store::history::History;
use crate::store::queue::{Sequences, clip, count_of, only};

/// The domain that takes a queue whose own name or domain is lost.
const SALVAGED_DOMAIN: &str = "salvaged";

/// What a salvage does to one queue.
#[derive(Clone, Debug)]
pub struct QueueOutcome {
    /// Where it lives.
    pub address: QueueAddress,
    /// Its URI from now on.
    pub uri: String,
    /// Whether that URI is in the domain `salvaged`, because its own is lost or leads elsewhere.
    pub is_renamed: bool,
    /// How many pending messages it keeps.
    pub kept: u64,
    /// The messages that are gone, though no surviving record shows that every app was done with them.
    pub lost: Vec<Range<Sequence>>,
    /// The GUIDs of those, as far as they can be read.
    pub lost_guids: Vec<(Sequence, Guid)>,
    /// Sequences that are not on the disk, and may well have been confirmed: the checkpoint that knew is damaged.
    pub unaccounted: Vec<Range<Sequence>>,
    /// If the queue may have had messages of which no trace is left: the first sequence that they would have had.
    pub unknown_from: Option<Sequence>,
    /// Whether its next message starts a new epoch, because that message's sequence may have been used before.
    pub has_new_epoch: bool,
    /// If its domain has retention.
    pub retained: Option<RetainedOutcome>,
    /// If it keeps last values on disk, or did under a name that is lost.
    pub last_values: Option<ValuesOutcome>,
}

impl QueueOutcome {
    /// How many messages are in [`lost`](Self::lost).
    pub fn lost_count(&self) -> u64 {
        self.lost.iter().map(|range| range.end - range.start).sum()
    }
}

/// Takes the records of every partition, in order. Gives what to write for each, and the outcome of every queue by URI.
/// `read` gives so many bytes from a place in a partition's damaged journal.
///
/// # Errors
/// A batch of this partition does not read as it did before. The disk is still failing.
pub fn plan_salvage(
    known: &KnownNames,
    mut partitions: Vec<SurvivingRecords>,
    mut read: impl FnMut(PartitionId, Place, usize) -> Vec<u8>,
) -> Result<(Vec<Rebuild>, Vec<QueueOutcome>), (PartitionId, Malformed)> {
    let mut catalog = Catalog::default();
    known.domains().for_each(|domain| catalog.define(Arc::clone(domain)));
    let mut settings = known.settings.clone();
    for records in &mut partitions {
        std::mem::take(&mut records.catalog_settings).into_sorted().for_each(|setting| settings.note(setting));
        known.domains().for_each(|domain| records.follow(known, Arc::clone(domain)));
        let retired = records.base.retired.last().map(|ids| QueueId(ids.end.0 - 1));
        let seen =
            [retired, records.queues.keys().next_back().copied(), known.last_ids.get(&records.partition).copied()];
        catalog.partitions.entry(records.partition).or_default().last_queue =
            seen.into_iter().flatten().max().unwrap_or_default();
        records.queues.retain(|id, _| !records.base.retired.contains(id));
    }
    settings.apply_to(&mut catalog);
    let mut names_kept = names_kept(known, &catalog, &partitions);
    // Epochs come from the clock, so no partition's may start again below a time that any has seen.
    let time = partitions.iter().map(|records| records.time).max().unwrap_or_default();

    let (mut rebuilds, mut outcomes) = (Vec::new(), Vec::new());
    for mut records in partitions {
        let mut rebuild = Rebuild::new(records.partition, time);
        for (queue, mut facts) in std::mem::take(&mut records.queues) {
            let address = QueueAddress { partition: records.partition, queue };
            let kept_name = names_kept.remove(&address);
            let is_renamed = kept_name.is_none();
            let (domain, name) = kept_name.unwrap_or_else(|| {
                facts.apps.clear();
                (salvaged_domain(&catalog), format!("partition-{}-queue-{queue}", records.partition))
            });
            let wanted = wanted(&facts, &domain.settings);
            let uri = format!("bmq://{}/{name}", domain.name);
            let mut outcome =
                QueueOutcome { is_renamed, ..outcome(address, uri, &facts, &wanted, &records, &domain.settings) };
            let mut values = None;
            if let Some(key) = domain.settings.last_value_key().filter(|_| domain.settings.is_journaled()) {
                let mut read = |place, length| read(records.partition, place, length);
                let ends_in_hole = facts.holes_passed < records.holes;
                let recovered = recover_values(&mut facts, key, ends_in_hole, &mut read);
                (values, outcome.last_values) = Some(recovered.map_err(|cause| (records.partition, cause))?).unzip();
            } else if is_renamed && (facts.feed.has_orphaned_values || facts.feed.values.is_some()) {
                outcome.last_values = Some(ValuesOutcome { is_incomplete: true, ..ValuesOutcome::default() });
            }
            let retained = outcome.retained.as_ref().map(|retained| retained.kept.clone());
            // What is retained must reach the queue's end. So the end moves back, as it does when the log's end is lost.
            if let Some(end) = retained.as_ref().map(|kept| kept.end).filter(|&end| end <= facts.last) {
                (facts.last, outcome.has_new_epoch) = (Sequence(end.0 - 1), true);
            }
            let has_losses = !outcome.lost.is_empty()
                || !outcome.unaccounted.is_empty()
                || outcome.retained.as_ref().is_some_and(|retained| !retained.lost.is_empty())
                || outcome.last_values.as_ref().is_some_and(ValuesOutcome::has_losses);
            // A lost message that its producer posts again must not be taken for a duplicate.
            if has_losses || outcome.unknown_from.is_some() {
                facts.history = History::default();
            }
            facts.history.absorb_guids(&facts.intact_guids);
            let stays = !is_renamed || outcome.kept > 0;
            if stays {
                catalog.define(Arc::clone(&domain));
                if is_renamed {
                    bind(&mut catalog, &domain.name);
                }
                catalog.assign(domain.id, name.clone(), address);
                let has_new_epoch = outcome.has_new_epoch;
                rebuild.add_queue(queue, domain, name, KeptQueue { facts, wanted, retained, values, has_new_epoch });
            }
            outcomes.extend((stays || has_losses).then_some(outcome));
        }
        rebuilds.push(rebuild);
    }
    let catalog = Rc::new(catalog);
    rebuilds.iter_mut().for_each(|rebuild| rebuild.agree_with(&catalog));
    outcomes.sort_by(|a, b| a.uri.cmp(&b.uri));
    Ok((rebuilds, outcomes))
}

/// The domain and name of each queue that keeps its own.
fn names_kept(
    known: &KnownNames,
    catalog: &Catalog,
    partitions: &[SurvivingRecords],
) -> BTreeMap<QueueAddress, (Arc<Domain>, String)> {
    let mut claims = Vec::new();
    for records in partitions {
        for (&queue, facts) in &records.queues {
            let address = QueueAddress { partition: records.partition, queue };
            let Some((id, name)) = known.queues.get(&address) else { continue };
            let fits = |domain: &&Arc<Domain>| {
                !is_hidden(catalog, &domain.name) && (domain.settings.is_journaled() || facts.sources.is_empty())
            };
            claims.extend(known.latest(*id).filter(fits).map(|domain| (facts.last_arrival, address, domain, name)));
        }
    }
    // If the record that deleted a queue is lost, that queue and a later one have the same name. The one used last keeps it.
    claims.sort_by_key(|&(arrival, address, ..)| Reverse((arrival, address.queue)));
    let mut taken = BTreeSet::new();
    claims.retain(|&(_, _, domain, name)| taken.insert((domain.id, name)));
    claims.into_iter().map(|(_, address, domain, name)| (address, (Arc::clone(domain), name.clone()))).collect()
}

/// An operator may have given the usual name to an alias, or to a domain that stores nothing. A number is added then.
fn salvaged_domain(catalog: &Catalog) -> Arc<Domain> {
    let is_usable = |name: &String| match catalog.by_name(name) {
        Some(listing) => listing.domain.settings.is_journaled() && !is_hidden(catalog, name),
        None => catalog.binding(name).is_none(),
    };
    let numbered = (2u64..).map(|number| format!("{SALVAGED_DOMAIN}-{number}"));
    let name = [SALVAGED_DOMAIN.to_owned()].into_iter().chain(numbered).find(is_usable).expect("some number is free");
    if let Some(listing) = catalog.by_name(&name) {
        return Arc::clone(&listing.domain);
    }
    let settings = built_in_domain("local.priority").expect("it is built in");
    Arc::new(Domain { id: catalog.next_domain_id(), revision: 1, name, settings })
}

/// The sequences that an app or the outbox may still want.
fn wanted(facts: &QueueFacts, settings: &Settings) -> Sequences {
    let unexpired = facts.expired_below.max(Sequence::FIRST)..facts.last + 1;
    let mut wanted: Sequences = facts.outbox.iter().map(|letter| only(letter.sequence)).collect();
    for app in settings.apps.iter().filter(|_| !unexpired.is_empty() && settings.mode != Mode::Broadcast) {
        match facts.apps.get(&app.name) {
            Some(app) => wanted.extend(app.done.gaps(&unexpired)),
            None => wanted.insert(unexpired.clone()),
        }
    }
    wanted
}

fn outcome(
    address: QueueAddress,
    uri: String,
    facts: &QueueFacts,
    wanted: &Sequences,
    records: &SurvivingRecords,
    settings: &Settings,
) -> QueueOutcome {
    let missing: Sequences = wanted.iter().flat_map(|range| facts.sources.gaps(range)).collect();
    let next = facts.last + 1;
    let doubtful = Sequence(0)..facts.known_from.unwrap_or(next);
    // Every stored message is on the disk. So if no data is damaged, what cannot be found was not stored.
    let is_possible = |_: &&Range<Sequence>| records.has_damaged_data;
    let mut unaccounted: Sequences =
        missing.overlapping(&doubtful).filter(is_possible).map(|range| clip(range, &doubtful)).collect();
    let mut lost = missing.clone();
    lost.remove(doubtful);
    let guids = facts.damaged_guids.iter().filter(|(sequence, _)| missing.contains(sequence));
    let lost_guids: Vec<_> = guids.map(|(&sequence, &guid)| (sequence, guid)).collect();
    for &(sequence, _) in &lost_guids {
        lost.insert(only(sequence));
        unaccounted.remove(only(sequence));
    }
    let (ends_in_hole, is_unlisted) = (facts.holes_passed < records.holes, facts.known_from.is_none());
    let may_go_on = ends_in_hole || (is_unlisted && records.has_damaged_data);
    QueueOutcome {
        address,
        uri,
        is_renamed: false,
        kept: count_of(wanted) - count_of(&missing),
        lost: lost.into_iter().collect(),
        lost_guids,
        unaccounted: unaccounted.into_iter().collect(),
        unknown_from: (settings.is_journaled() && may_go_on).then_some(next),
        has_new_epoch: settings.is_journaled() && (ends_in_hole || is_unlisted),
        retained: settings.retention.map(|retention| RetainedOutcome::of(facts, retention)),
        last_values: None,
    }
}
