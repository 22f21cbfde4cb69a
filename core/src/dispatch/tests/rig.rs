//! Drives one partition as its shard would.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use tickspool_wire::control::DEFAULT_APP_ID;
use tickspool_wire::{
    AckCause, AckStatus, Confirm, EventType, EventWriter, Features, Format, Guid, PropertyStyle, PushIter, Put,
    Receipt, Stamp, Value, frame, write_properties,
};

use crate::query::{CatalogQuery, Query, QueryAnswer};
use crate::*;

pub(super) const LIMITS: StoreLimits = StoreLimits { cache_bytes_max: 1 << 20, history_bytes_max: 1 << 20 };
pub(super) const PRODUCER: u64 = 0;
const PRODUCER_ID: [u8; 6] = *b"client";

/// A message as a consumer got it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Got {
    pub(super) client: u64,
    pub(super) subscription: u32,
    pub(super) guid: Guid,
    pub(super) stamp: Stamp,
}

pub(super) struct Rig {
    pub(super) dispatcher: Dispatcher,
    limits: StoreLimits,
    is_replicated: bool,
    now: Timestamp,
    pub(super) log: Vec<Entry>,
    /// Watermarks that the test holds back. Otherwise each entry is committed at once.
    pub(super) durable: Option<LogIndex>,
    pub(super) committed: Option<LogIndex>,
    declaration: Option<std::sync::Arc<Declaration>>,
    pub(super) acks: Vec<AckStatus>,
    pub(super) pushes: Vec<Got>,
    pub(super) receipts: Vec<Receipt>,
    /// Why configures were refused.
    pub(super) refusals: Vec<String>,
    /// By client, as a relay keeps them.
    claims: BTreeMap<u64, KeyClaim>,
    answer: Option<QueryAnswer>,
    pub(super) notices: Vec<Notice>,
    pub(super) loads: usize,
    pub(super) closes: usize,
    /// A client that gives no credit back.
    pub(super) stalled: Option<u64>,
    /// If set, it takes the dead letters that are on their way back, for the test to hand in when it likes.
    pub(super) redeliveries: Option<Vec<PartitionRequest>>,
}

pub(super) fn settings() -> Settings {
    built_in_domain("local.priority").unwrap()
}

pub(super) fn guid(tick: u64) -> Guid {
    Guid::from_parts(0, tick, PRODUCER_ID)
}

pub(super) fn subscription(id: u32, text: &str, priority: i32, messages: u64) -> Subscription {
    let (expression, window) = (Expression::compile(text).unwrap(), Usage { messages, bytes: u64::MAX });
    Subscription { id, expression, priority, window }
}

/// A batch. Each message has the property `kind`, and a size that depends on it. Its number is its length.
pub(super) fn put(messages: impl IntoIterator<Item = (Guid, i64)>) -> ClientRequest {
    let (mut writer, mut number) = (EventWriter::new(), 0);
    for (guid, kind) in messages {
        number += 1;
        let mut data = Vec::new();
        let style = write_properties(&mut data, PropertyStyle::New, [("kind", Value::Int64(kind))]).unwrap();
        data.resize(data.len() + 1 + kind as usize, b'x');
        writer.put(&Put::new(0, guid, Format { style, ..Format::PLAIN }, &data));
    }
    ClientRequest::Put(PutBatch {
        handle: 0,
        number,
        messages: body(&writer.take()),
        first_tick: None,
        producer: PRODUCER_ID,
    })
}

pub(super) fn place_of(entry: &Entry) -> Place {
    Place(entry.index.0 << 32)
}

pub(super) fn body(event: &Bytes) -> Bytes {
    event.slice(frame(event).unwrap().unwrap().header_length..)
}

fn dispatcher(store: Store, last_index: usize, now: Timestamp, is_replicated: bool) -> Dispatcher {
    let (partition, queue_keepalive) = (PartitionId::CATALOG, Duration::from_secs(1800));
    let config = DispatchConfig {
        partition,
        partition_count: 1,
        is_replicated,
        queue_keepalive,
        entry_bytes_target: 1 << 16,
        last_values_bytes_max: 1 << 20,
    };
    Dispatcher::new(config, store, LogIndex(last_index as u64), now)
}

impl Rig {
    /// A partition with one queue, which [`PRODUCER`] has open.
    pub(super) fn new(settings: Settings, limits: StoreLimits) -> Self {
        Self::start(settings, limits, false)
    }

    /// The same as a leader in a cluster.
    pub(super) fn replicated(settings: Settings) -> Self {
        Self::start(settings, LIMITS, true)
    }

