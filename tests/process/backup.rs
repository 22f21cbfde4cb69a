//! `tickspool backup` and `tickspool restore`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command as Process;

use serde_json::json;
use tickspool_client::admin::{AdminClient, AdminError};
use tickspool_offline::BackupWriter;
use tickspool_tests::{
    Broker, Cluster, Data, Domain, Draft, Load, QUEUE, Report, Setup, drain, run, tickspool, wait_until,
};
use tickspool_wire::admin::{Answer, BackupChunk, Command, CommandError, FrozenPartition, PartitionId};
use tickspool_wire::{AckStatus, Guid};

use crate::assert_mentions;
use crate::damage::text;

const PASSWORD: &str = "open sesame";

fn command(broker: &Broker, arguments: &str) -> Process {
    let mut command = tickspool();
    command.args(arguments.split(' ')).args(["--broker", &broker.client_address()]);
    command.current_dir(broker.path("")).env("TICKSPOOL_PASSWORD", PASSWORD);
    command
}

/// Runs a command in the broker's folder.
#[track_caller]
pub(crate) fn on(broker: &Broker, arguments: &str) -> Report {
    Report::of(run(&mut command(broker, arguments), format!("{PASSWORD}\n").as_bytes()))
}

#[track_caller]
pub(crate) fn backup(broker: &Broker) -> Data {
    on(broker, "backup backup").success();
    Data(broker.path("backup"))
}

fn restore_command(backup: &Data, new: &Path) -> Process {
    let mut command = tickspool();
    command.arg("restore").arg(&backup.0).arg("--data-dir").arg(new);
    command
}

#[track_caller]
pub(crate) fn restore(backup: &Data, new: &Path) -> Report {
    Report::of(run(&mut restore_command(backup, new), b""))
}

/// A broker without domain files, on a restored directory.
#[track_caller]
fn serve(backup: &Data) -> Broker {
    let setup = Setup::default().without("--partitions");
    restore(backup, &setup.path("data")).success();
    Data(setup.path("data")).inspect(&[]).success();
    setup.start()
}

fn with_hundred() -> Broker {
    let broker = Broker::with(Domain::priority());
    broker.producer(QUEUE).post_all((0..100).map(text));
    broker
}

/// A write past `bytes` in any file kills the command, or with `is_fatal` unset fails as it would on a full disk.
fn limit_file_size(command: &mut Process, bytes: u64, is_fatal: bool) -> &mut Process {
    let limit = move || {
        // SAFETY: both calls are async-signal-safe, and each limit outlives its call.
        unsafe {
            libc::signal(libc::SIGXFSZ, if is_fatal { libc::SIG_DFL } else { libc::SIG_IGN });
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: bytes, rlim_max: bytes });
        }
        Ok(())
    };
    // SAFETY: the closure allocates nothing and takes no lock.
    unsafe { command.pre_exec(limit) }
}

/// A backup that a test takes one step at a time.
pub(crate) struct Stepwise(AdminClient, u64);

impl Stepwise {
    pub(crate) fn new(broker: &Broker, id: u64) -> Self {
        Self(AdminClient::connect(&broker.config()).unwrap(), id)
    }

    fn ask(&mut self, command: Command) -> Result<Answer, CommandError> {
        self.0
            .run(&command)
            .map_err(|error| if let AdminError::Command(error) = error { error } else { panic!("{error}") })
    }

    pub(crate) fn begin(&mut self) -> Result<Vec<FrozenPartition>, CommandError> {
        let Answer::BackupBegun(frozen) = self.ask(Command::BeginBackup { id: self.1 })? else {
            panic!("another answer")
        };
        Ok(frozen)
    }

    fn read(&mut self, offset: u64) -> Result<BackupChunk, CommandError> {
        let answer = self.ask(Command::ReadBackup { id: self.1, partition: PartitionId(0), offset })?;
        let Answer::BackupChunk(chunk) = answer else { panic!("another answer") };
        Ok(chunk)
    }

