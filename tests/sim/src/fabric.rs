//! The network between members: who can reach whom, and the connections that they have made.

use std::collections::BTreeMap;

use tickspool_shard::Channel;

use crate::env::{Env, MILLISECOND};
use crate::member::{Member, index_of, node_of};
use crate::network::{NetworkPlan, Port, socket_pair};
use crate::tally::Count;

#[derive(Default)]
pub(crate) struct Fabric {
    /// Until when nothing passes from one member to another.
    blocked: BTreeMap<(usize, usize), u64>,
    /// Each side of each connection: whose it is, and where it leads.
    ports: Vec<(usize, usize, Port)>,
}

impl Fabric {
    /// Makes the connections that a member's node has asked for, as far as they can be made.
    pub(crate) fn dial(&mut self, from: usize, members: &mut [Member], plan: NetworkPlan, env: &mut Env) {
        self.ports.retain(|(.., port)| !port.is_closed());
        for channel in members[from].take_dials() {
            let to = index_of(channel.node);
            let is_blocked = |path| self.blocked.get(&path).is_some_and(|&until| until > env.now);
            if is_blocked((from, to)) || is_blocked((to, from)) || !members[to].takes_peers(env) {
                members[from].dialled(channel, None, env);
                continue;
            }
            env.tally.note(Count::PeerConnections);
            let (ours, theirs) = socket_pair(plan, env);
            self.ports.extend([(from, to, Port::clone(&ours)), (to, from, Port::clone(&theirs))]);
            members[from].dialled(channel, Some(ours), env);
            members[to].peer_connected(Channel { node: node_of(from), ..channel }, theirs, env);
        }
    }

    pub(crate) fn block(&mut self, from: usize, to: usize, until: u64, env: &Env) {
        env.say(format_args!(
            "nothing passes from node {} to node {} for {} ms",
            node_of(from),
            node_of(to),
            (until - env.now) / MILLISECOND
        ));
        self.blocked.entry((from, to)).and_modify(|known| *known = until.max(*known)).or_insert(until);
        self.ports
            .iter()
            .filter(|port| (port.0, port.1) == (from, to))
            .for_each(|(.., port)| port.hold(env.now, until));
    }

    /// Parts the members in `side` from the others, both ways.
    pub(crate) fn split(&mut self, side: &[usize], members: usize, until: u64, env: &Env) {
        for (&inside, outside) in side.iter().flat_map(|it| (0..members).map(move |other| (it, other))) {
            if !side.contains(&outside) {
                self.block(inside, outside, until, env);
                self.block(outside, inside, until, env);
            }
        }
    }

    pub(crate) fn healed_at(&self) -> u64 {
        self.blocked.values().copied().max().unwrap_or(0)
    }

    pub(crate) fn ports_of(&self, member: usize) -> impl Iterator<Item = &Port> {
        self.ports.iter().filter(move |(owner, _, port)| *owner == member && !port.is_closed()).map(|(.., port)| port)
    }
}
