//! Verifying and salvaging a directory offline.

use tickspool_journal::*;

use crate::rig::*;

/// Entries 1 to 30, up to three in a frame, with a checkpoint after 15 that keeps everything, and one cold blob.
fn stopped() -> (Rig, Vec<Location>) {
    let mut rig = Rig::new();
    let cold = rig.journal.append_cold(data(7, 5000)).unwrap();
    let mut locations = Vec::new();
    for frame in 1..=10 {
        let positions = [(); 3].map(|()| rig.append(10_000));
        rig.wait(10 * MILLISECOND);
        locations.extend(positions.map(|position| rig.journal.locate(position).unwrap()));
        if frame == 5 {
            let live: Vec<_> = rig.journal.segments().map(|segment| segment.id).collect();
            rig.checkpoint(&[data(1, 100), data(2, 100)], live);
        }
    }
    locations.push(rig.journal.locate(cold).unwrap());
    rig.journal.close();
    rig.settle();
    (rig, locations)
}

#[derive(Debug, Default)]
struct Salvaged {
    missing: Vec<u64>,
    damage: Vec<Damage>,
    others: usize,
}

fn salvage(disk: &mut FakeDisk) -> Salvaged {
    let mut salvaged = Salvaged { missing: (1..=30).collect(), ..Salvaged::default() };
    for event in run_scan(disk, Scan::salvage(&member(SEGMENT), 3)) {
        match event {
            ScanEvent::Entry { entry: found, .. } => {
                assert!(found == entry(found.index, 1, 10_000));
                salvaged.missing.retain(|index| *index != found.index);
            }
            ScanEvent::Cold { data: found, .. } => salvaged.others += usize::from(found == data(7, 5000)),
            ScanEvent::Slice { index: 15, number, data: found, .. } => {
                salvaged.others += usize::from(found == data(number + 1, 100));
            }
            ScanEvent::CheckpointEnd { meta: found, slice_count: 2 } => {
                salvaged.others += usize::from(found == meta(15))
            }
            ScanEvent::Damage(damage) => salvaged.damage.push(damage),
            ScanEvent::Finished { damaged_ranges, .. } => assert_eq!(damaged_ranges, salvaged.damage.len() as u64),
            ScanEvent::Failed(error) => panic!("{error}"),
            _ => {}
        }
    }
    salvaged
}

fn lost(first: u64, last: u64) -> Option<LostEntries> {
    Some(LostEntries { first: Some(first), last: Some(last) })
}

#[test]
fn a_sound_directory_yields_everything_and_no_damage() {
    let (mut rig, _) = stopped();
    let salvaged = salvage(&mut rig.disk);
    assert_eq!((salvaged.missing, salvaged.damage, salvaged.others), (vec![], vec![], 4));
    let events = run_scan(&mut rig.disk, Scan::verify(&member(SEGMENT), 3));
    assert_eq!(events[0], ScanEvent::Manifest { checkpoint: Some(meta(15)), term: 1 });
    assert_eq!(events.last(), Some(&ScanEvent::Finished { frames: 15, damaged_ranges: 0 }));
    assert!(events[1..events.len() - 1].iter().all(|event| matches!(event, ScanEvent::Segment { .. })));
}

#[test]
fn f4_one_changed_byte_costs_one_entry_and_is_named() {
    for index in [5, 18, 30] {
        let (mut rig, locations) = stopped();
        let at = locations[index as usize - 1];
        rig.disk.flip_bit(at.file, at.offset + 77, 0);
        let Salvaged { missing, damage, .. } = salvage(&mut rig.disk);
        let expected = format!(
            "{} from offset {} to {}: {}; log entry {index} is lost",
            at.file,
            at.offset - 40,
            at.offset + 10_000,
            Fault::Entry
        );
        assert_eq!((missing, damage.iter().map(Damage::to_string).collect()), (vec![index], vec![expected]));
    }
}

#[test]
fn damaged_headers_cost_no_entry() {
    let (mut rig, locations) = stopped();
    let at = locations[3];
    rig.disk.flip_bit(at.file, 30, 0);
    rig.disk.flip_bit(at.file, at.offset - 60, 0);
    let Salvaged { missing, damage, .. } = salvage(&mut rig.disk);
    let damage: Vec<_> = damage.into_iter().map(|it| (it.fault, it.range, it.lost)).collect();
    assert_eq!(damage, [(Fault::SegmentHeader, 0..BLOCK, None), (Fault::Frame, at.offset - 128..at.offset - 40, None)]);
    assert_eq!(missing, []);
}

