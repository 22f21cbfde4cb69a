//! Tickspool's journal: frames, segments and recovery, free of I/O.
