//! What the three programs agree on: the queue, and the form of an order's message.
//!
//! The domain's key is the order's number, and each message has the whole state of its order. So the last values are
//! the orders that rest in the books, and a reader that joins late needs nothing else.
//!
//! What a subscription may test is in the properties `order`, `sym` and `px`. The rest is in the payload.

use serde::{Deserialize, Serialize};

pub(crate) type Error = Box<dyn std::error::Error>;

pub(crate) const QUEUE: &str = "bmq://market/orders";
/// The key of the message that closes the market. No order has it.
pub(crate) const CLOSE: i64 = 0;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Side {
    Buy,
    Sell,
}

/// The payload, as JSON so that `tickspool consume` can show it. A fixed binary layout would be faster.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Change {
    pub(crate) side: Side,
    /// The shares that still rest. With none, the message deletes the order.
    pub(crate) shares: u32,
    /// The shares that this change has traded.
    pub(crate) traded: u32,
}
