//! The journal's promises, tested through its public interface on the fake disk.

mod checkpoints;
mod crash_loop;
mod golden;
mod log;
mod recovery_cases;
mod rig;
mod scan;
mod space;
