//! What the rounds measured, their medians, and whether those meet the targets.

use std::time::Duration;

use tickspool_bench::{Counts, Latency, Outcome, Rate};

use crate::plan::{Case, Kind};
use crate::system::System;

/// A system that finishes less than this share of the offered rate is saturated.
const SUSTAINED_SHARE: f64 = 0.95;
/// When other processes take more of a core than this, a verdict is not to be trusted.
const DISTURBING_CORES: f64 = 0.1;

/// One run. A floor of the disk has only some of these.
#[derive(Default)]
pub(crate) struct Round {
    pub(crate) per_second: Option<f64>,
    /// From when a message was due to its delivery.
    pub(crate) latency: Option<Latency>,
    pub(crate) server_cores: Option<f64>,
    pub(crate) generator_busy: Option<f64>,
    pub(crate) stolen: Option<Duration>,
    pub(crate) counts: Option<Counts>,
    /// The cores' worth of user time that processes outside the comparison took meanwhile.
    pub(crate) others_cores: f64,
}

impl Round {
    pub(crate) fn of_rate(per_second: f64) -> Self {
        Self { per_second: Some(per_second), ..Self::default() }
    }

    /// Each write began when the one before it had ended.
    pub(crate) fn of_serial_writes(latency: Latency) -> Self {
        Self { per_second: Some(latency.mean().as_secs_f64().recip()), latency: Some(latency), ..Self::default() }
    }

    pub(crate) fn percentile_ns(&self, percent: f64) -> Option<f64> {
        self.latency.as_ref().filter(|latency| latency.count() > 0).map(|it| it.percentile_ns(percent))
    }
}

impl From<Outcome> for Round {
    fn from(outcome: Outcome) -> Self {
        Self {
            per_second: Some(outcome.messages_per_second),
            latency: Some(outcome.delivery),
            server_cores: outcome.server_cores_used,
            generator_busy: Some(outcome.generator_busy),
            stolen: Some(outcome.stolen),
            counts: Some(outcome.counts),
            others_cores: 0.0,
        }
    }
}

/// All the rounds of one case.
pub(crate) struct Series {
    pub(crate) case: Case,
    pub(crate) rounds: Vec<Round>,
}

impl Series {
    pub(crate) fn median(&self, figure: impl Fn(&Round) -> Option<f64>) -> Option<f64> {
        let mut values = self.rounds.iter().map(figure).collect::<Option<Vec<_>>>()?;
        values.sort_by(f64::total_cmp);
        Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
    }

    pub(crate) fn offered_rate(&self) -> Option<u64> {
        if let Rate::PerSecond(rate) = self.case.workload.rate { Some(rate) } else { None }
    }

    pub(crate) fn is_saturated(&self) -> bool {
        let rates = self.median(|round| round.per_second).zip(self.offered_rate());
        self.case.system != System::SyncedWrite
            && rates.is_some_and(|(finished, offered)| finished < SUSTAINED_SHARE * offered as f64)
    }
}

