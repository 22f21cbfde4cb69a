//! A durable message queue broker for low-latency feeds.
