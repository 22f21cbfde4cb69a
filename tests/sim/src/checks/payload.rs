//! Payloads that name their message, and whose every byte can be checked without keeping a copy.

use std::sync::LazyLock;

use super::MessageId;
use crate::plan::{PAYLOAD_BYTES_MAX, PAYLOAD_BYTES_MIN};

const STARTS: usize = 8191;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; STARTS + PAYLOAD_BYTES_MAX];
    fastrand::Rng::with_seed(0).fill(&mut noise);
    noise
});

fn filling(id: MessageId, bytes: usize) -> &'static [u8] {
    &NOISE[id % STARTS..][..bytes - PAYLOAD_BYTES_MIN]
}

pub(crate) fn make(id: MessageId, bytes: usize) -> Vec<u8> {
    [&(id as u64).to_le_bytes(), filling(id, bytes)].concat()
}

pub(crate) fn id_of(payload: &[u8]) -> Option<MessageId> {
    payload.first_chunk().map(|&id| u64::from_le_bytes(id) as MessageId)
}

pub(super) fn is_intact(payload: &[u8], id: MessageId, bytes: usize) -> bool {
    payload[PAYLOAD_BYTES_MIN..] == *filling(id, bytes)
}