/// One workload, measured.
pub(crate) struct Results {
    pub(crate) name: String,
    pub(crate) title: &'static str,
    pub(crate) kind: Kind,
    pub(crate) series: Vec<Series>,
    pub(crate) goals: Vec<Goal>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Figure {
    Rate,
    P50,
    P99,
}

impl Figure {
    pub(crate) fn of(self, round: &Round) -> Option<f64> {
        match self {
            Self::Rate => round.per_second,
            Self::P50 => round.percentile_ns(50.0),
            Self::P99 => round.percentile_ns(99.0),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Bound {
    /// A multiple of the other cases' figure.
    AtLeast(f64),
    AtMost(f64),
    Below(Duration),
}

/// A target for one case's figure, against the sum of others'.
pub(crate) struct Goal {
    pub(crate) figure: Figure,
    pub(crate) ours: String,
    pub(crate) against: Vec<String>,
    pub(crate) bound: Bound,
}

pub(crate) struct Verdict {
    /// The medians.
    pub(crate) ours: f64,
    pub(crate) theirs: f64,
    /// The ratio within each round.
    pub(crate) ratios: Vec<f64>,
    pub(crate) is_met: bool,
    pub(crate) is_disturbed: bool,
}

impl Goal {
    /// There is no verdict if a case that it names was not run.
    pub(crate) fn verdict(&self, series: &[Series]) -> Option<Verdict> {
        let find = |label: &String| series.iter().find(|series| series.case.label == *label);
        let (own, others) = (find(&self.ours)?, self.against.iter().map(find).collect::<Option<Vec<_>>>()?);
        let figure = |round: &Round| self.figure.of(round);
        let baseline = |figure: &dyn Fn(&Series) -> Option<f64>| match self.bound {
            Bound::Below(limit) => Some(limit.as_nanos() as f64),
            _ => others.iter().map(|series| figure(series)).sum(),
        };
        let (ours, theirs) = (own.median(figure)?, baseline(&|series| series.median(figure))?);
        let ratio_in = |round: usize| Some(figure(&own.rounds[round])? / baseline(&|it| figure(&it.rounds[round]))?);
        let is_met = match self.bound {
            Bound::AtLeast(multiple) => ours >= multiple * theirs,
            Bound::AtMost(multiple) => ours <= multiple * theirs,
            Bound::Below(_) => ours < theirs,
        };
        let others_cores = |series: &&Series| series.median(|round| Some(round.others_cores));
        let is_disturbed = others.iter().chain([&own]).filter_map(others_cores).any(|cores| cores > DISTURBING_CORES);
        Some(Verdict {
            ours,
            theirs,
            ratios: (0..own.rounds.len()).filter_map(ratio_in).collect(),
            is_met,
            is_disturbed,
        })
    }
}

#[cfg(test)]
mod tests {
    use tickspool_bench::Workload;

    use super::*;
    use crate::plan::Generator;

    fn series(label: &str, rates: &[f64]) -> Series {
        let case = Case {
            label: label.into(),
            system: System::Relay,
            generator: Generator::AsGiven,
            workload: Workload::default(),
        };
        Series { case, rounds: rates.iter().map(|&rate| Round::of_rate(rate)).collect() }
    }

    #[test]
    fn a_goal_compares_a_median_with_the_sum_of_others() {
        let all = [series("a", &[90.0, 12.0, 6.0]), series("b", &[1.0, 2.0, 2.0]), series("c", &[2.0, 2.0, 1.0])];
        let judge = |against: [&str; 2], bound| {
            Goal { figure: Figure::Rate, ours: "a".into(), against: against.map(String::from).into(), bound }
                .verdict(&all)
        };
        let verdict = judge(["b", "c"], Bound::AtLeast(3.0)).unwrap();
        assert_eq!((verdict.ours, verdict.theirs, verdict.ratios), (12.0, 4.0, vec![30.0, 3.0, 2.0]));
        let bounds = [Bound::AtLeast(3.0), Bound::AtLeast(3.1), Bound::AtMost(3.0), Bound::AtMost(2.9)];
        assert_eq!(bounds.map(|bound| judge(["b", "c"], bound).unwrap().is_met), [true, false, true, false]);
        assert!(judge(["b", "absent"], Bound::AtLeast(1.0)).is_none());
    }

    #[test]
    fn a_verdict_says_when_other_work_disturbed_either_side() {
        let goal =
            Goal { figure: Figure::Rate, ours: "a".into(), against: vec!["b".into()], bound: Bound::AtLeast(1.0) };
        for busy in 0..3 {
            let mut all = ["a", "b", "unrelated"].map(|label| series(label, &[1.0]));
            all[busy].rounds[0].others_cores = 0.5;
            assert_eq!(goal.verdict(&all).unwrap().is_disturbed, busy < 2);
        }
    }

    #[test]
    fn saturation_is_judged_by_the_median_round() {
        assert_eq!(series("even", &[4.0, 1.0, 2.0, 9.0]).median(|round| round.per_second), Some(3.0));
        assert!(!series("stalled once", &[10_000.0, 2000.0, 9900.0]).is_saturated());
        assert!(series("slow", &[10_000.0, 9000.0, 9400.0]).is_saturated());
    }
}
