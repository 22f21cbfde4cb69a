//! What each delivery mode promises apart from crashes, and what it refuses.

use std::fmt::Debug;
use std::fs;
use std::path::Path;
use std::process::Output;
use std::time::Duration;

use tickspool_client::modes::{
    AtLeastOnce, AtMostOnce, Checkpointed, ExactlyOnce, FileLog, Job, Log, LogError, LogFault, MicroBatch, Mode,
    OutputFile, Source,
};
use tickspool_client::{AckCause, Client, Error, Message, Post, Progress, QueueOptions, Subscription};
use tickspool_tests::{Broker, Domain, PATIENCE, QUEUE, Setup, drain, let_pass, run, tickspool, wait_until};

use crate::assert_mentions;

const HOUR: Duration = Duration::from_secs(3600);

fn post(broker: &Broker, texts: &[&str]) {
    let mut client = broker.client();
    let queue = client.open(QUEUE, QueueOptions::writer()).unwrap();
    for text in texts {
        client.send(queue, text).unwrap();
    }
    client.close().unwrap();
}

fn text(messages: &[Message]) -> String {
    messages.iter().map(|message| str::from_utf8(message.payload()).unwrap()).collect()
}

fn rest(broker: &Broker) -> String {
    String::from_utf8(drain(broker, QUEUE).concat()).unwrap()
}

/// The fault, from an error that names the file `progress`.
#[track_caller]
fn fault<T: Debug>(outcome: Result<T, Error>) -> LogFault {
    match outcome {
        Err(Error::Log { name, fault, .. }) if name.ends_with("/progress\"") => fault,
        other => panic!("{other:?}"),
    }
}

fn log(broker: &Broker) -> FileLog {
    FileLog::open(broker.path("progress")).unwrap()
}

fn stream(broker: &Broker, source: impl Into<Source>, job: Job) -> Result<Checkpointed<Vec<String>>, Error> {
    Checkpointed::open(broker.config(), source, job, log(broker))
}

fn list(state: &mut Vec<String>, batch: MicroBatch<'_>) -> Result<(), Error> {
    state.push(format!("{}:{}", batch.number, text(batch.messages)));
    Ok(())
}

#[test]
fn at_most_once_drops_a_prefetched_copy_that_another_consumer_has_taken() {
    let broker = Broker::with(Domain::priority().set("confirmTimeoutMs", 100));
    post(&broker, &["a", "b"]);
    let mut slow = AtMostOnce::open(broker.config(), QUEUE).unwrap();
    assert_eq!(text(slow.receive(PATIENCE).unwrap().as_slice()), "a");
    let preferred = Source::new(QUEUE).subscribe(Subscription::all().priority(1));
    let mut other = AtMostOnce::open(broker.config(), preferred).unwrap();
    assert_eq!(text(&other.receive_batch(10, PATIENCE).unwrap()), "b");
    other.close().unwrap();

    post(&broker, &["c", "d"]);
    assert_eq!(text(slow.receive(PATIENCE).unwrap().as_slice()), "c");
    slow.close().unwrap();
    assert_eq!(rest(&broker), "d");
}

#[test]
fn at_most_once_also_reads_broadcast_and_in_memory_queues() {
    for domain in [Domain::broadcast(), Domain::priority().in_memory()] {
        let broker = Broker::with(domain);
        let mut consumer = AtMostOnce::open(broker.config(), QUEUE).unwrap();
        post(&broker, &["a"]);
        assert_eq!(text(consumer.receive(PATIENCE).unwrap().as_slice()), "a");
    }
}

#[test]
fn a_failed_handler_confirms_nothing_and_lazy_confirms_never_stall_the_window() {
    let broker = Broker::with(Domain::priority().set("redeliveryDelayMs", 0));
    post(&broker, &["a", "b", "c", "d", "e", "f"]);
    let source = Source::new(QUEUE).subscribe(Subscription::all().max_unconfirmed_messages(4));
    let mut consumer = AtLeastOnce::with_duplicates_allowed(broker.config(), source, 1000, HOUR).unwrap();
    assert_eq!(consumer.handle(PATIENCE, |_| Err(Error::Busy)), Err(Error::Busy));
    let mut handled = Vec::new();
    while handled.len() < 5 {
        let keep = |message: &Message| {
            handled.push(message.clone());
            Ok::<_, Error>(())
        };
        assert_eq!(consumer.handle(PATIENCE, keep), Ok(true));
    }
    consumer.close().unwrap();
    assert_eq!((text(&handled).as_str(), handled[3].failed_attempts()), ("bcdae", Some(1)));
    assert_eq!(rest(&broker), "f");
}

