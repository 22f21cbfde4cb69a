//! Tells the operator when this node's wall clock is far from its peers'.

use std::time::Duration;

use tickspool_core::{Code, Notice};

use super::clock::SKEW_NANOS_MAX;
use super::context::PartitionContext;

/// A status that was held up makes its sender's clock look slow for a moment, so a change must last for 2 s.
const STEADY_TICKS: u32 = 80;

#[derive(Default)]
pub(super) struct SkewAlarm {
    is_raised: bool,
    /// For how long the clocks have said otherwise.
    contrary_ticks: u32,
}

impl SkewAlarm {
    pub(super) fn tick(&mut self, context: &mut PartitionContext) {
        let (now, mut heard, mut far) = (context.now, 0, Vec::new());
        for theirs in context.peers.heard_from().filter_map(|node| context.peers.clocks(node, now.monotonic)) {
            heard += 1;
            far.extend((theirs.wall.abs_diff(now.wall) > SKEW_NANOS_MAX).then_some(theirs.wall));
        }
        let is_contrary = heard > 0 && (2 * far.len() > heard) != self.is_raised;
        self.contrary_ticks = if is_contrary { self.contrary_ticks + 1 } else { 0 };
        if self.contrary_ticks < STEADY_TICKS {
            return;
        }
        (self.is_raised, self.contrary_ticks) = (!self.is_raised, 0);
        match far.first().filter(|_| self.is_raised) {
            Some(&theirs) => {
                let gap = humantime::format_duration(Duration::from_secs(theirs.abs_diff(now.wall) / 1_000_000_000));
                let side = if theirs < now.wall { "ahead of" } else { "behind" };
                let text = format_args!(
                    "has a wall clock that is {gap} {side} its peers'; the log's time goes by the majority, and \
                     whichever clock is wrong should be set"
                );
                context.notify(Notice::alarm, Code::ClockSkew, text);
            }
            None => {
                context.notify(Notice::info, Code::ClocksAgree, "has a wall clock that agrees with its peers' again")
            }
        }
    }
}
