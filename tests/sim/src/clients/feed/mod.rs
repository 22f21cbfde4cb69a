//! All the clients of a run's feeds: a publisher, readers, and an operator who purges now and then.

mod handles;
mod publisher;
mod reader;
mod stock_listener;

use tickspool_client::{Start, Until};
use tickspool_core::Mode;
use tickspool_wire::admin::Command;

use self::publisher::Publisher;
use self::reader::Reader;
use self::stock_listener::StockListener;
use crate::checks::Ledger;
use crate::checks::feed::{FeedLedger, Filter, Quote, Request};
use crate::env::{Env, MILLISECOND, NEVER};
use crate::member::{CommandState, Member};
use crate::plan::{PAYLOAD_BYTES_MIN, Plan, feed_domain_name, pick};

const ROAMING_READERS: usize = 6;

pub(crate) struct FeedClients {
    pub(crate) ledger: FeedLedger,
    publisher: Publisher,
    readers: Vec<Reader>,
    stock_listeners: Vec<StockListener>,
    purge_due: u64,
    purging: Option<Purging>,
}

struct Purging {
    number: usize,
    member: usize,
    command: u64,
}

impl FeedClients {
    pub(crate) fn new(plan: &Plan, env: &mut Env) -> Self {
        // Each feed has one reader of all its messages, so that the ledger learns most of its log.
        let witnesses = plan.feeds.iter().enumerate().map(|(number, feed)| {
            Some(Request::plain(number, (feed.mode != Mode::Broadcast).then_some(Start::Oldest)))
        });
        let readers = witnesses.chain([None; ROAMING_READERS]).map(|request| Reader::new(request, plan, env)).collect();
        let (ledger, publisher) = (FeedLedger::new(plan), Publisher::new(plan, env));
        let mut stock_listeners = Vec::new();
        for (number, feed) in plan.feeds.iter().enumerate() {
            if feed.mode == Mode::Broadcast && feed.keeps_last_values {
                let filters = [Filter::All, pick(&mut env.rng, &Filter::EACH)];
                stock_listeners.extend(filters.map(|filter| StockListener::new(number, filter, plan, env)));
            }
        }
        Self { ledger, publisher, readers, stock_listeners, purge_due: NEVER, purging: None }
    }

    pub(crate) fn begin_storm(&mut self, plan: &Plan, env: &mut Env) {
        self.publisher.set_posting(true);
        if env.one_in(3) {
            self.purge_due = env.within(plan.storm_length);
        }
    }

    pub(crate) fn end_storm(&mut self) {
        self.publisher.set_posting(false);
    }

    pub(crate) fn is_settled(&self, env: &Env) -> bool {
        let is_idle = self.ledger.unanswered == 0 && self.purging.is_none();
        is_idle
            && self.publisher.is_up()
            && self.readers.iter().all(|reader| reader.is_settled(env))
            && self.stock_listeners.iter().all(|listener| listener.is_settled(env))
    }

    /// Has all that each feed keeps read once more.
    pub(crate) fn add_late_readers(&mut self, plan: &Plan, env: &mut Env) {
        for (number, feed) in plan.feeds.iter().enumerate() {
            let starts = [feed.retention.map(|_| Start::Oldest), feed.keeps_last_values.then_some(Start::LastValues)];
            for start in starts.into_iter().filter(Option::is_some) {
                let request = Request { until: Some(Until::Now), ..Request::plain(number, start) };
                self.readers.push(Reader::new(Some(request), plan, env));
            }
        }
        let late =
            Vec::from_iter(self.stock_listeners.iter().map(|it| StockListener::new(it.feed, it.filter, plan, env)));
        self.stock_listeners.extend(late);
    }

    /// Each stock listener that has been through the storm must have the view of the one that came after it.
    pub(crate) fn check_stock_listeners(&self) {
        let (early, late) = self.stock_listeners.split_at(self.stock_listeners.len() / 2);
        for (early, late) in early.iter().zip(late) {
            let StockListener { feed, filter, .. } = early;
            assert_eq!(early.view, late.view, "a stock listener of feed {feed} with {filter:?} has a wrong view");
        }
    }

    /// Posts to each feed a message that every reader wants.
    pub(crate) fn post_last_messages(&mut self, plan: &Plan, env: &Env) {
        for feed in 0..plan.feeds.len() {
            self.publisher.post(feed, Quote::FOR_EVERYONE, PAYLOAD_BYTES_MIN, env, &mut self.ledger);
        }
        self.publisher.driver.wake();
    }

    pub(crate) fn due(&self) -> u64 {
        self.readers
            .iter()
            .map(Reader::due)
            .chain(self.stock_listeners.iter().map(StockListener::due))
            .fold(self.publisher.due().min(self.purge_due), u64::min)
    }

    pub(crate) fn step(&mut self, plan: &Plan, env: &mut Env, members: &mut [Member], queues: &Ledger) {
        if self.publisher.due() <= env.now {
            self.publisher.step(env, members, &mut self.ledger, queues);
        } else if let Some(reader) = self.readers.iter_mut().find(|reader| reader.due() <= env.now) {
            reader.step(plan, env, members, &mut self.ledger);
        } else if let Some(listener) = self.stock_listeners.iter_mut().find(|listener| listener.due() <= env.now) {
            listener.step(env, members);
        } else {
            self.purge(plan, env, members);
        }
    }

    fn purge(&mut self, plan: &Plan, env: &mut Env, members: &mut [Member]) {
        self.purge_due = env.now + 5 * MILLISECOND;
        let Some(Purging { number, member, command }) = self.purging else {
            if !env.is_stormy {
                return self.purge_due = NEVER;
            }
            let (feed, member) = (env.rng.usize(..plan.feeds.len()), env.rng.usize(..members.len()));
            let purge = Command::PurgeQueue { domain: feed_domain_name(feed), queue: "q".to_owned(), app: None };
            let (number, command) = (self.ledger.purge_begun(feed, env), members[member].submit(purge, env));
            return self.purging = Some(Purging { number, member, command });
        };
        match members[member].command_state(command) {
            CommandState::Running => return,
            CommandState::Answered(Ok(_)) => self.ledger.purge_done(number, env),
            CommandState::Answered(Err(_)) | CommandState::Lost => {}
        }
        (self.purging, self.purge_due) = (None, env.within(2 * plan.storm_length));
    }
}
