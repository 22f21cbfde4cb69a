//! Turns the place that a store knows a batch by into the journal's position.

use tickspool_core::Place;
use tickspool_journal::Position;

pub(super) fn position_of(place: Place) -> Position {
    Position::from_bits(place.0).expect("a batch in the journal has a place")
}