    /// Writes out the only partition.
    pub(crate) fn finish(&mut self, folder: &Path, frozen: &[FrozenPartition]) -> Result<Data, CommandError> {
        let mut writer = BackupWriter::create(folder, self.1, frozen).unwrap();
        loop {
            let chunk = self.read(writer.offset(PartitionId(0)))?;
            writer.append(PartitionId(0), &chunk).unwrap();
            if chunk.is_last {
                writer.finish().unwrap();
                return Ok(Data(folder.to_owned()));
            }
        }
    }
}

#[test]
fn a_restored_broker_has_the_backlogs_attempts_dead_letters_and_history_of_the_backup() {
    const FEED: &str = "bmq://feed/q";
    const LETTERS: &str = "bmq://dead/letters";
    let source = Domain::priority().set("maxDeliveryAttempts", 1).set("deadLetterQueue", LETTERS);
    let setup = Setup::with(source).domain("dead", Domain::priority().queue_messages(1));
    let broker = setup.domain("feed", Domain::fanout(&["a", "b"])).flag("--partitions", 3).start();
    let drafts = |count| (0..count).map(|number| Draft::from(text(number)).guid(Guid([number as u8 + 1; 16])));
    broker.producer(FEED).post_all(drafts(10));
    let mut reader = broker.native_consumer(&format!("{FEED}?id=a"));
    let before = reader.expect((0..10).map(text));
    reader.confirm(&before[..4]);
    reader.reject(&before[4]);
    reader.expect([text(4)]);
    reader.close();
    broker.producer(QUEUE).post("poison");
    broker.producer(LETTERS).post("fills the queue");
    let mut consumer = broker.native_consumer(QUEUE);
    let held = consumer.receive();
    consumer.reject(&held);
    broker.wait_for_log("DEAD_LETTER_REFUSED");

    let backup = backup(&broker);
    broker.producer(FEED).post("too late");
    let restored = serve(&backup);
    restored.producer(FEED).post_all(drafts(11));
    restored.consumer(&format!("{FEED}?id=b")).consume((0..11).map(text));
    let after = restored.native_consumer(&format!("{FEED}?id=a")).expect((4..11).map(text));
    let (old, new) = (before[4].stamp.unwrap(), after[0].stamp.unwrap());
    assert_eq!((after[0].guid, new.sequence, new.arrival_ns), (before[4].guid, old.sequence, old.arrival_ns));
    assert_eq!((new.attempts, after[1].stamp.unwrap().attempts), (old.attempts + 1, old.attempts));
    assert!(after.iter().all(|it| it.stamp.unwrap().epoch == new.epoch) && new.epoch != old.epoch);
    let mut letters = restored.consumer(LETTERS);
    letters.consume(["fills the queue"]);
    letters.consume(["poison"]);
    restored.consumer(QUEUE).expect_nothing();
}

/// A broker with an alias, a removed domain and two users, all of which were set by command.
pub(crate) fn with_settings() -> Broker {
    let broker = Setup::with(Domain::priority()).domain("gone", Domain::priority()).small_journal("24MiB").start();
    broker.producer(QUEUE).post_all((0..100).map(text));
    broker.producer("bmq://gone/q").close();
    fs::write(broker.path("alias.json"), r#"{"redirect": "test"}"#).unwrap();
    for arguments in [
        "domain apply old alias.json",
        "domain remove gone --yes",
        "user add root --admin *",
        "user add keeper --admin test",
    ] {
        on(&broker, arguments).success();
    }
    broker
}

/// The broker must have what [`with_settings`] set, although it has the removed domain's file.
#[track_caller]
pub(crate) fn assert_has_settings(broker: &Broker, numbers: impl Iterator<Item = u32>) {
    broker.consumer("bmq://old/q").expect(numbers.map(text));
    assert_mentions(&on(broker, "domain export gone --user root").cause(), &["was removed"]);
    assert_mentions(&on(broker, "backup other --user keeper").cause(), &["no admin right for *"]);
}

#[test]
fn a_backup_holds_aliases_removal_marks_and_users_and_only_its_owner_can_read_it() {
    let broker = with_settings();
    let backup = backup(&broker);
    let mode = |name: &str| backup.path(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(""), Vec::from_iter(backup.names().iter().map(|name| mode(name)))), (0o700, vec![0o600; 2]));

    let setup =
        Setup::with(Domain::priority().queue_messages(1)).domain("gone", Domain::priority()).without("--partitions");
    restore(&backup, &setup.path("data")).success();
    let catalog =
        json!({ "domains": ["test"], "aliases": ["old -> test"], "removed": ["gone"], "users": ["keeper", "root"] });
    assert_eq!(Data(setup.path("data")).inspect(&["--json"]).json()["catalog"], catalog);
    let restored = setup.start();
    restored.producer(QUEUE).post(text(100));
    assert_has_settings(&restored, 0..=100);
}

