//! Random seeds, and scripted stories that the same checks watch over.

mod clocks;
mod cluster;
mod copies;
mod keyed;
mod links;
mod lone_node;
mod redrive;
mod seeds;
mod situations;

use crate::tally::Count;
use crate::world::World;

impl World {
    fn count(&self, count: Count) -> u64 {
        self.env.tally.get(count)
    }

    fn post_until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) {
        self.set_posting(true);
        self.wait_for(what, is_done);
        self.set_posting(false);
    }
}
