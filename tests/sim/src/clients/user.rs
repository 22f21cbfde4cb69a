//! A client that logs in, and posts one message at a time on a connection that it keeps open.

use std::collections::BTreeMap;

use tickspool_client::{AckStatus, Event, Guid, Queue, QueueOptions};

use super::driver::Driver;
use crate::env::Env;
use crate::member::Member;
use crate::plan::Plan;

pub(super) const USER: &str = "trader";

/// The simulator takes a password for its own hash, which only has to look like one.
pub(super) fn password(number: u8) -> String {
    format!("$argon2id$v=19$m=8,t=1,p=1$c2FsdHNhbHQ${}AAAAAAAAAAAAAAAAAAAAA", char::from(b'A' + number))
}

pub(super) struct UserClient {
    driver: Driver,
    /// The number of the password that it logs in with.
    pub(super) password: u8,
    queues: BTreeMap<&'static str, Queue>,
    /// The domain that it is opening, to post there.
    opening: Option<&'static str>,
}

impl UserClient {
    pub(super) fn new(member: usize, password_number: u8, plan: &Plan, env: &mut Env) -> Self {
        let mut driver = Driver::as_user((USER, &password(password_number)), plan.network, plan.members, env);
        driver.first_member = member;
        Self { driver, password: password_number, queues: BTreeMap::new(), opening: None }
    }

    pub(super) fn due(&self) -> u64 {
        self.driver.due()
    }

    /// The member that it reached last.
    pub(super) fn member(&self) -> usize {
        self.driver.member
    }

    /// Returns false if the client has been refused for good.
    pub(super) fn post(&mut self, domain: &'static str, env: &Env) -> bool {
        let now = self.driver.now(env);
        self.driver.wake();
        match self.queues.get(domain) {
            Some(&queue) => self.driver.protocol.post(queue, "an order").is_ok(),
            None => {
                self.opening = Some(domain);
                self.driver.protocol.open(now, format!("bmq://{domain}/q"), QueueOptions::writer()).is_ok()
            }
        }
    }

    /// Returns the outcome of the post once there is one: its GUID if it was ACKed. After a failure, make a new client.
    pub(super) fn step(&mut self, env: &mut Env, members: &mut [Member]) -> Option<Option<Guid>> {
        self.driver.take_input(env, members);
        let mut has_failed = self.driver.protocol.outcome().is_some();
        while let Some(event) = self.driver.protocol.next_event() {
            match (event, self.opening) {
                (Event::Completed { queue, result: Ok(()) }, Some(domain)) => {
                    self.queues.insert(domain, queue);
                    has_failed |= !self.post(domain, env);
                }
                (Event::Completed { .. } | Event::QueueLost { .. }, _) => has_failed = true,
                _ => {}
            }
        }
        self.driver.give_output(env);
        let acked = self.driver.protocol.next_ack().map(|ack| (ack.status == AckStatus::Success).then_some(ack.guid));
        acked.or(has_failed.then_some(None))
    }
}
