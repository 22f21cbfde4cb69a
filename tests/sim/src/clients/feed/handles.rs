//! The queues that a client keeps open for a whole run.

use tickspool_client::{Error, Event, Queue, QueueOptions};

use crate::clients::driver::{Driver, is_stopping};
use crate::env::{Env, MILLISECOND, NEVER};

pub(super) struct Handles {
    wanted: Vec<(String, QueueOptions)>,
    /// They are opened in order.
    pub(super) open: Vec<Queue>,
    pub(super) due: u64,
}

/// Whether an application would try this open again.
pub(super) fn is_passing(error: &Error) -> bool {
    is_stopping(error) || matches!(error, Error::Refused { message, .. } if message.contains("no queue can be made"))
}

impl Handles {
    pub(super) fn new(wanted: impl Iterator<Item = (String, QueueOptions)>) -> Self {
        Self { wanted: wanted.collect(), open: Vec::new(), due: 0 }
    }

    pub(super) fn are_all_open(&self) -> bool {
        self.open.len() == self.wanted.len()
    }

    pub(super) fn step(&mut self, driver: &mut Driver, env: &mut Env) {
        while let Some(event) = driver.next_event() {
            match event {
                Event::Completed { queue, result: Ok(()) } => {
                    self.open.push(queue);
                    self.due = env.now;
                }
                Event::Completed { result: Err(error), .. } => {
                    assert!(is_passing(&error), "a feed cannot be opened: {error}");
                    self.due = env.within(100 * MILLISECOND);
                }
                _ => {}
            }
        }
        if self.due <= env.now {
            self.due = NEVER;
            if let Some((uri, options)) = self.wanted.get(self.open.len()) {
                driver.protocol.open(driver.now(env), uri, options.clone()).expect("the open is valid");
            }
        }
    }
}
