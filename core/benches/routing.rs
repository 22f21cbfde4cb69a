//! Nanoseconds to filter one 128-byte message, and to route it from PUT to CONFIRM: `cargo bench -p tickspool-core`.
//!
//! The dispatcher is the real one. There is no socket, and the log is durable as soon as it is appended to.

#![expect(clippy::disallowed_methods, reason = "a benchmark reads the clock")]

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tickspool_core::query::{CatalogQuery, Query};
use tickspool_core::*;
use tickspool_wire::control::DEFAULT_APP_ID;
use tickspool_wire::{
    Confirm, Decimal, EventWriter, Features, Format, Guid, Properties, PropertyStyle, PushIter, Put, Value, frame,
    write_properties,
};

const BATCH: usize = 500;
const ROUNDS: usize = 2000;
const PRODUCER: [u8; 6] = [1; 6];
const QUOTE: Format = Format { style: PropertyStyle::New, ..Format::PLAIN };
const FILTER: &str = r#"symbol == "VOD.L" && size >= 100"#;

/// A partition with one queue, and one client that posts to it and reads it with a consumer for each expression.
struct Partition {
    dispatcher: Dispatcher,
    declaration: Option<Arc<Declaration>>,
    pushes: Vec<Bytes>,
}

fn body(event: &Bytes) -> Bytes {
    event.slice(frame(event).ok().flatten().expect("a whole event").header_length..)
}

impl Partition {
    fn new(domain: &'static str, expressions: &[String]) -> Self {
        let config = DispatchConfig {
            partition: PartitionId::CATALOG,
            partition_count: 1,
            is_replicated: false,
            queue_keepalive: Duration::from_secs(60),
            entry_bytes_target: 256 << 10,
            last_values_bytes_max: 1 << 30,
        };
        let store = Store::new(StoreLimits { cache_bytes_max: 128 << 20, history_bytes_max: 32 << 20 });
        let dispatcher = Dispatcher::new(config, store, LogIndex(0), Timestamp(1 << 60));
        let mut partition = Self { dispatcher, declaration: None, pushes: Vec::new() };

        let file = DomainFile::Definition(Box::new(built_in_domain(domain).expect("it is built in")));
        let apply = CatalogQuery::Apply { name: "d".to_owned(), revision: 0, file, is_dry_run: false };
        for query in [apply, CatalogQuery::Watch { node: NodeId(1), users_revision: None }] {
            partition.ask(ClientRequest::Query(Box::new(Query::Catalog(query))));
        }
        partition.ask(ClientRequest::Resolve { handle: 0, uri: Box::new("bmq://d/q".parse().expect("a URI")) });
        let declaration = partition.declaration.take().expect("the queue is made");
        for (handle, expression) in (0..).zip(expressions) {
            let profile = Profile { features: Features::ALL, producer: PRODUCER, ..Profile::default() };
            let reader = Some(Reader {
                sub_id: 0,
                app: DEFAULT_APP_ID.to_owned(),
                is_exclusive: false,
                key_claim: None,
                values_held: Default::default(),
                feed: None,
            });
            let roles = Box::new(Roles { writer: handle == 0, reader, ..Roles::default() });
            partition.ask(ClientRequest::Open { handle, declaration: declaration.clone(), profile, roles });
            let expression = Expression::compile(expression).expect("a valid expression");
            let window = Usage { messages: u64::MAX, bytes: u64::MAX };
            let subscriptions = vec![Subscription { id: 1, expression, priority: 0, window }];
            partition.ask(ClientRequest::Configure { handle, sub_id: 0, subscriptions });
        }
        partition
    }

    /// Returns how long it took until nothing more was due.
    fn ask(&mut self, request: ClientRequest) -> Duration {
        let (start, client) = (Instant::now(), ClientId { generation: Generation(0), shard: ShardId(0), number: 1 });
        let mut requests = vec![Request::Client(client, request)];
        while let Some(request) = requests.pop() {
            self.dispatcher.handle(request, Ok(()));
            while let Some(entry) = self.dispatcher.take_entry(true) {
                self.dispatcher.appended(&entry, Place(entry.index.0 << 32));
                self.dispatcher.advance(Watermarks {
                    appended: entry.index,
                    durable: entry.index,
                    committed: entry.index,
                });
            }
            self.dispatcher.deliver();
            while let Some(output) = self.dispatcher.poll_output() {
                match output {
                    Output::Send(_, request) => requests.push(Request::Partition(request)),
                    Output::Reply(_, Reply::Resolved { outcome, .. }) => self.declaration = outcome.ok(),
                    Output::Reply(_, Reply::Pushes(events)) => {
                        requests.push(Request::Client(client, ClientRequest::Credit(events.len())));
                        self.pushes.push(events);
                    }
                    _ => {}
                }
            }
        }
        start.elapsed()
    }
}

