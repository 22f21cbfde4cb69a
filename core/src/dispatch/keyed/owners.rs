//! The consumers that can own key slots, including those that are expected back, and each one's share.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use slab::Slab;

use super::slot::{OwnerKey, Slot};
use crate::dispatch::clients::Clients;
use crate::dispatch::consumer::Consumer;
use crate::id::{OwnerId, Sequence, Timestamp};
use crate::key_slot::{KEY_SLOTS, KeySlot};
use crate::request::KeyClaim;

/// How long a consumer keeps its slots while the leader cannot hear from its node. A node that can reach the leader
/// repeats its clients' opens at once, and one that cannot tells them so within a second.
pub(super) const RETURN_WAIT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Owners {
    owners: Slab<Owner>,
    /// Those that shared the slots when they were last dealt.
    eligible: Vec<OwnerKey>,
    /// Whether the slots have to be dealt again.
    pub(super) have_changed: bool,
}

#[derive(Default)]
pub(super) struct Owner {
    /// Given with its first slot, and only in a cluster.
    pub(super) id: OwnerId,
    /// `None` while it has yet to attach again.
    pub(super) consumer: Option<usize>,
    /// Until it has subscribed again, or this time has come, it keeps its slots.
    pub(super) awaited_until: Option<Timestamp>,
    /// It may hold messages below this that the present attachment has not sent it.
    pub(super) inherited_below: Sequence,
    /// What its relay was last told.
    pub(super) claimed_below: Sequence,
    /// Its slots whose next messages may go, oldest message first.
    pub(super) ready: BinaryHeap<Reverse<(Sequence, KeySlot)>>,
    /// In this round it gets nothing more, since its next message is a suspect that must wait until then.
    pub(super) spaced_until: Option<Timestamp>,
}

impl Owners {
    pub(super) fn iter(&self) -> impl Iterator<Item = (OwnerKey, &Owner)> {
        self.owners.iter().map(|(key, owner)| (key as OwnerKey, owner))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Owner> {
        self.owners.iter_mut().map(|(_, owner)| owner)
    }

    /// Adds an owner that the log names.
    pub(super) fn expect(&mut self, id: OwnerId, now: Timestamp) -> OwnerKey {
        self.owners.insert(Owner { id, awaited_until: Some(now + RETURN_WAIT), ..Owner::default() }) as OwnerKey
    }

    /// `end` is the end of the queue, beyond which no claim means anything.
    pub(super) fn attach(&mut self, consumer: usize, claim: Option<KeyClaim>, end: Sequence) {
        let is_claimed = |owner: &&mut Owner| owner.consumer.is_none() && claim.is_some_and(|it| it.owner == owner.id);
        if let Some((owner, claim)) = self.iter_mut().find(is_claimed).zip(claim) {
            let below = claim.pushed_below.min(end);
            (owner.consumer, owner.inherited_below, owner.claimed_below) = (Some(consumer), below, below);
        } else {
            self.owners.insert(Owner { consumer: Some(consumer), ..Owner::default() });
        }
    }

    pub(super) fn key_of(&self, consumer: usize) -> OwnerKey {
        self.iter().find(|(_, owner)| owner.consumer == Some(consumer)).expect("every consumer is an owner").0
    }

    pub(super) fn remove(&mut self, key: OwnerKey) {
        self.owners.remove(key as usize);
        self.have_changed = true;
    }

    #[inline]
    pub(super) fn inherited_below(&self, slot: &Slot) -> Sequence {
        slot.owner.map_or(Sequence(0), |owner| self[owner].inherited_below)
    }

    /// The owner's consumer, if that can take a message now.
    #[inline]
    pub(super) fn with_room(&self, key: OwnerKey, consumers: &Slab<Consumer>, clients: &Clients) -> Option<usize> {
        let owner = &self[key];
        owner.consumer.filter(|&consumer| {
            let consumer = &consumers[consumer];
            owner.spaced_until.is_none() && consumer.has_room_for_any() && clients.has_credit(consumer.target)
        })
    }

    /// Who is to have a slot in place of `owner`, if anyone else can.
    pub(super) fn substitute(&self, owner: Option<OwnerKey>, slot: KeySlot) -> Option<OwnerKey> {
        let mut others = self.eligible.iter().copied().filter(|&key| Some(key) != owner);
        others.nth(slot.index().checked_rem(others.clone().count())?)
    }

    /// Gives the consumers of the highest priority equal shares, and changes as few targets as that allows.
    pub(super) fn deal(&mut self, slots: &mut [Slot], consumers: &Slab<Consumer>) {
        let consumer = |owner: &Owner| owner.consumer.map(|consumer| &consumers[consumer]);
        let top = self.iter().filter_map(|(_, owner)| consumer(owner)?.priority()).max();
        let is_eligible = |it: &Consumer| it.priority() == top && !it.is_paused();
        self.eligible =
            self.iter().filter(|(_, it)| consumer(it).is_some_and(is_eligible)).map(|(key, _)| key).collect();

        // While some have yet to come back, the shares would only have to be dealt again for each that does.
        let is_awaiting = self.iter().any(|(_, owner)| owner.awaited_until.is_some());
        let sharers = if is_awaiting { 1 } else { self.eligible.len().max(1) };
        let (share, mut remainder) = (KEY_SLOTS / sharers, KEY_SLOTS % sharers);
        let mut counts = vec![None; self.owners.capacity()];
        self.eligible.iter().for_each(|&key| counts[key as usize] = Some(0));
        let mut may_keep = |key: OwnerKey| {
            let Some(count) = &mut counts[key as usize] else { return self[key].awaited_until.is_some() };
            let has_place = *count < share || (*count == share && remainder > 0);
            remainder -= usize::from(has_place && *count == share);
            *count += usize::from(has_place);
            has_place
        };
        // The slots that are at rest go first, so that one which was about to move is the one that still does.
        for is_at_rest in [true, false] {
            for slot in slots.iter_mut().filter(|slot| (slot.owner == slot.target) == is_at_rest) {
                let awaited = slot.owner.filter(|&owner| self[owner].awaited_until.is_some());
                slot.target = awaited.or(slot.target.filter(|&target| may_keep(target)));
            }
        }

        let load = |&key: &OwnerKey| Reverse((counts[key as usize].unwrap_or(0), key));
        let mut loads = BinaryHeap::from_iter(self.eligible.iter().map(load));
        for slot in slots.iter_mut().filter(|slot| slot.target.is_none()) {
            let Some(mut least) = loads.peek_mut() else { return };
            let Reverse((count, key)) = &mut *least;
            *count += 1;
            slot.target = Some(*key);
        }
    }
}

impl Index<OwnerKey> for Owners {
    type Output = Owner;

    #[inline]
    fn index(&self, key: OwnerKey) -> &Owner {
        &self.owners[key as usize]
    }
}

impl IndexMut<OwnerKey> for Owners {
    #[inline]
    fn index_mut(&mut self, key: OwnerKey) -> &mut Owner {
        &mut self.owners[key as usize]
    }
}
