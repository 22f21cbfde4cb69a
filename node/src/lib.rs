//! One Tickspool process.
//!
//! This crate is a part of the `tickspool` program, and its API may change in any release.

pub mod runtime;