#[test]
fn a_batch_that_is_not_acknowledged_has_no_effect_and_comes_again() {
    let broker = Broker::with(Domain::priority());
    post(&broker, &["a", "b"]);
    let path = broker.path("out");
    let mut consumer = ExactlyOnce::open(broker.config(), QUEUE, OutputFile::open(&path).unwrap()).unwrap();
    for acknowledges in [false, true] {
        let mut batch = consumer.receive(1, PATIENCE).unwrap().unwrap();
        batch.transaction.append(batch.messages[0].payload());
        if acknowledges {
            batch.acknowledge().unwrap();
        }
    }
    assert_eq!((consumer.settle(PATIENCE), consumer.total()), (Ok(true), 1));
    consumer.close().unwrap();
    assert_eq!((fs::read_to_string(path).unwrap(), rest(&broker)), ("a".into(), "b".into()));
}

/// A log whose commits take effect and then report a failure.
#[derive(Debug)]
struct Doubtful(FileLog);

impl Log for Doubtful {
    type Transaction<'a> = &'a mut FileLog;

    fn name(&self) -> String {
        self.0.name()
    }

    fn load(&mut self) -> Result<Option<Vec<u8>>, LogError> {
        self.0.load()
    }

    fn begin(&mut self) -> Result<&mut FileLog, LogError> {
        self.0.begin()
    }

    fn commit(log: &mut FileLog, record: &[u8]) -> Result<(), LogError> {
        FileLog::commit(log, record).and(Err("no answer".into()))
    }
}

#[test]
fn after_a_failed_commit_only_the_log_says_what_comes_next() {
    let broker = Broker::with(Domain::priority());
    post(&broker, &["a", "b"]);
    let mut consumer = ExactlyOnce::open(broker.config(), QUEUE, Doubtful(log(&broker))).unwrap();
    let batch = consumer.receive(1, PATIENCE).unwrap().unwrap();
    assert_eq!(fault(batch.acknowledge()), LogFault::Failed("no answer".into()));
    assert_eq!(fault(consumer.receive(1, PATIENCE)), LogFault::Interrupted);
    drop(consumer);
    let mut consumer = ExactlyOnce::open(broker.config(), QUEUE, log(&broker)).unwrap();
    assert_eq!(text(consumer.receive(10, PATIENCE).unwrap().unwrap().messages), "b");
}

#[test]
fn an_unfinished_batch_is_saved_whole_and_completed_first() {
    let broker = Broker::with(Domain::priority());
    post(&broker, &["a", "b", "third"]);
    // With this window, each message is confirmed by a checkpoint before the next can come.
    let source = || Source::new(QUEUE).subscribe(Subscription::all().max_unconfirmed_messages(1));
    let mut first = stream(&broker, source(), Job::new("list").batch_interval(HOUR).batch_messages_max(2)).unwrap();
    assert_eq!(first.process(PATIENCE, list), Ok(true));
    wait_until("a checkpoint that holds the third message", || {
        assert_eq!(first.process(Duration::from_millis(5), list), Ok(false));
        let saved = fs::read(broker.path("progress")).unwrap();
        saved.windows(5).any(|bytes| bytes == b"third")
    });
    first.close().unwrap();
    assert_eq!(rest(&broker), "");

    post(&broker, &["d", "e", "f"]);
    // The size of a batch comes from the checkpoint.
    let mut second = stream(&broker, source(), Job::new("list")).unwrap();
    assert_eq!([(); 2].map(|()| second.process(PATIENCE, list)), [Ok(true), Ok(true)]);
    assert_eq!(second.state(), &["0:ab", "1:third", "2:de"]);

    post(&broker, &["g"]);
    assert_eq!(second.process(PATIENCE, |state, batch| list(state, batch).and(Err(Error::Busy))), Err(Error::Busy));
    assert_eq!(fault(second.close()), LogFault::Interrupted);
    assert!(stream(&broker, source(), Job::new("list")).unwrap().state().iter().all(|batch| !batch.starts_with('3')));
}

