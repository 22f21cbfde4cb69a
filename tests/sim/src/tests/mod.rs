//! Random seeds, and scripted stories that the same checks watch over.

mod lone_node;
mod seeds;
