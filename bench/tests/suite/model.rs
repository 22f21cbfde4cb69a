//! A target in memory that routes as a broker does, and can be told to misbehave.

use std::sync::Arc;
use std::time::Duration;

use tickspool_bench::{Control, Error, Outcome, PropertyPlan, Rate, Target, Topology, Tracker, Workload, run};

/// What happens to the tenth message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mishap {
    None,
    Refused,
    AckLost,
    AckRepeated,
    CopyLost,
    /// One reader gets it twice, and another not at all.
    CopyMisdirected,
    /// The next reader gets it as well.
    CopyRepeated,
    Overtaken,
    Damaged,
    /// The call that posts it takes this long.
    Stall(Duration),
    /// It is delivered, whatever the filter says.
    Unfiltered,
    /// It is never taken.
    Blocked,
}

pub(crate) struct Model {
    topology: Topology,
    /// If there is a filter, it lets through only every `stride`th message.
    stride: u64,
    mishap: Mishap,
    posted: u64,
    posted_by: Vec<u64>,
    acks: Vec<(usize, u64, bool)>,
    copies: Vec<(usize, Vec<u8>)>,
    overtaken: Option<(usize, Vec<u8>)>,
    pub(crate) received_by: Vec<u64>,
    pub(crate) unanswered_max: usize,
}

/// 200 messages in 20 ms.
pub(crate) fn brief() -> Workload {
    let mut workload = Workload::default();
    workload.rate = Rate::PerSecond(10_000);
    (workload.warmup, workload.duration) = (Duration::ZERO, Duration::from_millis(20));
    workload.timeout = Duration::from_millis(50);
    workload
}

pub(crate) fn drive(workload: &Workload, mishap: Mishap) -> (Outcome, Model) {
    drive_with_stride(workload, 1, mishap)
}

/// Drives [`brief`] with this many keys, and a filter for the first of them.
pub(crate) fn drive_filtered(keys: usize, mishap: Mishap) -> Outcome {
    let (mut workload, plan) = (brief(), PropertyPlan::new(Some(("sym", keys)), &[]).unwrap());
    workload.properties = Arc::new(plan.filtered(r#"sym == "K0""#, |it| it.get("sym") == Some("K0".into())).unwrap());
    drive_with_stride(&workload, keys as u64, mishap).0
}

fn drive_with_stride(workload: &Workload, stride: u64, mishap: Mishap) -> (Outcome, Model) {
    let topology = workload.topology().unwrap();
    let mut model = Model {
        stride,
        mishap,
        posted: 0,
        posted_by: vec![0; workload.producers],
        acks: Vec::new(),
        copies: Vec::new(),
        overtaken: None,
        received_by: vec![0; topology.consumers()],
        unanswered_max: 0,
        topology,
    };
    (run(workload, &mut model, &Control::default()).unwrap(), model)
}

impl Model {
    /// Every listener of the queue, and one reader of each app.
    fn route(&self, queue: usize) -> Vec<usize> {
        let readers: Vec<_> = self.topology.readers().iter().enumerate().filter(|(_, r)| r.queue == queue).collect();
        let groups = readers.chunk_by(|(_, a), (_, b)| a.app.is_some() && a.app == b.app);
        groups.map(|group| group[self.posted as usize / 7 % group.len()].0).collect()
    }
}

impl Target for Model {
    fn post(&mut self, stream: usize, payload: &[u8]) -> Result<bool, Error> {
        let stream = self.topology.streams()[stream];
        let mishap = if self.posted == 9 { self.mishap } else { Mishap::None };
        let mut acks = vec![(stream.producer, self.posted_by[stream.producer], mishap != Mishap::Refused)];
        let mut copies: Vec<_> =
            self.route(stream.queue).into_iter().map(|reader| (reader, payload.to_vec())).collect();
        if self.posted.is_multiple_of(self.stride) {
            copies.extend(self.overtaken.take());
        } else if mishap != Mishap::Unfiltered {
            copies.clear();
        }
        match mishap {
            Mishap::None | Mishap::Unfiltered => {}
            Mishap::Refused => copies.clear(),
            Mishap::AckLost => acks.clear(),
            Mishap::AckRepeated => acks.push(acks[0]),
            Mishap::CopyLost => drop(copies.pop()),
            Mishap::CopyMisdirected => copies[1].0 = copies[0].0,
            Mishap::CopyRepeated => {
                copies.insert(1, ((copies[0].0 + 1) % self.topology.readers().len(), payload.into()))
            }
            Mishap::Overtaken => self.overtaken = copies.pop(),
            Mishap::Damaged => copies[0].1[8] ^= 1,
            Mishap::Stall(time) => std::thread::sleep(time),
            Mishap::Blocked => return Ok(false),
        }
        self.acks.extend(acks);
        self.copies.extend(copies);
        self.posted += 1;
        self.posted_by[stream.producer] += 1;
        Ok(true)
    }

    fn poll(&mut self, tracker: &mut Tracker) -> Result<(), Error> {
        self.unanswered_max = self.unanswered_max.max(self.acks.len());
        tracker.read_clock();
        for (reader, payload) in self.copies.drain(..) {
            self.received_by[self.topology.readers()[reader].consumer] += 1;
            tracker.delivered(reader, &payload);
        }
        for (producer, earlier, accepted) in self.acks.drain(..) {
            if accepted { tracker.acked(producer, earlier) } else { tracker.refused(producer, earlier, "full") }
        }
        Ok(())
    }
}
