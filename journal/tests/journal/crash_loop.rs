//! Seeded runs of everything at once, with crashes at any step, checked against a model.
//!
//! `JOURNAL_SEEDS=20000` runs more seeds, and `JOURNAL_SEED=n` replays one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use fastrand::Rng;
use tickspool_journal::*;

use crate::rig::*;

const SEGMENT_BYTES: u64 = 64 << 10;

/// The entries that are still needed, by index, each with its position.
type Live = BTreeMap<u64, Position>;

#[derive(Clone)]
struct Checkpoint {
    meta: CheckpointMeta,
    slices: Vec<Bytes>,
    live: Live,
}

/// What the journal was given, and what it has promised.
#[derive(Default)]
struct Model {
    log: Vec<Entry>,
    /// Every log that the disk may hold a prefix of: the log as it was before each supersede that may not be durable.
    older_logs: Vec<(WriteMark, Vec<Entry>)>,
    durable_index: u64,
    hard_state: HardState,
    /// The terms and votes that a recovery may find, from the last one known to be durable.
    votes: VecDeque<(WriteMark, u64, u64)>,
    live: Live,
    published: Option<Checkpoint>,
    draft: Option<Checkpoint>,
    publishing: bool,
    moving: BTreeMap<Position, u64>,
    reads: BTreeMap<u64, Bytes>,
}

struct Run {
    rng: Rng,
    rig: Rig,
    model: Model,
    /// Entries repeat a few patterns, as resent messages do, so that two torn writes can complete each other.
    repetitive: bool,
    totals: Totals,
}

#[derive(Debug, Default)]
struct Totals {
    torn_tails: u64,
    recovery_cuts: u64,
    supersedes: u64,
    recycled: u64,
    moved: u64,
    disk_full: u64,
    write_errors: u64,
}

