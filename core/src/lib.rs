//! Tickspool's queue semantics, free of I/O.