    fn start(settings: Settings, limits: StoreLimits, is_replicated: bool) -> Self {
        let now = Timestamp(1 << 60);
        let mut rig = Self {
            dispatcher: dispatcher(Store::new(limits), 0, now, is_replicated),
            limits,
            is_replicated,
            now,
            log: Vec::new(),
            durable: None,
            committed: None,
            declaration: None,
            acks: Vec::new(),
            pushes: Vec::new(),
            receipts: Vec::new(),
            refusals: Vec::new(),
            claims: BTreeMap::new(),
            answer: None,
            notices: Vec::new(),
            loads: 0,
            closes: 0,
            stalled: None,
            redeliveries: None,
        };
        rig.change_settings(settings);
        rig.watch();
        rig.ask(PRODUCER, ClientRequest::Resolve { handle: 0, uri: Box::new("bmq://d/q".parse().unwrap()) });
        rig.open(PRODUCER, Roles { writer: true, ..Roles::default() });
        rig
    }

    pub(super) fn change_settings(&mut self, settings: Settings) {
        let revision = self.dispatcher.store().domains.values().next().map_or(0, |share| share.domain.revision);
        let file = DomainFile::Definition(Box::new(settings));
        self.ask_catalog(CatalogQuery::Apply { name: "d".to_owned(), revision, is_dry_run: false, file });
    }

    /// What `queue describe` says is in the way.
    pub(super) fn findings(&mut self) -> String {
        self.ask(u64::MAX, ClientRequest::Query(Box::new(Query::Describe { queue: QueueId(1) })));
        let Some(QueryAnswer::Queue(queue)) = self.answer.take() else { panic!("the queue is not described") };
        queue.findings.join("\n")
    }

    /// The store that a recovery would build from the entries after `skipped`, on top of `store`.
    pub(super) fn replay(&self, mut store: Store, skipped: usize) -> Store {
        for entry in &self.log[skipped..] {
            store.apply(&entry.data, entry.time, place_of(entry)).unwrap();
        }
        store
    }

    /// Loses all but the first `kept` entries, and starts again.
    pub(super) fn crash(&mut self, kept: usize) {
        self.log.truncate(kept);
        self.restart_with(self.replay(Store::new(self.limits), 0));
    }

    /// Starts again from a store that matches the log.
    pub(super) fn restart_with(&mut self, store: Store) {
        self.now = self.now + Duration::from_millis(1);
        self.dispatcher = dispatcher(store, self.log.len(), self.now, self.is_replicated);
        (self.durable, self.committed) = (None, None);
        self.watch();
        self.open(PRODUCER, Roles { writer: true, ..Roles::default() });
    }

    /// Starts a term as a partition does, with an empty entry, on a machine whose wall clock is far behind the log.
    pub(super) fn restart_in_the_past(&mut self) {
        let last = self.log.last().unwrap();
        self.log.push(Entry { index: LogIndex(last.index.0 + 1), data: Bytes::new(), ..*last });
        self.now = Timestamp(0);
        self.crash(self.log.len());
    }

    pub(super) fn wait(&mut self, duration: Duration) {
        self.now = self.now + duration;
        self.dispatcher.set_time(self.now);
        self.settle();
    }

    /// Lets time pass, with turns only when the dispatcher asks for them. Returns how often it did.
    pub(super) fn idle(&mut self, duration: Duration) -> usize {
        let (end, mut wake_ups) = (self.now + duration, 0);
        while self.dispatcher.deadline() <= end {
            self.wait(self.dispatcher.deadline().since(self.now));
            wake_ups += 1;
        }
        self.now = end;
        self.dispatcher.set_time(end);
        wake_ups
    }

    /// Makes another queue, which [`PRODUCER`] has open in place of the last.
    pub(super) fn add_queue(&mut self, name: &str) {
        self.ask(PRODUCER, ClientRequest::Detach { orderly: true });
        let uri = Box::new(format!("bmq://d/{name}").parse().unwrap());
        self.ask(PRODUCER, ClientRequest::Resolve { handle: 0, uri });
        self.open(PRODUCER, Roles { writer: true, ..Roles::default() });
    }

    pub(super) fn ask(&mut self, client: u64, request: ClientRequest) {
        self.hand_in(client, request);
        self.settle();
    }

    /// Leaves the turns to the caller.
    pub(super) fn hand_in(&mut self, client: u64, request: ClientRequest) {
        self.dispatcher.handle(
            Request::Client(ClientId { generation: Generation(0), shard: ShardId(0), number: client }, request),
            Ok(()),
        );
    }

    pub(super) fn attach(&mut self, client: u64) {
        let mut roles = Self::reader();
        roles.reader.iter_mut().for_each(|reader| reader.key_claim = self.claims.get(&client).copied());
        self.open(client, roles);
    }

    pub(super) fn reader() -> Roles {
        let reader = Reader {
            sub_id: 0,
            app: DEFAULT_APP_ID.to_owned(),
            is_exclusive: false,
            key_claim: None,
            values_held: Default::default(),
            feed: None,
        };
        Roles { reader: Some(reader), ..Roles::default() }
    }

    pub(super) fn configure(&mut self, client: u64, subscriptions: Vec<Subscription>) {
        self.ask(client, ClientRequest::Configure { handle: 0, sub_id: 0, subscriptions });
    }

    pub(super) fn post(&mut self, messages: impl IntoIterator<Item = (Guid, i64)>) {
        self.ask(PRODUCER, put(messages));
    }