#[test]
fn a_checkpoint_that_does_not_fit_is_an_error_that_names_it() {
    let broker = Broker::with(Domain::priority());
    post(&broker, &["a"]);
    let (job, path) = (|| Job::new("list"), broker.path("progress"));
    let mut first = stream(&broker, QUEUE, job()).unwrap();
    assert_eq!(first.process(PATIENCE, list), Ok(true));
    assert_eq!(fault(FileLog::open(&path)), LogFault::InUse);
    first.close().unwrap();

    let other_steps = LogFault::OtherSteps("list".into());
    assert_eq!(fault(stream(&broker, "bmq://test/other", job())), LogFault::OtherQueue(QUEUE.into()));
    assert_eq!(fault(stream(&broker, QUEUE, Job::new("list/2"))), other_steps);
    assert_eq!(fault(stream(&broker, Source::new(QUEUE).subscribe(Subscription::matching("x")), job())), other_steps);
    assert_eq!(fault(ExactlyOnce::open(broker.config(), QUEUE, log(&broker))), other_steps);
    assert_eq!(fault(Checkpointed::<u8>::open(broker.config(), QUEUE, job(), log(&broker))), LogFault::OtherState);

    let whole = fs::read(&path).unwrap();
    for index in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[index] ^= 1 << (index % 8);
        for damaged in [&flipped, &whole[..index]] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(fault(stream(&broker, QUEUE, job())), LogFault::Damaged);
        }
    }
    // A crash in mid-write leaves a part of the next checkpoint beside the last.
    fs::write(&path, &whole).and_then(|()| fs::write(path.with_extension("new"), &whole[..9])).unwrap();
    assert_eq!(stream(&broker, QUEUE, job()).unwrap().state(), &["0:a"]);
}

fn consume_exactly_once(broker: &Broker, output: &Path, count: u32) -> Output {
    let mut command = tickspool();
    command.args(["consume", "bmq://test/lines", "--exactly-once", "--broker", &broker.client_address()]);
    run(command.args(["--count", &count.to_string(), "--output"]).arg(output), b"")
}

#[test]
fn a_mode_that_keeps_a_log_goes_on_after_any_idle_time_and_still_notices_lost_data() {
    // A queue is kept in any case while it remembers GUIDs.
    let mut broker =
        Setup::with(Domain::priority().set("deduplicationTimeMs", 100)).flag("--queue-keepalive", "1s").start();
    let output = broker.path("lines.txt");
    for (night, text) in [(1, "a"), (2, "b"), (3, "c")] {
        post(&broker, &[text]);
        let mut batches = stream(&broker, QUEUE, Job::new("list")).unwrap();
        assert_eq!(batches.process(PATIENCE, list), Ok(true));
        batches.close().unwrap();
        broker.producer("bmq://test/lines").post(text);
        let ended = consume_exactly_once(&broker, &output, night);
        assert!(ended.status.success(), "{ended:?}");

        if night == 2 {
            broker.crash_and_restart();
        }
        if night < 3 {
            // Once a queue that fell idle later has been collected, these two have had their turn.
            let bystander = format!("bmq://test/bystander-{night}");
            broker.producer(&bystander).close();
            wait_until("a collection", || {
                broker.log().lines().any(|line| line.contains("QUEUE_COLLECTED") && line.contains(&bystander))
            });
        }
    }
    assert_eq!(fs::read_to_string(&output).unwrap(), "a\nb\nc\n");

    // This run's checkpoint lists no confirm that awaits a receipt.
    stream(&broker, QUEUE, Job::new("list")).unwrap().close().unwrap();
    let wiped = Broker::with(Domain::priority());
    let open = |source| Checkpointed::<Vec<String>>::open(wiped.config(), source, Job::new("list"), log(&broker));
    // Both while the queue is empty, and once it has a message with the sequence of the last one.
    for texts in [&[][..], &["x", "y", "z"]] {
        post(&wiped, texts);
        assert_eq!(fault(open(Source::new(QUEUE))), LogFault::QueueReplaced);
    }
    assert_mentions(&String::from_utf8_lossy(&consume_exactly_once(&wiped, &output, 4).stderr), &["has lost data"]);

    let mut accepting = open(Source::new(QUEUE).accept_new_queue()).unwrap();
    assert_eq!(accepting.process(PATIENCE, list), Ok(true));
    accepting.close().unwrap();
    assert_eq!(open(Source::new(QUEUE)).unwrap().state(), &["0:a", "1:b", "2:c", "3:xyz"]);
}

