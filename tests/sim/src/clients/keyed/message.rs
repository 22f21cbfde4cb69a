//! The messages of the keyed queue.

use tickspool_client::{Message, Post, Queue, Token};
use tickspool_wire::Value;

use crate::checks::keys::Received;
use crate::clients::driver::Driver;

pub(super) const DOMAIN: &str = "sim.keyed";
pub(super) const URI: &str = "bmq://sim.keyed/q";
pub(super) const KEY: &str = "sym";
/// The property of the messages that a choosy worker leaves unmatched.
pub(super) const LATE: &str = "late";

/// Key 0 stands for a message without the property. Returns `None` if the client's buffer is full.
pub(super) fn post(
    driver: &mut Driver,
    queue: Queue,
    (id, key): (u64, u64),
    is_late: bool,
    after_reject: Option<u64>,
) -> Option<Token> {
    let payload = [id, key, after_reject.unwrap_or(0)].map(u64::to_le_bytes);
    let properties = [(LATE, Value::Bool(is_late)), (KEY, Value::Int64(key as i64))];
    let post = Post::new(payload.as_flattened()).properties(&properties[..if key == 0 { 1 } else { 2 }]);
    driver.protocol.post(queue, post).ok()
}

pub(super) fn read(message: &Message) -> Received {
    let [id, key, rejected] = [0, 1, 2].map(|field| u64::from_le_bytes(message.payload().as_chunks().0[field]));
    Received {
        id,
        key,
        sequence: message.position().expect("our client is told positions").sequence,
        failed_attempts: message.failed_attempts().expect("our client is told of attempts"),
        follows_reject_of: (rejected > 0).then_some(rejected),
    }
}
