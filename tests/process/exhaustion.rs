//! No client can use up what the broker needs to go on.
