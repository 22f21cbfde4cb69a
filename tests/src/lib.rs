//! Tests that run Tickspool as a whole.
