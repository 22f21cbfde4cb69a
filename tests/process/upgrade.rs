//! What an earlier release has stored opens whole.