#[test]
fn an_exactly_once_reader_stops_at_a_restored_queue_and_a_named_producer_goes_on_from_the_backup() {
    let broker = Broker::with(Domain::priority());
    let output = broker.path("output.txt");
    let post = |broker: &Broker, lines: &str| {
        assert!(run(&mut command(broker, &format!("post {QUEUE} --producer feed")), lines.as_bytes()).status.success());
    };
    let consume = |count| format!("consume {QUEUE} --exactly-once --output {} --count {count}", output.display());
    post(&broker, "1\n2\n3\n");
    let backup = backup(&broker);
    on(&broker, &consume(3)).success();
    post(&broker, "1\n2\n3\n4\n");

    let restored = serve(&backup);
    post(&restored, "1\n2\n3\n4\n");
    assert_mentions(&on(&restored, &consume(4)).cause(), &["accept the new queue"]);
    assert_eq!(fs::read_to_string(&output).unwrap(), "1\n2\n3\n");
    assert_eq!(drain(&restored, QUEUE), [b"1", b"2", b"3", b"4"]);
}

#[test]
fn a_cluster_under_load_is_backed_up_through_any_node_and_grows_again_from_the_restored_one() {
    let cluster = Cluster::start(3, 3, Domain::priority());
    let queue = |node: u16| format!("bmq://test/q{node}");
    let loads = Vec::from_iter(cluster.ids().map(|node| Load::gentle(cluster.config(node), &queue(node), node as u8)));
    loads.iter().for_each(|load| load.advance(2000));
    let acked_before = Vec::from_iter(loads.iter().map(Load::acked));
    let backup = backup(&cluster[2]);
    loads.iter().for_each(|load| load.advance(100));
    let ledgers = Vec::from_iter(loads.into_iter().map(Load::finish));

    let mut grown = Cluster::stopped(3, 3, Domain::priority());
    restore(&backup, &grown[1].path("data")).success();
    grown.start_all();
    wait_until("three voters", || grown.running().all(|node| node.status().voters() == [1, 2, 3]));
    grown[1].kill();
    for ((node, ledger), acked_before) in (1..).zip(ledgers).zip(acked_before) {
        let count = ledger.count_in_order(&drain(&grown[3], &queue(node)));
        assert!((acked_before..ledger.posted).contains(&count), "{count} of {ledger:?}, after {acked_before} ACKs");
    }
}

pub(crate) fn large(number: u32) -> String {
    text(number) + &".".repeat(100 << 10)
}

/// Passes about this many MiB through another queue, which makes the journal compact and recycle its segments.
fn churn(broker: &Broker, mebibytes: u32) {
    let (mut producer, mut consumer) = (broker.producer("bmq://test/churn"), broker.consumer("bmq://test/churn"));
    for _ in 0..mebibytes {
        producer.post_all((0..10).map(large));
        consumer.consume((0..10).map(large));
    }
}