impl Run {
    fn new(seed: u64, totals: Totals) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut options = Options::new(&member(SEGMENT_BYTES), 3, rng.u64(18..40) * SEGMENT_BYTES, 7);
        options.preallocate = rng.u8(..8) == 0;
        options.spare_linger = rng.u64(..50) * MILLISECOND;
        options.write_interval_min = rng.u64(..2) * MILLISECOND;
        options.overlap_writes = rng.bool();
        options.checkpoint_estimate = 60_000;
        let mut disk = FakeDisk::new(seed);
        while rng.bool() && recover_within(&mut disk, &options, OpenMode::New, rng.usize(..20)).is_none() {
            disk.power_cut();
        }
        let rig = Rig::with(disk, options);
        let model = Model { votes: [(rig.journal.write_mark(), 0, 0)].into(), ..Model::default() };
        let mut run = Self { repetitive: rng.bool(), rng, rig, model, totals };
        run.new_term();
        run
    }

    fn step(&mut self) {
        match self.rng.u32(..1000) {
            0..200 => self.append(self.model.log.len() as u64 + 1),
            200..210 => self.supersede(),
            210..215 => self.new_term(),
            215..270 => self.commit(),
            270..330 => self.checkpoint(),
            330..350 => self.compact(),
            350..380 => self.read(),
            380..440 => self.rig.journal.write_by(self.rig.now),
            440..520 => self.rig.now += self.rng.u64(..2 * MILLISECOND),
            520..524 => self.rig.now += self.rng.u64(..2 * SECOND),
            524..527 => self.rig.disk.set_capacity((self.rng.u8(..3) == 0).then(|| self.rig.disk.used_bytes() + 9000)),
            527 => self.rig.disk.fail_write_after(Some(self.rng.u64(..5))),
            528..538 => self.crash(),
            538 => self.close(),
            _ => {
                if let Some((id, result)) = self.rig.disk.complete_any() {
                    self.rig.journal.handle_completion(id, result);
                }
            }
        }
        if self.rng.u8(..4) > 0 {
            self.observe();
        }
    }

    fn append(&mut self, index: u64) {
        let length = match self.rng.u8(..20) {
            0 => self.rng.usize(..=self.rig.journal.entry_bytes_max()),
            1 => 0,
            _ if self.repetitive => 5000,
            _ => self.rng.usize(..6000),
        };
        let room = if length < 200 { self.rig.journal.essential_room() } else { self.rig.journal.room() };
        if length as u64 >= room {
            return;
        }
        let mut entry = entry(index, self.model.hard_state.term, length);
        if self.repetitive {
            entry.data = data(0, length);
        }
        let position = self.rig.journal.append(&entry);
        assert!(self.rig.journal.locate(position).is_some(), "room was promised that is not allocated");
        let model = &mut self.model;
        if index <= model.log.len() as u64 {
            self.totals.supersedes += 1;
            model.older_logs.push((self.rig.journal.write_mark(), model.log.clone()));
            model.log.truncate(index as usize - 1);
            model.durable_index = model.durable_index.min(index - 1);
            model.live.split_off(&index);
            model.moving.retain(|_, moving| *moving < index);
            model.draft.take_if(|draft| draft.meta.index >= index);
        }
        model.log.push(entry);
        model.live.insert(index, position);
    }

    fn supersede(&mut self) {
        let (commit, last) = (self.model.hard_state.commit, self.model.log.len() as u64);
        if commit < last && self.new_term_fits() {
            self.new_term();
            let index = self.rng.u64(commit + 1..=last);
            self.append(index);
        }
    }

    fn new_term_fits(&self) -> bool {
        self.rig.journal.essential_room() > 0
    }

    fn new_term(&mut self) {
        if self.new_term_fits() {
            let state = &mut self.model.hard_state;
            (state.term, state.vote) = (state.term + 1, self.rng.u64(1..4));
            self.rig.journal.set_hard_state(*state);
            self.model.votes.push_back((self.rig.journal.write_mark(), state.term, state.vote));
        }
    }

    /// Commits some entries, and confirms most of the committed ones.
    fn commit(&mut self) {
        let state = &mut self.model.hard_state;
        state.commit = self.rng.u64(state.commit..=self.model.log.len() as u64);
        self.rig.journal.set_hard_state(*state);
        self.model
            .live
            .retain(|index, _| *index > state.commit || self.rng.u8(..50) < if index % 8 == 0 { 49 } else { 20 });
    }

    fn checkpoint(&mut self) {
        let (journal, model) = (&mut self.rig.journal, &mut self.model);
        let Some(draft) = &mut model.draft else {
            let term = model.log.last().map_or(0, |entry| entry.term);
            let (membership, checksums) = (data(self.rng.u64(..), 2000), data(term, 500));
            let meta = CheckpointMeta { index: model.log.len() as u64, term, membership, checksums };
            journal.begin_checkpoint(meta.clone());
            model.draft = Some(Checkpoint { meta, slices: Vec::new(), live: model.live.clone() });
            return;
        };
        match self.rng.u8(..10) {
            _ if model.publishing => {}
            0 => {
                journal.abandon();
                model.draft = None;
            }
            1..5 if journal.wants_slice() => {
                draft.slices.push(data(self.rng.u64(..), self.rng.usize(..30_000)));
                journal.write_slice(draft.slices[draft.slices.len() - 1].clone());
            }
            _ => {
                model.hard_state.commit = model.hard_state.commit.max(draft.meta.index);
                journal.publish(draft.live.values().map(|position| position.segment()));
                model.publishing = true;
            }
        }
    }

    fn compact(&mut self) {
        let closed: Vec<_> = self.rig.journal.segments().filter(|segment| !segment.open).collect();
        let Some(source) = self.rng.choice(closed) else { return };
        for (index, _) in self.model.live.iter().filter(|(_, position)| position.segment() == source.id) {
            if let Some(position) = self.rig.journal.append_cold(self.model.log[*index as usize - 1].data.clone()) {
                self.model.moving.insert(position, *index);
            }
        }
    }

    fn read(&mut self) {
        let Some((index, position)) =
            self.rng.choice(self.model.live.range(..=self.model.durable_index).collect::<Vec<_>>())
        else {
            return;
        };
        let data = &self.model.log[*index as usize - 1].data;
        let (skip, token) = (self.rng.usize(..=data.len()), self.rng.u64(..));
        let position = Position::from_bits(position.to_bits() + skip as u64).unwrap();
        self.rig.journal.read(position, data.len() - skip, token).unwrap();
        self.model.reads.insert(token, data.slice(skip..));
    }

    fn observe(&mut self) {
        self.rig.submit();
        let model = &mut self.model;
        for event in std::mem::take(&mut self.rig.events) {
            match event {
                Event::Read { token, data } => assert!(model.reads.remove(&token).unwrap() == data),
                Event::ColdDurable { position } => {
                    if let Some(live) = model.moving.remove(&position).and_then(|index| model.live.get_mut(&index)) {
                        *live = position;
                        self.totals.moved += 1;
                    }
                }
                Event::CheckpointPublished { .. } => (model.published, model.publishing) = (model.draft.take(), false),
                Event::CheckpointFailed { .. } => (model.draft, model.publishing) = (None, false),
                Event::DiskFull(_) => self.totals.disk_full += 1,
                Event::DiskFreed | Event::Closed => {}
                Event::Failed(error) => {
                    assert!(error.to_string().contains("Input/output error"), "{error}");
                    self.totals.write_errors += 1;
                    return self.crash();
                }
            }
        }
        let durable = self.rig.journal.durable();
        assert!(durable.index >= model.durable_index);
        assert_eq!(durable.term, model.log[..durable.index as usize].last().map_or(0, |entry| entry.term));
        model.durable_index = durable.index;
        model.older_logs.retain(|(mark, _)| *mark > durable.mark);
        while model.votes.get(1).is_some_and(|(mark, ..)| *mark <= durable.mark) {
            model.votes.pop_front();
        }
        assert!(self.rig.disk.used_bytes() <= self.rig.options.budget_bytes);
    }

    /// A close must finish, and leave everything durable.
    fn close(&mut self) {
        self.rig.disk.fail_write_after(None);
        self.observe();
        self.rig.journal.close();
        self.rig.settle();
        assert!(self.rig.events.last() == Some(&Event::Closed), "the journal did not close");
        self.observe();
        assert_eq!(self.model.durable_index, self.model.log.len() as u64);
        self.crash();
    }

    fn stop_process(&mut self) {
        if self.rng.bool() { self.rig.disk.power_cut() } else { self.rig.disk.kill() }
    }

    fn crash(&mut self) {
        self.totals.recycled += self.rig.journal.counters().segments_recycled;
        self.rig.disk.fail_write_after(None);
        let (journal, found) = loop {
            self.stop_process();
            if self.rng.u8(..8) == 0 {
                let events = run_scan(&mut self.rig.disk, Scan::verify(&member(SEGMENT_BYTES), 3));
                assert!(matches!(events.last(), Some(ScanEvent::Finished { damaged_ranges: 0, .. })), "{events:?}");
            }
            let steps = if self.rng.bool() { self.rng.usize(..40) } else { usize::MAX };
            match recover_within(&mut self.rig.disk, &self.rig.options, OpenMode::Existing, steps) {
                Some(outcome) => break outcome.unwrap(),
                None => self.totals.recovery_cuts += 1,
            }
        };
        self.rig.journal = journal;
        self.rig.events.clear();
        self.totals.torn_tails += u64::from(found.torn_tail.is_some());
        self.check_and_adopt(found);
    }

    /// Checks what a recovery found against the promises. From then on, all of it is promised.
    fn check_and_adopt(&mut self, found: Found) {
        let old = std::mem::take(&mut self.model);
        let published = match old.draft {
            Some(draft) if old.publishing && Some(&draft.meta) == found.checkpoint.as_ref() => Some(draft),
            _ => old.published,
        };
        assert_eq!(published.as_ref().map(|it| &it.meta), found.checkpoint.as_ref());
        assert!(published.as_ref().map_or(&[][..], |it| &it.slices) == found.slices);

        let base = found.checkpoint.as_ref().map_or(0, |meta| meta.index as usize);
        let mut log = old.log[..base].to_vec();
        log.extend(found.entries.iter().map(|(entry, _)| entry.clone()));
        assert!(log.starts_with(&old.log[..old.durable_index as usize]), "a durable entry was lost");
        let mut given = old.older_logs.iter().map(|(_, log)| log).chain([&old.log]);
        assert!(given.any(|given| given.starts_with(&log)), "a dropped or superseded entry came back");

        let hard_state = found.hard_state;
        assert!(old.votes.iter().any(|(_, term, vote)| (*term, *vote) == (hard_state.term, hard_state.vote)));
        assert!((base as u64..=old.hard_state.commit).contains(&hard_state.commit));
        assert!(log[..hard_state.commit as usize] == old.log[..hard_state.commit as usize]);

        let mut live = published.as_ref().map(|it| it.live.clone()).unwrap_or_default();
        live.extend(found.entries.iter().map(|(entry, position)| (entry.index, *position)));
        for (index, position) in &live {
            let data = &log[*index as usize - 1].data;
            let at = self.rig.journal.locate(*position).expect("a live segment was recycled");
            assert!(self.rig.journal.is_readable(*position, data.len()));
            assert!(self.rig.disk.contents(at.file, at.offset..at.offset + data.len() as u64) == data);
        }
        let files: BTreeSet<_> =
            live.values().map(|it| (self.rig.journal.locate(*it).unwrap().file, it.segment())).collect();
        assert!(files.iter().zip(files.iter().skip(1)).all(|(one, next)| one.0 != next.0), "two segments share a file");

        let votes = [(self.rig.journal.write_mark(), hard_state.term, hard_state.vote)].into();
        self.model =
            Model { durable_index: log.len() as u64, log, hard_state, votes, live, published, ..Model::default() };
    }
}

/// Names the seed when an assertion fails.
struct Replay(u64);

impl Drop for Replay {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("replay with: JOURNAL_SEED={} cargo test -p tickspool-journal crash_loop", self.0);
        }
    }
}

#[test]
fn no_crash_loses_a_durable_entry_or_brings_back_a_dropped_one() {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let seeds = setting("JOURNAL_SEED").map_or(0..setting("JOURNAL_SEEDS").unwrap_or(200), |seed| seed..seed + 1);
    let mut totals = Totals::default();
    for seed in seeds.clone() {
        let _replay = Replay(seed);
        let mut run = Run::new(seed, totals);
        (0..2000).for_each(|_| run.step());
        run.close();
        totals = run.totals;
    }
    println!("{totals:?}");
    let Totals { torn_tails, recovery_cuts, supersedes, recycled, moved, disk_full, write_errors } = totals;
    let reached = [torn_tails, recovery_cuts, supersedes, recycled, moved, disk_full, write_errors];
    assert!(seeds.count() < 100 || !reached.contains(&0), "the runs no longer reach every kind of event");
}
