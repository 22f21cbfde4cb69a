//! Latencies by the second in which they were measured.
//!
//! Copying or clearing a histogram each second would stop the generator for longer than many a delivery takes. So the
//! counts of all intervals are appended to one list, and a new interval only notes where its own begin.

use std::ops::Range;
use std::time::Duration;

use crate::Latency;
use crate::latency::HIGHEST_NS;

/// A run of over an hour has longer intervals, which bounds its memory.
const INTERVALS_MAX: u64 = 3600;
const SECOND_NS: u64 = 1_000_000_000;
/// A bucket keeps this many of a value's highest bits, as one of a [`Latency`] does.
const PRECISION_BITS: u32 = 11;

/// The latencies of each second of a run.
#[derive(Debug, Clone, Default)]
pub struct Timeline {
    duration_ns: u64,
    interval_ns: u64,
    /// Where each interval begins in `counts`.
    starts: Vec<usize>,
    counts: Vec<(Bucket, u32)>,
}

/// One stretch of a [`Timeline`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Interval {
    /// From the end of the warm-up.
    pub time: Range<Duration>,
    /// Of the answers that came in that time. The last interval also has those that came after it.
    pub latency: Latency,
}

impl Timeline {
    /// Each interval in turn, also those in which nothing came.
    pub fn intervals(&self) -> impl Iterator<Item = Interval> {
        let edge = |index: usize| Duration::from_nanos((index as u64 * self.interval_ns).min(self.duration_ns));
        self.starts.iter().enumerate().map(move |(index, &start)| {
            let end = self.starts.get(index + 1).copied().unwrap_or(self.counts.len());
            Interval { time: edge(index)..edge(index + 1), latency: self.latency(start..end) }
        })
    }

    /// All the intervals together.
    pub(crate) fn total(&self) -> Latency {
        self.latency(0..self.counts.len())
    }

    fn latency(&self, range: Range<usize>) -> Latency {
        let mut latency = Latency::default();
        for &(bucket, count) in &self.counts[range] {
            latency.0.saturating_record_n(bucket.lowest_ns(), count.into());
        }
        latency
    }
}

/// A value as a small floating-point number: how many low bits were dropped, and the bits that are left.
#[derive(Debug, Clone, Copy)]
struct Bucket(u16);

impl Bucket {
    const PER_DOUBLING: u64 = 1 << (PRECISION_BITS - 1);

    #[inline]
    fn of(nanoseconds: u64) -> Self {
        let nanoseconds = nanoseconds.min(HIGHEST_NS);
        let dropped = (u64::BITS - nanoseconds.leading_zeros()).saturating_sub(PRECISION_BITS);
        Self((u64::from(dropped) * Self::PER_DOUBLING + (nanoseconds >> dropped)) as u16)
    }

    fn lowest_ns(self) -> u64 {
        let dropped = (u64::from(self.0) / Self::PER_DOUBLING).saturating_sub(1);
        (u64::from(self.0) - dropped * Self::PER_DOUBLING) << dropped
    }
}

/// Builds a [`Timeline`]. The messages of a batch share one latency, so it enters each run of equal values at once.
#[derive(Debug)]
pub(crate) struct Recorder {
    timeline: Timeline,
    window_ns: Range<u64>,
    next_interval_ns: u64,
    /// For each bucket, where its newest count is in the timeline. An unused bucket points past the end.
    newest: Vec<u32>,
    last_ns: u64,
    repeats: u32,
}

impl Recorder {
    /// A recorder with an interval for each second of the window.
    pub(crate) fn by_second(window_ns: Range<u64>) -> Self {
        let seconds = (window_ns.end - window_ns.start).div_ceil(INTERVALS_MAX * SECOND_NS);
        Self::new(window_ns, seconds * SECOND_NS)
    }

    /// A recorder with a single interval.
    pub(crate) fn whole(window_ns: Range<u64>) -> Self {
        Self::new(window_ns.clone(), window_ns.end - window_ns.start)
    }

    fn new(window_ns: Range<u64>, interval_ns: u64) -> Self {
        Self {
            timeline: Timeline { duration_ns: window_ns.end - window_ns.start, interval_ns, ..Timeline::default() },
            next_interval_ns: window_ns.start,
            window_ns,
            newest: vec![u32::MAX; usize::from(Bucket::of(HIGHEST_NS).0) + 1],
            last_ns: 0,
            repeats: 0,
        }
    }

    /// Enters a latency that ended at `now_ns`, which is not before the window.
    #[inline]
    pub(crate) fn record(&mut self, now_ns: u64, latency_ns: u64) {
        if now_ns >= self.next_interval_ns {
            self.advance(now_ns);
        }
        if latency_ns != self.last_ns || self.repeats == u32::MAX {
            self.end_run();
            self.last_ns = latency_ns;
        }
        self.repeats += 1;
    }

    pub(crate) fn finish(mut self) -> Timeline {
        self.advance(self.window_ns.end);
        self.timeline
    }

    #[cold]
    fn advance(&mut self, now_ns: u64) {
        self.end_run();
        while now_ns >= self.next_interval_ns {
            self.timeline.starts.push(self.timeline.counts.len());
            let end_ns = self.next_interval_ns + self.timeline.interval_ns;
            self.next_interval_ns = if end_ns < self.window_ns.end { end_ns } else { u64::MAX };
        }
    }

    fn end_run(&mut self) {
        let (repeats, Timeline { starts, counts, .. }) = (std::mem::take(&mut self.repeats), &mut self.timeline);
        let Some(&start) = starts.last().filter(|_| repeats > 0) else { return };
        let bucket = Bucket::of(self.last_ns);
        let newest = &mut self.newest[usize::from(bucket.0)];
        match counts.get_mut(*newest as usize) {
            Some((_, count)) if *newest as usize >= start && *count <= u32::MAX - repeats => *count += repeats,
            _ => {
                *newest = counts.len() as u32;
                counts.push((bucket, repeats));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_interval_is_the_histogram_of_what_came_in_it() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut recorder = Recorder::by_second(SECOND_NS..9 * SECOND_NS / 2);
        let mut expected = vec![Latency::default(); 4];
        // Nothing comes in the window's second second, and some comes after its end.
        for now_ns in (SECOND_NS..2 * SECOND_NS).chain(3 * SECOND_NS..7 * SECOND_NS).step_by(100_000) {
            let latency_ns = random.u64(..HIGHEST_NS) >> random.u32(..44);
            for _ in 0..random.u8(1..4) {
                recorder.record(now_ns, latency_ns);
                expected[(now_ns / SECOND_NS - 1).min(3) as usize].record(latency_ns);
            }
        }
        let timeline = recorder.finish();
        let intervals = Vec::from_iter(timeline.intervals());
        let edges = intervals.iter().map(|it| (it.time.start.as_millis(), it.time.end.as_millis()));
        assert_eq!(Vec::from_iter(edges), [(0, 1000), (1000, 2000), (2000, 3000), (3000, 3500)]);
        assert!(intervals.iter().zip(&expected).all(|(interval, expected)| interval.latency.0 == expected.0));
        assert!(timeline.total().0 == expected.iter().sum::<Latency>().0);
    }

    #[test]
    fn a_long_run_has_longer_intervals_and_not_more() {
        for (seconds, count) in [(1, 1), (3600, 3600), (3601, 1801), (30 * 24 * 3600, 3600)] {
            assert_eq!(Recorder::by_second(0..seconds * SECOND_NS).finish().starts.len(), count);
        }
    }
}