#[test]
fn a_backup_holds_its_moment_while_the_messages_are_confirmed_and_the_journal_goes_round() {
    let broker = Setup::with(Domain::priority()).small_journal("24MiB").start();
    churn(&broker, 10);
    broker.producer(QUEUE).post_all((0..30).map(large));
    let mut steps = Stepwise::new(&broker, 1);
    let frozen = steps.begin().unwrap();
    assert_eq!(steps.read(0), steps.read(0), "a read that is repeated gets the same chunk");
    assert!(matches!(steps.read(1), Err(CommandError::Invalid(_))));
    broker.consumer(QUEUE).consume((0..30).map(large));
    broker.producer(QUEUE).post("too late");
    churn(&broker, 50);
    let restored = serve(&steps.finish(&broker.path("backup"), &frozen).unwrap());
    assert!(drain(&restored, QUEUE).into_iter().eq((0..30).map(|number| large(number).into_bytes())));
}

#[test]
fn a_full_journal_is_backed_up_and_a_stalled_backup_gives_its_space_to_producers() {
    let broker = Setup::with(Domain::priority()).small_journal("24MiB").start();
    let mut producer = broker.producer(QUEUE);
    let stored = (0..).take_while(|&number| producer.offer(large(number)) == AckStatus::Success).count() as u32;
    let setup = Setup::default().small_journal("24MiB");
    restore(&backup(&broker), &setup.path("data")).success();
    setup.start().consumer(QUEUE).consume((0..stored).map(large));

    let mut steps = Stepwise::new(&broker, 1);
    let frozen = steps.begin().unwrap();
    broker.consumer(QUEUE).consume((0..stored).map(large));
    producer.post_all((0..stored / 2).map(large));
    let outcome = steps.finish(&broker.path("stalled"), &frozen);
    assert_eq!(outcome.unwrap_err(), CommandError::BackupOverwritten(PartitionId(0)));
    assert!(Data(broker.path("stalled")).names().is_empty());
}

#[test]
fn a_fifth_backup_at_once_is_refused_until_another_ends() {
    let broker = with_hundred();
    let mut running = Vec::from_iter((1..=4).map(|id| Stepwise::new(&broker, id)));
    running.iter_mut().for_each(|steps| drop(steps.begin().unwrap()));
    assert_mentions(&on(&broker, "backup backup").cause(), &["4 backups at once"]);
    let missing = Command::ReadBackup { id: 1, partition: PartitionId(999), offset: 0 };
    assert!(matches!(running[0].ask(missing), Err(CommandError::Invalid(_))));
    running[0].ask(Command::EndBackup { id: 1 }).unwrap();
    assert_eq!(running[0].read(0), Err(CommandError::BackupDropped(PartitionId(0))));
    (0..2).for_each(|_| drop(backup(&broker)));
}

#[test]
fn a_change_of_leader_ends_a_backup_and_the_next_is_whole() {
    let mut cluster = Cluster::start(3, 1, Domain::priority());
    cluster[3].producer(QUEUE).post_all((0..10).map(large));
    let mut steps = Stepwise::new(&cluster[3], 1);
    steps.begin().unwrap();
    let first = steps.read(0).unwrap();
    cluster[1].kill();
    cluster[3].producer(QUEUE).post(large(10));
    assert_eq!(steps.read(first.data.0.len() as u64), Err(CommandError::BackupDropped(PartitionId(0))));
    serve(&backup(&cluster[3])).consumer(QUEUE).expect((0..=10).map(large));
}

