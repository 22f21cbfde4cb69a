//! A listener that takes no marks. It keeps a view of the last values by the rules for a stock SDK.

use std::collections::BTreeMap;

use tickspool_client::{QueueOptions, Value};
use tickspool_wire::{DELETE_PROPERTY, LEFT_PROPERTY};

use super::handles::Handles;
use crate::checks::feed::Filter;
use crate::checks::{MessageId, payload};
use crate::clients::driver::Driver;
use crate::env::{Env, MILLISECOND, SECOND};
use crate::member::Member;
use crate::plan::{Plan, feed_uri, pick};

pub(super) struct StockListener {
    pub(super) feed: usize,
    pub(super) filter: Filter,
    pub(super) view: BTreeMap<String, MessageId>,
    driver: Driver,
    handles: Handles,
    /// It falls behind now and then.
    frozen_until: u64,
    next_freeze: u64,
}

impl StockListener {
    pub(super) fn new(feed: usize, filter: Filter, plan: &Plan, env: &mut Env) -> Self {
        let mut driver = Driver::new(plan.network, plan.members, env);
        driver.drop_extensions(env);
        let handles =
            Handles::new([(feed_uri(feed), QueueOptions::reader().subscribe(filter.subscription()))].into_iter());
        Self { feed, filter, view: BTreeMap::new(), driver, handles, frozen_until: 0, next_freeze: 0 }
    }

    pub(super) fn is_settled(&self, env: &Env) -> bool {
        self.handles.are_all_open() && self.driver.protocol.is_connected() && self.frozen_until <= env.now
    }

    pub(super) fn due(&self) -> u64 {
        self.driver.due().min(self.handles.due).max(self.frozen_until)
    }

    pub(super) fn step(&mut self, env: &mut Env, members: &mut [Member]) {
        let is_lost = self.driver.take_input(env, members);
        self.handles.step(&mut self.driver, env);
        while let Some(message) = self.driver.protocol.next_message() {
            let message = message.expect("a feed delivers no damage");
            let properties = message.properties();
            let Some(symbol) = properties.get("sym").and_then(|it| Some(it.as_str()?.to_owned())) else { continue };
            if [DELETE_PROPERTY, LEFT_PROPERTY].iter().any(|name| properties.get(name) == Some(Value::Bool(true))) {
                self.view.remove(&symbol);
            } else {
                self.view.insert(symbol, payload::id_of(message.payload()).expect("a value is one that was posted"));
            }
        }
        if is_lost {
            self.view.clear();
        }
        self.driver.give_output(env);
        if env.is_stormy && self.next_freeze <= env.now {
            let length = pick(&mut env.rng, &[MILLISECOND, 100 * MILLISECOND, SECOND]);
            (self.frozen_until, self.next_freeze) = (env.within(length), env.within(4 * SECOND));
        }
    }
}
