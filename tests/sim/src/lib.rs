//! A deterministic simulator for the whole broker.
