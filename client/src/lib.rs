//! The Rust client for Tickspool and BlazingMQ brokers.
