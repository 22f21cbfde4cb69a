//! The index against a plain list of runs, and its size.

use bytes::BytesMut;
use proptest::prelude::*;

use super::*;
use crate::record::codec::frames;

fn checkpoint(runs: &Runs) -> BytesMut {
    let mut out = BytesMut::new();
    runs.clone().into_steps(QueueId(1)).for_each(|step| step(&mut out));
    out
}

fn restored(checkpoint: &[u8]) -> Result<Runs, Malformed> {
    let mut runs = Runs::default();
    for frame in frames(checkpoint) {
        let (_, kind, mut body) = frame?;
        body.u64()?;
        runs.restore(kind, &mut body)?;
    }
    Ok(runs)
}

fn all(runs: &Runs) -> Vec<Run> {
    runs.iter_from(Sequence(0)).collect()
}

fn lone(sequence: u64, arrival: u64, place: u64, size: u32) -> Run {
    Run { place: Place(place), ..Run::new(Sequence(sequence), Timestamp(arrival), 1, Sizes::Same(size)) }
}

/// Lone messages of up to a kilobyte, one a second, each in a write of its own.
fn trickle(count: u64) -> Runs {
    let mut runs = Runs::default();
    (1..=count).for_each(|it| runs.push(lone(it, it * 1_000_000_007, it * 8192, 1 + (it * 37 % 1000) as u32), false));
    runs
}

#[test]
fn a_trickle_takes_a_few_bytes_for_each_message_even_once_most_are_gone() {
    let mut runs = trickle(64_000);
    assert!(runs.checkpoint_bytes() < 10 * 64_000, "{}", runs.checkpoint_bytes());
    (1..=64_000).filter(|it| it % 32 != 0).for_each(|it| runs.update(Sequence(it), |run| run.live = 0).unwrap());
    assert_eq!(all(&runs).len(), 2000);
    assert!(checkpoint(&runs).len() < 16 * 2000, "{}", checkpoint(&runs).len());
}

#[test]
fn a_block_has_these_bytes() {
    let mut runs = Runs::default();
    runs.push(lone(5, 100, 4096, 9), false);
    runs.push(Run { live: 1, ..Run::new(Sequence(7), Timestamp(103), 2, Sizes::Each([3, 7].into())) }, false);
    let head = [128 | 96 << 32, 1];
    let (bases, widths) = ([5, 100, 0, 1, 0, 9, 0], u64::from_le_bytes([1, 2, 13, 1, 1, 1, 1, 2]));
    let rows = 4096 << 3 | (1 | 3 << 1 | 0b1111 << 16) << 20;
    let words = [&head[..], &bases, &[widths, rows, 3 | 7 << 32]].concat();
    assert_eq!(checkpoint(&runs), Vec::from_iter(words.into_iter().flat_map(u64::to_le_bytes)));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded() })]

    #[test]
    fn it_behaves_as_a_list_and_leaves_clones_alone(steps in prop::collection::vec((0..8u8, any::<u64>()), 0..120)) {
        let (mut runs, mut model, mut next) = (trickle(1500), all(&trickle(1500)), Sequence(1501));
        for (action, random) in steps {
            let (frozen, before) = (runs.clone(), model.clone());
            let sequence = Sequence(random % (next.0 + 1));
            let index = model.partition_point(|run| run.end() <= sequence);
            let holder = model.get(index).filter(|run| run.first <= sequence).cloned();
            prop_assert_eq!(&runs.get(sequence), &holder);
            prop_assert_eq!(runs.seek(|run| run.end() <= sequence), model.get(index).cloned());
            prop_assert!(runs.iter_from(sequence).take(70).eq(model[index..].iter().take(70).cloned()));
            match (action, holder) {
                (0, _) => {
                    let added = model.len();
                    for count in (0..random % 150).map(|it| 1 + (random.rotate_left(it as u32) % 90) as u16) {
                        let each = Sizes::Each((1..=count).map(u32::from).collect());
                        let sizes = if count % 2 == 0 { each } else { Sizes::Same(random as u32 >> 12) };
                        let run = Run::new(next, Timestamp(random.rotate_left(count.into())), count, sizes);
                        next = run.end() + random % 2;
                        runs.push(run.clone(), true);
                        model.push(Run { place: Place(random.rotate_right(count.into())), ..run });
                    }
                    prop_assert!(model[added..].iter().all(|run| runs.set_place(run.first, run.place)));
                }
                (1, _) => runs = restored(&checkpoint(&runs)).unwrap(),
                (2, Some(run)) => {
                    let parts = Vec::from_iter((run.first.0..run.end().0).map(|it| lone(it, 1, random, 2)));
                    runs.replace(sequence, parts.clone());
                    model.splice(index..=index, parts);
                }
                (3, _) => {
                    for run in model.drain(index..model.len().min(index + 100)) {
                        prop_assert!(runs.update(run.first, |run| run.live = 0).is_some());
                    }
                }
                (_, Some(_)) => {
                    prop_assert!(runs.update(sequence, |run| run.live -= 1).is_some());
                    model[index].live -= 1;
                    model.retain(|run| run.live > 0);
                }
                (_, None) => prop_assert!(runs.update(sequence, |_| ()).is_none()),
            }
            prop_assert!(all(&runs) == model && (action != 2 || all(&frozen) == before));
            prop_assert_eq!((runs.first(), runs.is_empty()), (model.first().cloned(), model.is_empty()));
            prop_assert!(checkpoint(&runs).len() as u64 <= runs.checkpoint_bytes());
        }
    }
}

#[test]
fn a_block_with_any_byte_altered_is_refused_or_can_be_read() {
    let mut runs = trickle(63);
    runs.push(Run::new(Sequence(70), Timestamp(1), 2, Sizes::Each([3, 7].into())), false);
    let mut refusals = 0;
    for (offset, byte) in (16..checkpoint(&runs).len()).flat_map(|offset| [0, 1, 64, 255].map(|byte| (offset, byte))) {
        let mut altered = checkpoint(&runs);
        altered[offset] = byte;
        match restored(&altered) {
            Ok(read) => assert!(all(&read).iter().all(|run| read.get(run.first).as_ref() == Some(run))),
            Err(_) => refusals += 1,
        }
    }
    assert!(refusals > 0);
}
