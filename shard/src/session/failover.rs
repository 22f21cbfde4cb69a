//! Helps a client to leave a node that cannot serve it, and to stay with one that is only busy.

use std::time::Duration;

use tickspool_core::{Code, Notice};

use super::{Context, Phase, Session};

/// A session that is not answering shows that it is alive within two of these.
pub(crate) const PULSE_INTERVAL: Duration = Duration::from_millis(120);
/// A connection that ends this soon after the node's failure was ended because of it.
pub(crate) const EXCUSE: Duration = Duration::from_secs(2);
/// A stock SDK has one address, which may or may not lead to another node. So it is closed only once it is clear that
/// this is no ordinary change of leader.
const STOCK_PATIENCE: Duration = Duration::from_secs(5);

/// When the relay has said that it has no leader, in monotonic nanoseconds.
#[derive(Clone, Copy)]
pub(super) struct Outage {
    first: u64,
    last: u64,
}

impl Session {
    pub(super) fn hear_no_leader(&mut self, is_led_elsewhere: bool, context: &mut Context) {
        let (now, first) = (context.now, self.recent_outage(context).map_or(context.now, |outage| outage.first));
        self.outage = Some(Outage { first, last: now });
        if self.profile.features.failover {
            return self.outbox.write(|writer| writer.no_leader());
        }
        // A client without GUIDs of its own could not send its unanswered PUTs again without doubling some.
        let may_resend = !self.puts.needs_guids() || self.puts.are_all_answered();
        if is_led_elsewhere && may_resend && Duration::from_nanos(now - first) >= STOCK_PATIENCE {
            let text = format!("{}: closed, since this node has no leader and another node may have one", self.name);
            context.notices.push_back(Notice::warning(Code::ClientSentAway, text));
            self.connection_lost(context);
        }
    }

    /// Whether the end of the connection would be the node's fault, and so no failed attempt at what the client holds.
    pub(super) fn is_excused(&self, context: &Context) -> bool {
        self.recent_outage(context).is_some() || context.now < context.excuses_until
    }

    fn recent_outage(&self, context: &Context) -> Option<Outage> {
        self.outage.filter(|outage| Duration::from_nanos(context.now.saturating_sub(outage.last)) < EXCUSE)
    }

    /// Whether the client could take what happens next for silence: we have stopped reading, so its heartbeats go
    /// unanswered, or we have just read something that gets no answer, and its heartbeats may be far behind that.
    #[inline]
    pub(crate) fn needs_pulse(&self, has_read: bool) -> bool {
        self.profile.features.failover && ((has_read && !self.has_output()) || self.awaits_broker())
    }

    /// Begins an interval at whose end [`pulse`](Self::pulse) is called.
    pub(crate) fn await_pulse(&mut self) {
        self.has_sent = false;
    }

    /// Shows a sign of life, unless something has been sent in this interval.
    pub(crate) fn pulse(&mut self) {
        if matches!(self.phase, Phase::Client | Phase::Admin { .. }) && !self.has_sent && !self.has_output() {
            self.outbox.write(|writer| writer.heartbeat_response());
        }
    }
}