#[test]
fn a_mode_is_refused_by_name_where_it_could_not_keep_its_promise() {
    let mut broker = Broker::with(Domain::priority().eventual());
    post(&broker, &["a"]);
    let plain = || broker.config().extensions(false);
    assert_eq!(AtMostOnce::open(plain(), QUEUE).unwrap_err(), Error::NoReceipts(Mode::AtMostOnce));
    assert_eq!(ExactlyOnce::open(plain(), QUEUE, log(&broker)).unwrap_err(), Error::NoReceipts(Mode::ExactlyOnce));
    let error = Checkpointed::<u8>::open(plain(), QUEUE, Job::new("count"), log(&broker)).unwrap_err();
    assert_mentions(&error.to_string(), &["the checkpointed mode needs confirm receipts"]);
    AtLeastOnce::open(plain(), QUEUE).unwrap().close().unwrap();
    let error = ExactlyOnce::open(broker.config(), QUEUE, log(&broker)).unwrap_err();
    assert_mentions(&error.to_string(), &["exactly-once", QUEUE, "`quorum`"]);

    // The remedy starts a new epoch, which is not a new queue.
    broker.reconfigure(Domain::priority());
    post(&broker, &["b"]);
    for expected in ["a", "b"] {
        let mut consumer = ExactlyOnce::open(broker.config(), QUEUE, log(&broker)).unwrap();
        let batch = consumer.receive(1, PATIENCE).unwrap().unwrap();
        assert_eq!((text(batch.messages).as_str(), batch.messages[0].failed_attempts()), (expected, Some(0)));
        batch.acknowledge().and_then(|()| consumer.close()).unwrap();
        broker.crash_and_restart();
    }
}

#[test]
fn a_mode_that_keeps_a_log_has_its_app_to_itself_unless_it_competes() {
    let broker = Broker::with(Domain::fanout(&["a", "b"]));
    let source = |app| Source::new(format!("{QUEUE}?id={app}")).wait_for_turn(Duration::from_millis(100));
    let open = |source| ExactlyOnce::open(broker.config(), source, log(&broker));
    let other = AtLeastOnce::open(broker.config(), source("a")).unwrap();
    assert_mentions(&open(source("a")).unwrap_err().to_string(), &["has another reader"]);
    open(source("a").competing()).unwrap().close().unwrap();

    let exclusive = open(source("b")).unwrap();
    let refusal = AtLeastOnce::open(broker.config(), source("b")).unwrap_err();
    assert_mentions(&refusal.to_string(), &["has an exclusive reader"]);
    exclusive.close().and_then(|()| other.close()).unwrap();
    AtLeastOnce::open(broker.config(), source("b")).unwrap().close().unwrap();
}

#[test]
fn a_key_is_stored_once_whoever_posts_it_and_a_number_needs_a_name() {
    let broker = Broker::with(Domain::priority());
    for payload in ["a", "b"] {
        let mut client = broker.client();
        let queue = client.open(QUEUE, QueueOptions::writer()).unwrap();
        let guid = client.send(queue, Post::new(payload).key("trade-1")).unwrap();
        assert_eq!(guid.to_string(), "CB7A66686C045A2EE5933DCA210A0F18", "a key's GUID must never change");
        assert_mentions(&client.post(queue, Post::new("c").number(1)).unwrap_err().to_string(), &["Config::producer"]);
    }
    for payload in ["d", "e"] {
        let mut client = Client::connect(broker.config().producer("feed")).unwrap();
        let queue = client.open(QUEUE, QueueOptions::writer()).unwrap();
        let guid = client.send(queue, Post::new(payload).number(7)).unwrap();
        assert_eq!(guid.to_string(), "7625AC00000000000007902081A9DB37", "nor may a number's");
        assert_mentions(&client.post(queue, Post::new("f").number(1 << 56)).unwrap_err().to_string(), &["2^56"]);
        client.send(queue, "-").unwrap();
    }
    assert_eq!(rest(&broker), "ad--");
}

