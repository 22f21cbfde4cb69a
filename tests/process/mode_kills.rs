//! Each delivery mode, with producer, broker and consumer killed at each step; and the examples, killed at random.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tickspool_tests::{Broker, Domain, QUEUE, Setup, drain, examples, let_pass, run, tickspool, wait_for, wait_until};

/// Gets `kill -9` when it is dropped.
pub(crate) struct Process(pub(crate) Child);

impl Process {
    pub(crate) fn start(command: &mut Command) -> Self {
        Self(command.stdin(Stdio::piped()).spawn().unwrap())
    }

    fn write(&mut self, text: &str) {
        self.0.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    /// Ends its input, and waits for its success.
    fn finish(&mut self) {
        self.0.stdin = None;
        assert!(wait_for("a process to end", || self.0.try_wait().unwrap()).success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Unbuffered, so that nothing is lost between calls.
pub(crate) fn read_line(output: &mut impl Read) -> String {
    BufReader::with_capacity(1, output).lines().next().expect("the process has ended").unwrap()
}

struct Scene {
    mode: &'static str,
    producer: Process,
    consumer: Process,
    broker: Broker,
    posted: u64,
}

impl Scene {
    fn new(mode: &'static str) -> Self {
        let broker = Broker::with(Domain::priority());
        Self { mode, producer: Self::producer(&broker), consumer: Self::consumer(mode, &broker), broker, posted: 0 }
    }

    fn producer(broker: &Broker) -> Process {
        let address = broker.client_address();
        Process::start(
            tickspool().args(["post", QUEUE, "--producer", "feed", "--broker", &address]).stderr(Stdio::null()),
        )
    }

    fn consumer(mode: &str, broker: &Broker) -> Process {
        let mut command = Command::new(examples()["hello"].with_file_name("stepping-consumer"));
        command.args([mode, &broker.client_address(), QUEUE]).arg(broker.path("")).stdout(Stdio::piped());
        let mut consumer = Process::start(&mut command);
        assert_eq!(read_line(consumer.0.stdout.as_mut().unwrap()), "waiting");
        consumer
    }

    fn post(&mut self, numbers: Range<u64>) {
        self.posted = numbers.end;
        self.producer.write(&String::from_iter(numbers.map(|number| format!("{number}\n"))));
    }

    fn step(&mut self) -> String {
        self.consumer.write("\n");
        read_line(self.consumer.0.stdout.as_mut().unwrap())
    }

    fn effects(&self) -> Vec<u64> {
        let text = fs::read_to_string(self.broker.path("effects")).unwrap_or_default();
        text.lines().map(|line| line.parse().unwrap()).collect()
    }

    /// Kills each party after each of the consumer's `steps`, with posts under way. Returns how many there were, and
    /// their effects once those are `complete`.
    fn play(mut self, steps: &[&str], complete: fn(u64, &[u64]) -> bool) -> (u64, Vec<u64>) {
        for &step in steps {
            for victim in ["producer", "broker", "consumer"] {
                self.post(self.posted..self.posted + 10);
                // The step "waiting" comes without a message too, and is wanted just after a confirm.
                let mut has_received = false;
                wait_until(step, || {
                    let taken = self.step();
                    has_received |= taken == "received";
                    taken == step && (has_received || step != "waiting")
                });
                self.post(self.posted..self.posted + 10);
                match victim {
                    "producer" => {
                        self.producer.0.kill().unwrap();
                        self.producer = Self::producer(&self.broker);
                        self.post(0..self.posted);
                        // Before it has connected, a broker that is down would end it.
                        self.post(self.posted..self.posted + 1);
                        self.run_until(|posted, effects| effects.contains(&(posted - 1)));
                    }
                    "broker" => self.broker.crash_and_restart(),
                    _ => {
                        self.consumer.0.kill().unwrap();
                        self.consumer = Self::consumer(self.mode, &self.broker);
                    }
                }
            }
        }
        self.post(self.posted..self.posted + 1);
        self.producer.finish();
        self.run_until(complete);
        self.consumer.finish();
        (self.posted, self.effects())
    }

    fn run_until(&mut self, holds: fn(u64, &[u64]) -> bool) {
        wait_until("the effects", || {
            while self.step() != "waiting" {}
            holds(self.posted, &self.effects())
        });
    }
}

fn distinct(effects: &[u64]) -> u64 {
    BTreeSet::from_iter(effects).len() as u64
}

fn has_last(posted: u64, effects: &[u64]) -> bool {
    effects.contains(&(posted - 1))
}

#[test]
fn at_most_once_repeats_nothing_and_loses_only_the_message_in_hand() {
    let (posted, effects) = Scene::new("at-most-once").play(&["received", "processed", "waiting"], has_last);
    assert_eq!(distinct(&effects), effects.len() as u64, "{effects:?}");
    // One kill of the consumer finds a message in hand, and each of the broker's may find a confirm under way.
    assert!((1..=4).contains(&(posted - distinct(&effects))), "{effects:?}");
}

#[test]
fn at_least_once_loses_nothing() {
    for mode in ["at-least-once", "duplicates-allowed"] {
        let steps = ["received", "processed", "waiting"];
        let (posted, effects) = Scene::new(mode).play(&steps, |posted, effects| distinct(effects) == posted);
        assert!(effects.len() as u64 > posted, "{mode}: no kill fell between an effect and its confirm");
    }
}

#[test]
fn exactly_once_has_each_effect_once_and_in_order() {
    let (posted, effects) =
        Scene::new("exactly-once").play(&["received", "recorded", "committed", "waiting"], has_last);
    assert_eq!(effects, Vec::from_iter(0..posted));
}

#[test]
fn a_checkpointed_state_has_each_message_once_and_in_order() {
    let steps = ["received", "processed", "recorded", "committed", "waiting"];
    let (posted, effects) = Scene::new("checkpointed").play(&steps, has_last);
    assert_eq!(effects, Vec::from_iter(0..posted));
}

const SYMBOLS: [&str; 3] = ["AZN.L", "BP.L", "VOD.L"];
const ROUNDS: u64 = 30;
const TRADES_PER_ROUND: u64 = 1500;

/// The symbol, the shares and the price in pence.
fn trade(number: u64) -> (&'static str, u64, u64) {
    (SYMBOLS[(number * number / 7 % 3) as usize], 1 + number * 37 % 900, 10_000 + number * 7919 % 997)
}

/// What an example prints once it has had every trade. With `kills`, it dies in each round, and the broker in some.
fn run_example(name: &str, uri: &str, kills: bool) -> String {
    let mut broker = Setup::default().start();
    let (address, file) = (broker.client_address(), broker.path("saved"));
    let example = || {
        let mut command = Command::new(&examples()[name]);
        command.arg(&address).arg(&file);
        command
    };
    for round in 0..ROUNDS {
        let trades = (round * TRADES_PER_ROUND..).take(TRADES_PER_ROUND as usize).map(trade);
        let lines: String =
            trades.map(|(symbol, shares, pence)| format!("{symbol} {shares} @ {}\n", pence as f64 / 100.0)).collect();
        assert!(run(tickspool().args(["post", uri, "--broker", &address]), lines.as_bytes()).status.success());
        if kills {
            let mut process = Process::start(example().stderr(Stdio::piped()));
            let progress = read_line(process.0.stderr.as_mut().unwrap());
            assert!(progress.contains(" trades") && !progress.contains("Error"), "{progress}");
            // The age at which it dies, from just after its first batch to past its first checkpoint.
            let_pass(Duration::from_millis(round * round * 7 % 60));
            if round % 5 == 4 {
                broker.crash_and_restart();
            }
        }
    }
    let output = run(example().arg((ROUNDS * TRADES_PER_ROUND).to_string()), b"");
    assert!(output.status.success(), "{output:?}");
    assert!(drain(&broker, uri).is_empty());
    String::from_utf8(output.stdout).unwrap()
}

/// Each symbol's shares, and their value in pence.
fn totals() -> [(&'static str, u64, u64); 3] {
    SYMBOLS.map(|symbol| {
        let trades = (0..ROUNDS * TRADES_PER_ROUND).map(trade).filter(|trade| trade.0 == symbol);
        trades.fold((symbol, 0, 0), |total, (_, shares, pence)| (symbol, total.1 + shares, total.2 + shares * pence))
    })
}

#[test]
fn the_vwap_after_thirty_kills_equals_that_of_a_clean_run() {
    let [clean, killed] = [false, true].map(|kills| run_example("vwap", "bmq://local.priority/tape", kills));
    assert_eq!(killed, clean);
    assert_eq!(clean.lines().count(), SYMBOLS.len());
    for (line, (symbol, shares, pence)) in clean.lines().zip(totals()) {
        let price: f64 = line.strip_prefix(&format!("{symbol} {shares} @ ")).expect(line).parse().unwrap();
        assert!((price - pence as f64 / shares as f64 / 100.0).abs() < 1e-6, "{line}");
    }
}

#[test]
fn sqlite_books_each_trade_once_through_thirty_kills() {
    let expected = totals().map(|(symbol, shares, _)| format!("{symbol} {shares}\n")).concat();
    assert_eq!(run_example("sqlite", "bmq://local.priority/bookings", true), expected);
}

tickspool_tests::repeat_over_ipc!(
    at_most_once_repeats_nothing_and_loses_only_the_message_in_hand,
    at_least_once_loses_nothing,
    exactly_once_has_each_effect_once_and_in_order,
    a_checkpointed_state_has_each_message_once_and_in_order,
);
