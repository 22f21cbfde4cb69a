//! Tickspool's open-loop load generator.