    /// Confirms by position, or by GUID as a stock SDK does.
    pub(super) fn confirm(&mut self, client: u64, got: &Got, by_position: bool) {
        let mut writer = EventWriter::new();
        writer.confirm(&Confirm {
            queue_id: 0,
            guid: got.guid,
            sub_id: 0,
            position: by_position.then(|| got.stamp.position()),
        });
        self.ask(client, ClientRequest::Confirm(body(&writer.take())));
    }

    pub(super) fn reject(&mut self, client: u64, got: &Got) {
        let mut writer = EventWriter::new();
        writer.reject(&Confirm { queue_id: 0, guid: got.guid, sub_id: 0, position: Some(got.stamp.position()) });
        self.ask(client, ClientRequest::Reject(body(&writer.take())));
    }

    pub(super) fn take_sequences(&mut self) -> Vec<u64> {
        self.pushes.drain(..).map(|got| got.stamp.sequence).collect()
    }

    /// Turns until nothing more happens at this time.
    pub(super) fn settle(&mut self) {
        while self.turn() {}
    }

    /// Returns whether another turn may have something to do.
    pub(super) fn turn(&mut self) -> bool {
        while let Some(entry) = self.dispatcher.take_entry(true) {
            self.dispatcher.appended(&entry, place_of(&entry));
            self.log.push(entry);
        }
        let appended = LogIndex(self.log.len() as u64);
        let (durable, committed) = (self.durable.unwrap_or(appended), self.committed.unwrap_or(appended));
        self.dispatcher.advance(Watermarks { appended, durable, committed });
        self.dispatcher.deliver();
        let outputs: Vec<_> = std::iter::from_fn(|| self.dispatcher.poll_output()).collect();
        let has_more =
            !outputs.is_empty() || self.dispatcher.deadline() <= self.now || self.dispatcher.untaken_bytes() > 0;
        outputs.into_iter().for_each(|output| self.carry_out(output));
        has_more
    }

    fn ask_catalog(&mut self, query: CatalogQuery) {
        self.ask(u64::MAX, ClientRequest::Query(Box::new(Query::Catalog(query))));
    }

    fn watch(&mut self) {
        self.ask_catalog(CatalogQuery::Watch { node: NodeId(1), users_revision: None });
    }

    pub(super) fn open(&mut self, client: u64, roles: Roles) {
        let profile = Profile { features: Features::ALL, producer: PRODUCER_ID, ..Profile::default() };
        let declaration = self.declaration.clone().unwrap();
        self.ask(client, ClientRequest::Open { handle: 0, declaration, profile, roles: Box::new(roles) });
    }

    fn carry_out(&mut self, output: Output) {
        match output {
            Output::Reply(client, reply) => self.take_reply(client, reply),
            Output::Send(_, request @ PartitionRequest::Redeliver(_)) if self.redeliveries.is_some() => {
                self.redeliveries.get_or_insert_default().push(request);
            }
            Output::Send(_, request) => self.dispatcher.handle(Request::Partition(request), Ok(())),
            Output::Load(address) => {
                self.loads += 1;
                let (entry, offset) =
                    (&self.log[(address.place.0 >> 32) as usize - 1], address.place.0 as u32 as usize);
                self.dispatcher.loaded(address, entry.data.slice(offset..offset + address.length as usize)).unwrap();
            }
            Output::Notice(notice) => self.notices.push(notice),
            Output::DomainWanted(_) => {}
        }
    }

    fn take_reply(&mut self, client: ClientId, reply: Reply) {
        match reply {
            Reply::Resolved { outcome, .. } => self.declaration = Some(outcome.unwrap()),
            Reply::Opened { outcome, .. } => drop(outcome.unwrap()),
            Reply::Configured { outcome: Err(status), .. } => self.refusals.push(status.message),
            Reply::KeyClaim { claim, .. } => drop(self.claims.insert(client.number, claim)),
            Reply::Answer(answer) => self.answer = answer.ok(),
            Reply::Closed { .. } => self.closes += 1,
            Reply::Acked { batch: count, refusals } => {
                let status = |position| refusals.cause_at(position).map_or(AckStatus::Success, AckCause::status);
                self.acks.extend((0..count as usize).map(status));
            }
            Reply::Receipts(receipts) => self.receipts.extend(receipts),
            Reply::Pushes(events) => {
                let mut rest = &events[..];
                while let Some(event) = frame(rest).unwrap() {
                    let pushes = if event.event_type == EventType::Push { event.body(rest) } else { &[] };
                    for push in PushIter::new(pushes).map(Result::unwrap) {
                        let (subscription, stamp) =
                            (push.subscription_ids.clone().next().unwrap(), push.stamp.unwrap());
                        self.pushes.push(Got { client: client.number, subscription, guid: push.guid, stamp });
                    }
                    rest = &rest[event.length..];
                }
                if self.stalled != Some(client.number) {
                    self.dispatcher.handle(Request::Client(client, ClientRequest::Credit(events.len())), Ok(()));
                }
            }
            _ => {}
        }
    }
}
