//! The properties of a feed's messages, and the readers' filters over them, worked out without the broker's evaluator.

use tickspool_client::Subscription;

const PRICE_FLOOR: i32 = 50;

/// What a message says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Quote {
    pub(crate) key: Option<u8>,
    /// Below 100.
    pub(crate) price: i32,
    pub(crate) side: i32,
    pub(crate) is_delete: bool,
}

impl Quote {
    pub(crate) const FOR_EVERYONE: Self = Self { key: Some(0), price: 99, side: 0, is_delete: false };

    pub(crate) fn symbol(&self) -> Option<String> {
        self.key.map(|key| format!("K{key}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Filter {
    All,
    /// The index serves these two.
    Symbol,
    WatchList,
    /// It serves these too, and a key can leave them.
    SymbolAndPrice,
    Side,
    /// It does not serve these.
    OtherSymbols,
    Price,
}

impl Filter {
    pub(crate) const EACH: [Self; 7] =
        [Self::All, Self::Symbol, Self::WatchList, Self::SymbolAndPrice, Self::Side, Self::OtherSymbols, Self::Price];

    pub(crate) fn subscription(self) -> Subscription {
        match self {
            Self::All => Subscription::all(),
            Self::Symbol => Subscription::matching(r#"sym == "K0""#),
            Self::WatchList => Subscription::matching(r#"sym in ("K0", "K2", "K3")"#),
            Self::SymbolAndPrice => Subscription::matching(format!(r#"sym == "K0" && px > {PRICE_FLOOR}"#)),
            Self::Side => Subscription::matching("side == 0"),
            Self::OtherSymbols => Subscription::matching(r#"sym != "K1""#),
            Self::Price => Subscription::matching(format!("px > {PRICE_FLOOR}")),
        }
    }

    pub(super) fn matches(self, &Quote { key, price, side, .. }: &Quote) -> bool {
        match self {
            Self::All => true,
            Self::Symbol => key == Some(0),
            Self::WatchList => matches!(key, Some(0 | 2 | 3)),
            Self::SymbolAndPrice => key == Some(0) && price > PRICE_FLOOR,
            Self::Side => side == 0,
            Self::OtherSymbols => key.is_some_and(|key| key != 1),
            Self::Price => price > PRICE_FLOOR,
        }
    }
}
