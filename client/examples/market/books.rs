//! The order books that the feed's messages add up to.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use tickspool_client::{Decimal, Message, Value};

use crate::feed::{CLOSE, Change, Error, Side};

#[derive(Debug, Default)]
pub(crate) struct Books {
    by_symbol: BTreeMap<String, Book>,
    pub(crate) is_closed: bool,
}

#[derive(Debug, Default)]
struct Book {
    orders: HashMap<i64, (Side, Decimal, u32)>,
    /// The shares at each price.
    bids: BTreeMap<Decimal, u32>,
    offers: BTreeMap<Decimal, u32>,
}

impl Books {
    /// Applies a message, and returns the shares that it traded.
    pub(crate) fn apply(&mut self, message: &Message) -> Result<u32, Error> {
        let properties = message.properties();
        let number = properties.get("order").and_then(Value::as_i64).ok_or("a message has no order")?;
        if number == CLOSE {
            self.is_closed = !message.is_delete();
            return Ok(0);
        }
        let symbol = properties.get("sym").and_then(Value::as_str).ok_or("an order has no symbol")?;
        let price = properties.get("px").and_then(Value::as_decimal).ok_or("an order has no price")?;
        let change: Change = serde_json::from_slice(message.payload())?;

        let book = match self.by_symbol.get_mut(symbol) {
            Some(book) => book,
            None => self.by_symbol.entry(symbol.to_owned()).or_default(),
        };
        book.remove(number);
        if !message.is_delete() && !message.has_left_filter() {
            book.orders.insert(number, (change.side, price, change.shares));
            *book.levels(change.side).entry(price).or_default() += change.shares;
        }
        Ok(change.traded)
    }
}

impl Book {
    fn levels(&mut self, side: Side) -> &mut BTreeMap<Decimal, u32> {
        match side {
            Side::Buy => &mut self.bids,
            Side::Sell => &mut self.offers,
        }
    }

    fn remove(&mut self, number: i64) {
        let Some((side, price, shares)) = self.orders.remove(&number) else { return };
        let levels = self.levels(side);
        if *levels.entry(price).and_modify(|level| *level -= shares).or_default() == 0 {
            levels.remove(&price);
        }
    }
}

/// A line for each symbol: its best bid and offer, and all that rests.
impl fmt::Display for Books {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quote =
            |level: Option<(&Decimal, &u32)>| level.map_or("-".into(), |(price, shares)| format!("{shares} @ {price}"));
        for (symbol, book) in self.by_symbol.iter().filter(|(_, book)| !book.orders.is_empty()) {
            let (bid, offer) = (quote(book.bids.last_key_value()), quote(book.offers.first_key_value()));
            let (orders, shares) = (book.orders.len(), book.bids.values().chain(book.offers.values()).sum::<u32>());
            writeln!(f, "{symbol}  bid {bid}  offer {offer}  {orders} orders for {shares} shares")?;
        }
        Ok(())
    }
}
