//! The BlazingMQ client protocol, as Tickspool speaks it.