/// The best of many batches, which leaves out the time taken by other processes.
fn best(batch: impl FnMut(usize) -> Duration) -> f64 {
    (0..ROUNDS).map(batch).min().unwrap_or_default().as_nanos() as f64 / BATCH as f64
}

/// Routes messages that have each of `contents` in turn.
fn route(domain: &'static str, expressions: &[String], format: Format, contents: &[Vec<u8>]) -> f64 {
    let (mut partition, mut writer) = (Partition::new(domain, expressions), EventWriter::new());
    best(|round| {
        for tick in round * BATCH..(round + 1) * BATCH {
            let guid = Guid::from_parts(0, tick as u64 + 1, PRODUCER);
            writer.put(&Put::new(0, guid, format, &contents[tick % contents.len()]));
        }
        let batch =
            PutBatch { handle: 0, number: 0, messages: body(&writer.take()), first_tick: None, producer: *b"client" };
        let posting = partition.ask(ClientRequest::Put(batch));
        let pushes = body(&partition.pushes.pop().expect("the batch is pushed"));
        assert_eq!(PushIter::new(&pushes).count(), BATCH);
        if domain == "local.broadcast" {
            return posting;
        }
        for push in PushIter::new(&pushes).flatten() {
            let position = push.stamp.map(|stamp| stamp.position());
            writer.confirm(&Confirm { queue_id: push.queue_id, guid: push.guid, sub_id: 0, position });
        }
        posting + partition.ask(ClientRequest::Confirm(body(&writer.take())))
    })
}

fn symbol(number: usize) -> String {
    format!("S{number:04}.L")
}

fn quote(symbol: &str, price: Option<Decimal>) -> Vec<u8> {
    let price = price.map(|price| ("px", price.into()));
    let properties = price.into_iter().chain([("size", Value::Int64(300)), ("symbol", symbol.into())]);
    let mut data = Vec::new();
    write_properties(&mut data, QUOTE.style, properties).expect("valid properties");
    data.extend([7; 128]);
    data
}

/// Evaluates an expression on each of `quotes` in turn, all of which match it.
fn filter(expression: &str, quotes: &[Vec<u8>]) -> f64 {
    let expression = Expression::compile(expression).expect("a valid expression");
    let mut quotes = quotes.iter().cycle();
    best(|_| {
        let start = Instant::now();
        for quote in quotes.by_ref().take(BATCH) {
            assert!(Properties::parse(black_box(quote), QUOTE.style).is_ok_and(|it| expression.matches(&it)));
        }
        start.elapsed()
    })
}

fn main() {
    let (plain, vodafone) = ([vec![7; 128]], [quote("VOD.L", None)]);
    let quotes = Vec::from_iter((0..5000).map(|number| quote(&symbol(number), None)));
    let watch_list = |count: usize| {
        let symbols = Vec::from_iter((0..count).map(|number| format!("{:?}", symbol(number))));
        filter(&format!("symbol in ({})", symbols.join(", ")), &quotes[..count])
    };
    let consumers = |count: usize| {
        let expressions = Vec::from_iter((0..count).map(|number| format!("symbol == {:?}", symbol(number))));
        route("local.priority", &expressions, QUOTE, &quotes[..count])
    };
    for (name, nanos) in [
        ("filter on two properties", filter(FILTER, &vodafone)),
        ("filter on a decimal", filter("px > 99.5", &[quote("VOD.L", Some(Decimal::new(10125, 2)))])),
        ("filter, list of 1", watch_list(1)),
        ("filter, list of 5,000", watch_list(5000)),
        ("route, priority", route("local.priority", &[String::new()], Format::PLAIN, &plain)),
        ("route, priority, filtered", route("local.priority", &[FILTER.into()], QUOTE, &vodafone)),
        ("route, 10 consumers", consumers(10)),
        ("route, 1,000 consumers", consumers(1000)),
        ("route, broadcast", route("local.broadcast", &[String::new()], Format::PLAIN, &plain)),
    ] {
        println!("{name:<28}{nanos:5.1} ns");
    }
}
