//! The history against a plain map of every GUID.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::id::{Epoch, QueueId, Sequence, Timestamp};
use crate::record::codec::frames;

const PRODUCER: ProducerId = *b"client";
const REMEMBERED_MS: u32 = 40;

fn stamp(now_ms: u64) -> Stamp {
    let arrival = Timestamp(now_ms * 1_000_000);
    Stamp {
        queue: QueueId(1),
        first: Sequence(1),
        epoch: Epoch(0),
        arrival,
        producer: PRODUCER,
        remembered_ms: REMEMBERED_MS,
    }
}

fn through_a_checkpoint(history: &History) -> History {
    let (mut bytes, mut restored) = (bytes::BytesMut::new(), History::default());
    history.clone().into_steps(QueueId(1)).for_each(|step| step(&mut bytes));
    assert!(bytes.len() as u64 <= history.size().checkpoint_bytes() + 64);
    for (_, kind, mut body) in frames(&bytes).map(Result::unwrap) {
        assert_eq!(body.u64(), Ok(1));
        restored.restore(kind, &mut body).unwrap();
    }
    assert_eq!(restored.size(), history.size());
    restored
}

proptest! {
    #![proptest_config(crate::seeded())]

    /// The ticks and counters are so few that GUIDs keep falling inside, beside and between spans.
    #[test]
    fn a_repeat_is_never_called_new_and_a_new_guid_never_a_repeat(
        is_trimmed in any::<bool>(),
        steps in prop::collection::vec((0..24u8, 0..40u64, 0..3u32, 1..6u64), 0..200),
    ) {
        let (mut history, mut expiries, mut now_ms) = (History::default(), BTreeMap::new(), 0);
        for (action, tick, lane, count) in steps {
            match action {
                0..=2 => now_ms += count,
                3 => while !history.sweep(now_ms, is_trimmed.then_some(count as usize - 1), &mut 1) {},
                4 => history = through_a_checkpoint(&history),
                _ => {}
            }
            let mut batch = history.for_batch(&stamp(now_ms));
            for tick in tick..tick + count {
                let counter = if lane == 0 { tick as u32 } else { lane };
                let guid = Guid::from_parts(counter, tick, if action == 5 { *b"others" } else { PRODUCER });
                let is_repeat = expiries.get(&guid).is_some_and(|&expiry| expiry > now_ms);
                match batch.judge(guid) {
                    Verdict::Forgotten => prop_assert!(is_trimmed),
                    Verdict::Repeat => prop_assert!(is_repeat),
                    Verdict::New => {
                        prop_assert!(!is_repeat);
                        batch.remember(guid);
                        expiries.insert(guid, now_ms + u64::from(REMEMBERED_MS) + 1);
                    }
                }
            }
        }
        while !history.sweep(now_ms + 100, None, &mut 1) {}
        prop_assert_eq!(history.size(), HistorySize::default());
    }
}

#[test]
fn consecutive_numbers_and_consecutive_guids_each_take_one_span() {
    for counter_of in [|_| 7, |tick| tick as u32] {
        let mut history = History::default();
        let mut batch = history.for_batch(&stamp(0));
        (1..100_000).for_each(|tick| batch.remember(Guid::from_parts(counter_of(tick), tick, PRODUCER)));
        assert_eq!(history.size(), HistorySize { producers: 1, ..HistorySize::default() });
    }
}