#[test]
fn a_missing_or_short_segment_names_the_entries_lost() {
    let (mut rig, locations) = stopped();
    rig.disk.truncate(locations[12].file, locations[19].offset);
    let salvaged = salvage(&mut rig.disk);
    assert_eq!((salvaged.damage[0].fault, salvaged.missing), (Fault::Short, (20..=22).collect()));
    assert_eq!(
        salvaged.damage.iter().filter_map(|it| it.lost).collect::<Vec<_>>(),
        [lost(20, 21).unwrap(), lost(22, 22).unwrap()]
    );
    rig.disk.remove(locations[12].file);
    let damage: Vec<_> = salvage(&mut rig.disk).damage.iter().map(|it| (it.fault, it.lost)).collect();
    assert_eq!(damage, [(Fault::Missing, lost(12, 22))]);
}

#[test]
fn an_unreadable_block_costs_only_the_entry_in_it() {
    let (mut rig, locations) = stopped();
    rig.disk.make_unreadable(locations[19].file, locations[19].offset + 5000);
    assert_eq!(salvage(&mut rig.disk).missing, [20]);
    assert!(matches!(rig.try_restart(), Err(JournalError::Disk { verb: "read", .. })));
}

#[test]
fn damaged_cold_data_is_found() {
    let (mut rig, locations) = stopped();
    rig.disk.flip_bit(locations[30].file, locations[30].offset, 0);
    let salvaged = salvage(&mut rig.disk);
    assert_eq!((salvaged.others, salvaged.damage[0].file, salvaged.damage[0].lost), (3, locations[30].file, None));
}

#[test]
fn f7_everything_is_salvaged_without_a_manifest() {
    let (mut rig, locations) = stopped();
    rig.disk.remove(FileName::ManifestA);
    assert_eq!(salvage(&mut rig.disk).damage, []);
    rig.disk.flip_bit(FileName::ManifestB, 60, 0);
    rig.disk.flip_bit(locations[0].file, 60, 0);
    let salvaged = salvage(&mut rig.disk);
    let faults: Vec<_> = salvaged.damage.iter().map(|damage| damage.fault).collect();
    assert_eq!(faults, [Fault::Missing, Fault::Manifest, Fault::SegmentHeader]);
    assert_eq!((salvaged.missing, salvaged.others), (vec![], 4));
}

#[test]
fn a_torn_tail_is_neither_damage_nor_salvaged() {
    let mut rig = Rig::new();
    rig.write(10_000);
    rig.append(10_000);
    rig.append(10_000);
    let last = rig.write(10_000);
    let frame = Location { offset: 4 * BLOCK, ..last };
    rig.zero(frame, 512, 512);
    assert!(run_scan(&mut rig.disk, Scan::verify(&member(SEGMENT), 3)).contains(&ScanEvent::TornTail(frame)));
    for _ in 0..2 {
        let salvaged = salvage(&mut rig.disk);
        assert_eq!((salvaged.missing[0], salvaged.missing.len(), salvaged.damage), (2, 29, vec![]));
        rig.restart();
    }
}

#[test]
fn whatever_is_overwritten_every_lost_entry_is_reported() {
    let (rig, locations) = stopped();
    for seed in 0..400 {
        let (mut rng, mut disk) = (fastrand::Rng::with_seed(seed), rig.disk.clone());
        let mut hits = Vec::new();
        for _ in 0..rng.u8(1..4) {
            let (file, offset) = (rng.choice(&locations).unwrap().file, rng.u64(..SEGMENT));
            let length = (1 << rng.u8(..17)).min(SEGMENT - offset) as usize;
            disk.overwrite(file, offset, &if rng.bool() { data(seed, length) } else { vec![0; length].into() });
            hits.push((file, offset..offset + length as u64));
        }
        let salvaged = salvage(&mut disk);
        for index in salvaged.missing {
            let at = locations[index as usize - 1];
            let hit = |(file, range): &(FileName, std::ops::Range<u64>)| {
                *file == at.file && range.start < at.offset + 10_000 && at.offset - 40 < range.end
            };
            assert!(hits.iter().any(hit), "seed {seed}: intact entry {index} was not salvaged");
            let mut reports = salvaged.damage.iter().filter_map(|damage| damage.lost);
            let reported = reports.any(|it| (it.first.unwrap_or(0)..=it.last.unwrap_or(u64::MAX)).contains(&index));
            assert!(reported, "seed {seed}: the loss of entry {index} was not reported");
        }
    }
}