#[test]
fn an_ack_says_whether_its_post_was_a_duplicate() {
    let broker = Broker::with(Domain::priority());
    for is_repeat in [false, true] {
        let mut client = Client::connect(broker.config().producer("feed")).unwrap();
        let queue = client.open(QUEUE, QueueOptions::writer()).unwrap();
        for (post, has_identity) in
            [(Post::new("k").key("T-1"), true), (Post::new("n").number(1), true), ("-".into(), false)]
        {
            client.post(queue, post).unwrap();
            assert!(client.wait(PATIENCE).unwrap());
            let ack = client.next_ack().unwrap();
            assert_eq!((ack.is_success(), ack.is_duplicate()), (true, is_repeat && has_identity));
        }
    }
    assert_eq!(rest(&broker), "kn--");
}

#[test]
fn a_resumable_writer_learns_its_progress_and_only_one_of_two_runs_goes_on() {
    let mut broker = Broker::with(Domain::priority());
    let open = |broker: &Broker| {
        let mut client = Client::connect(broker.config().producer("feed")).unwrap();
        let queue = client.open(QUEUE, QueueOptions::writer().resumable()).unwrap();
        (client, queue)
    };
    let progress = |number| Progress { number, digest: u64::MAX - number };
    let [(mut first, first_queue), (mut second, second_queue)] = [open(&broker), open(&broker)];
    assert_eq!(first.progress(first_queue), Some(Progress::default()));
    first.send(first_queue, Post::new("a").reaching(progress(1))).unwrap();
    let refusal = second.send(second_queue, Post::new("x").reaching(progress(9)));
    assert!(
        matches!(refusal, Err(Error::PostFailed(ack)) if ack.cause == Some(AckCause::OutOfStep) && !ack.is_in_doubt())
    );

    broker.crash_and_restart();
    first.send(first_queue, Post::new("b").reaching(progress(2))).unwrap();
    let (third, queue) = open(&broker);
    assert_eq!((third.progress(queue), rest(&broker).as_str()), (Some(progress(2)), "ab"));
}

/// A journal of this size once had room to remember about 65,000 lines.
#[test]
fn post_resumes_an_input_however_long_it_is_and_however_much_later() {
    const LINES: usize = 100_000;
    let domain = Domain::priority().set("deduplicationTimeMs", 500);
    let broker = Setup::with(domain).small_journal("64MiB").start();
    let lines = Vec::from_iter((0..LINES + 1).map(|number| format!("{number}\n")));
    let post = |count: usize| {
        let mut command = tickspool();
        command.args(["post", QUEUE, "--producer", "feed", "--broker", &broker.client_address()]);
        let ended = run(&mut command, lines[..count].concat().as_bytes());
        assert!(ended.status.success(), "{ended:?}");
        String::from_utf8(ended.stderr).unwrap()
    };
    assert_eq!(post(LINES), "");
    assert_mentions(&post(LINES), &["passed over 100000 lines"]);
    let_pass(Duration::from_millis(600));
    post(LINES + 1);
    assert!(drain(&broker, QUEUE).iter().eq(lines.iter().map(|line| line.trim_end().as_bytes())));
}

tickspool_tests::repeat_over_ipc!(
    at_most_once_drops_a_prefetched_copy_that_another_consumer_has_taken,
    at_most_once_also_reads_broadcast_and_in_memory_queues,
    a_failed_handler_confirms_nothing_and_lazy_confirms_never_stall_the_window,
    a_batch_that_is_not_acknowledged_has_no_effect_and_comes_again,
    after_a_failed_commit_only_the_log_says_what_comes_next,
    an_unfinished_batch_is_saved_whole_and_completed_first,
    a_mode_is_refused_by_name_where_it_could_not_keep_its_promise,
    a_mode_that_keeps_a_log_has_its_app_to_itself_unless_it_competes,
    a_key_is_stored_once_whoever_posts_it_and_a_number_needs_a_name,
    an_ack_says_whether_its_post_was_a_duplicate,
    a_resumable_writer_learns_its_progress_and_only_one_of_two_runs_goes_on,
);
