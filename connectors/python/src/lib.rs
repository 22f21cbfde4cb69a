//! The native part of the Python package: the Rust client's Tokio handles and async modes, as Python objects.
//!
//! Whatever may wait is a [`Call`](call::Call), which the Python part either blocks on or awaits. So each feature is
//! written once, and Ctrl-C, a timeout and a cancelled task all come down to dropping a future that is safe to cancel.

mod arrow;
mod call;
mod config;
mod consumer;
mod errors;
mod exclusive;
mod message;
mod modes;
mod process;
mod producer;
mod reading;
mod values;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::arrow::{Table, replay, table};
    #[pymodule_export]
    use crate::call::{Bell, Call};
    #[pymodule_export]
    use crate::config::Settings;
    #[pymodule_export]
    use crate::consumer::{Consumer, Surveyor};
    #[pymodule_export]
    use crate::message::Message;
    #[pymodule_export]
    use crate::modes::{AtLeastOnce, AtMostOnce, Checkpointed, ExactlyOnce};
    #[pymodule_export]
    use crate::producer::{PendingAck, Producer};
}
