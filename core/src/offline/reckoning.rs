//! Decides what becomes of each queue, and makes one catalog that agrees with all the partitions.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use tickspool_wire::Guid;

use super::rebuild::Rebuild;
use super::remains::{Facts, Remains};
use super::survey::Survey;
use crate::catalog::Catalog;
use crate::domain::{Domain, Settings, built_in_domain};
use crate::id::{QueueId, Sequence};
use crate::record::QueueAddress;
use crate::store::history::History;
use crate::store::queue::{Sequences, clip, only};

/// The domain that takes a queue whose own name or domain is lost.
pub const SALVAGED_DOMAIN: &str = "salvaged";

/// What a salvage does to one queue.
#[derive(Clone, Debug)]
pub struct QueueFate {
    /// Where it lives.
    pub address: QueueAddress,
    /// Its URI from now on.
    pub uri: String,
    /// Whether that URI is in [`SALVAGED_DOMAIN`] because its own is lost.
    pub is_renamed: bool,
    /// How many messages it keeps.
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
}

impl QueueFate {
    /// How many messages are in [`lost`](Self::lost).
    pub fn lost_count(&self) -> u64 {
        count(&self.lost)
    }
}

pub(super) fn count<'a>(ranges: impl IntoIterator<Item = &'a Range<Sequence>>) -> u64 {
    ranges.into_iter().map(|range| range.end - range.start).sum()
}

/// Takes the remains of every partition, in order. Gives what to write for each, and the fate of every queue by URI.
pub fn reckon(survey: &Survey, mut partitions: Vec<Remains>) -> (Vec<Rebuild>, Vec<QueueFate>) {
    let mut catalog = Catalog::default();
    survey.domains().for_each(|domain| catalog.define(Arc::clone(domain)));
    for remains in &mut partitions {
        survey.domains().for_each(|domain| remains.follow(survey, Arc::clone(domain)));
        let retired = remains.base.retired.last().map(|ids| QueueId(ids.end.0 - 1));
        let seen =
            [retired, remains.queues.keys().next_back().copied(), survey.last_ids.get(&remains.partition).copied()];
        catalog.partitions.entry(remains.partition).or_default().last_queue =
            seen.into_iter().flatten().max().unwrap_or_default();
        remains.queues.retain(|id, _| !remains.base.retired.contains(id));
    }
    let mut homes = homes(survey, &partitions);
    // Epochs come from the clock, so no partition's may start again below a time that any has seen.
    let time = partitions.iter().map(|remains| remains.time).max().unwrap_or_default();

    let (mut rebuilds, mut fates) = (Vec::new(), Vec::new());
    for mut remains in partitions {
        let mut rebuild = Rebuild::new(remains.partition, time);
        for (queue, mut facts) in std::mem::take(&mut remains.queues) {
            let address = QueueAddress { partition: remains.partition, queue };
            let home = homes.remove(&address);
            let is_renamed = home.is_none();
            let (domain, name) = home.unwrap_or_else(|| {
                facts.apps.clear();
                (salvaged_domain(&catalog), format!("partition-{}-queue-{queue}", remains.partition))
            });
            let wanted = wanted(&facts, &domain.settings);
            let uri = format!("bmq://{}/{name}", domain.name);
            let fate = QueueFate { is_renamed, ..fate(address, uri, &facts, &wanted, &remains, &domain.settings) };
            let has_losses = !fate.lost.is_empty() || !fate.unaccounted.is_empty();
            // A lost message that its producer posts again must not be taken for a duplicate.
            if has_losses || fate.unknown_from.is_some() {
                facts.history = History::default();
            }
            facts.history.absorb_guids(&facts.intact_guids);
            let stays = !is_renamed || fate.kept > 0;
            if stays {
                catalog.define(Arc::clone(&domain));
                catalog.assign(domain.id, name.clone(), address);
                rebuild.add_queue(queue, domain, name, facts, &wanted, fate.has_new_epoch);
            }
            fates.extend((stays || has_losses).then_some(fate));
        }
        rebuilds.push(rebuild);
    }
    let catalog = Rc::new(catalog);
    rebuilds.iter_mut().for_each(|rebuild| rebuild.agree_with(&catalog));
    fates.sort_by(|a, b| a.uri.cmp(&b.uri));
    (rebuilds, fates)
}

/// The domain and name of each queue that keeps its own.
fn homes(survey: &Survey, partitions: &[Remains]) -> BTreeMap<QueueAddress, (Arc<Domain>, String)> {
    let mut claims = Vec::new();
    for remains in partitions {
        for (&queue, facts) in &remains.queues {
            let address = QueueAddress { partition: remains.partition, queue };
            let Some((id, name)) = survey.names.get(&address) else { continue };
            let fits = |domain: &&Arc<Domain>| domain.settings.is_journaled() || facts.sources.is_empty();
            claims.extend(survey.latest(*id).filter(fits).map(|domain| (facts.last_arrival, address, domain, name)));
        }
    }
    // If the end of a collected queue is lost, it and its successor have one name. That goes to the one used last.
    claims.sort_by_key(|&(arrival, address, ..)| Reverse((arrival, address.queue)));
    let mut taken = BTreeSet::new();
    claims.retain(|&(_, _, domain, name)| taken.insert((domain.id, name)));
    claims.into_iter().map(|(_, address, domain, name)| (address, (Arc::clone(domain), name.clone()))).collect()
}

fn salvaged_domain(catalog: &Catalog) -> Arc<Domain> {
    let new = || {
        let settings = built_in_domain("local.priority").expect("it is built in");
        let (id, name) = (catalog.next_domain_id(), SALVAGED_DOMAIN.to_owned());
        Arc::new(Domain { id, revision: 1, name, settings })
    };
    catalog.by_name(SALVAGED_DOMAIN).map_or_else(new, |listing| Arc::clone(&listing.domain))
}

/// The sequences that an app or the outbox may still want.
fn wanted(facts: &Facts, settings: &Settings) -> Sequences {
    let unexpired = facts.expired_below.max(Sequence::FIRST)..facts.last + 1;
    let mut wanted: Sequences = facts.outbox.iter().map(|letter| only(letter.sequence)).collect();
    for app in settings.apps.iter().filter(|_| !unexpired.is_empty()) {
        match facts.apps.get(&app.name) {
            Some(app) => wanted.extend(app.done.gaps(&unexpired)),
            None => wanted.insert(unexpired.clone()),
        }
    }
    wanted
}

fn fate(
    address: QueueAddress,
    uri: String,
    facts: &Facts,
    wanted: &Sequences,
    remains: &Remains,
    settings: &Settings,
) -> QueueFate {
    let missing: Sequences = wanted.iter().flat_map(|range| facts.sources.gaps(range)).collect();
    let next = facts.last + 1;
    let doubtful = Sequence(0)..facts.known_from.unwrap_or(next);
    // Every stored message is on the disk. So if no data is damaged, what cannot be found was not stored.
    let is_possible = |_: &&Range<Sequence>| remains.has_damaged_data;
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
    let (ends_in_hole, is_unlisted) = (facts.holes_passed < remains.holes, facts.known_from.is_none());
    let may_go_on = ends_in_hole || (is_unlisted && remains.has_damaged_data);
    QueueFate {
        address,
        uri,
        is_renamed: false,
        kept: count(wanted.iter()) - count(missing.iter()),
        lost: lost.into_iter().collect(),
        lost_guids,
        unaccounted: unaccounted.into_iter().collect(),
        unknown_from: (settings.is_journaled() && may_go_on).then_some(next),
        has_new_epoch: settings.is_journaled() && (ends_in_hole || is_unlisted),
    }
}
