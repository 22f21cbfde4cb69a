//! One core's share of a Tickspool broker.