#[test]
fn an_interrupted_backup_is_never_restored_and_leaves_the_earlier_one_whole() {
    let broker = with_hundred();
    let folder = Data(broker.path("backup"));
    let interrupt = |is_fatal| run(limit_file_size(&mut command(&broker, "backup backup"), 1000, is_fatal), b"");
    assert_eq!(interrupt(true).status.code(), None);
    assert_mentions(&restore(&folder, &broker.path("new")).cause(), &["backup.json", "cut short"]);

    let earlier = backup(&broker).files();
    broker.producer(QUEUE).post(text(100));
    assert_mentions(&Report::of(interrupt(false)).cause(), &["partition-0-", "too large"]);
    assert_eq!(folder.files(), earlier);
    assert_eq!(interrupt(true).status.code(), None);
    assert_eq!(drain(&serve(&folder), QUEUE).len(), 100);

    assert_eq!(backup(&broker).names().len(), earlier.len(), "the files of earlier backups should be gone");
    let latest = folder.files();
    let other = on(&serve(&folder), &format!("backup {}", folder.0.display()));
    assert_mentions(&other.cause(), &["another broker"]);
    assert_eq!(folder.files(), latest);
    assert_eq!(drain(&serve(&folder), QUEUE).len(), 101);
}

#[test]
fn a_damaged_missing_or_mixed_up_file_is_refused_by_name_and_nothing_is_written() {
    let broker = Setup::with(Domain::priority()).flag("--partitions", 2).start();
    broker.producer(QUEUE).post_all((0..100).map(text));
    let earlier = backup(&broker);
    let earlier = earlier.read(&earlier.names()[1]);
    broker.producer(QUEUE).post(text(100));
    let sound = backup(&broker);
    let [manifest, first, second] = &sound.names()[..] else { panic!("{:?}", sound.names()) };
    let (copy, new) = (Data(broker.path("copy")), broker.path("new"));
    let refuses = |name: &str, damage: &dyn Fn()| {
        sound.copy_to(&copy.0);
        damage();
        assert_mentions(&restore(&copy, &new).cause(), &[name]);
        assert!(!new.exists());
        fs::remove_dir_all(&copy.0).unwrap();
    };
    let mut random = fastrand::Rng::with_seed(0);
    for name in [manifest, first, second] {
        let bytes = sound.read(name);
        let meaningful =
            Vec::from_iter((0..bytes.len() as u64).filter(|&at| !bytes[at as usize].is_ascii_whitespace()));
        for at in random.choose_multiple(meaningful, 12) {
            refuses(name, &|| copy.flip(name, at));
        }
        refuses(name, &|| copy.remove(name));
        refuses(name, &|| copy.truncate(name, 0));
        refuses(name, &|| copy.truncate(name, bytes.len() as u64 - 2));
        refuses(name, &|| copy.overwrite(name, bytes.len() as u64, b"more"));
    }
    refuses(first, &|| fs::write(copy.path(first), &earlier).unwrap());
    refuses(second, &|| fs::write(copy.path(second), sound.read(first)).unwrap());
    let text = String::from_utf8(sound.read(manifest)).unwrap();
    refuses("later release", &|| {
        fs::write(copy.path(manifest), text.replace("\"format\": 1", "\"format\": 2")).unwrap()
    });

    // A copy by way of Windows may change how the manifest is saved, and none of its values.
    fs::write(sound.path(manifest), format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    let dry_run = Report::of(run(restore_command(&sound, &new).arg("--dry-run"), b""));
    assert_mentions(&dry_run.success(), &["bmq://test/q: 101 messages", "nothing was written"]);
    assert!(!new.exists());
}

#[test]
fn a_restore_overwrites_nothing_and_no_broker_starts_on_one_that_was_interrupted() {
    let mut broker = with_hundred();
    let backup = backup(&broker);
    broker.stop();
    let before = broker.data().files();
    assert_mentions(&restore(&backup, &broker.data().0).cause(), &["not empty"]);
    assert_eq!(broker.data().files(), before);

    let mut restored = Setup::default().without("--partitions").stopped();
    let new = restored.path("data");
    for is_fatal in [false, true] {
        assert!(!run(limit_file_size(&mut restore_command(&backup, &new), 64 << 10, is_fatal), b"").status.success());
        assert_mentions(&restored.start_refused(), &["cut short", "tickspool restore"]);
        assert_mentions(&restored.data().salvage(&[]).cause(), &["tickspool restore"]);
    }
    restore(&backup, &new).success();
    restored.start();
    restored.consumer(QUEUE).expect((0..100).map(text));
}
