//! Starting and stopping, on hosts that suit the broker and hosts that do not.

use std::process::Command;

use tickspool_tests::{Broker, Data, Domain, QUEUE, Setup, host, run};

use crate::assert_mentions;

#[track_caller]
fn refusal(setup: Setup) -> String {
    setup.try_start(|_| {}).expect_err("the broker should refuse to start")
}

#[track_caller]
fn assert_serves(broker: &Broker) {
    broker.producer(QUEUE).post("hello");
    broker.consumer(QUEUE).consume(["hello"]);
}

fn shard_affinities(broker: &Broker) -> Vec<(String, Vec<usize>)> {
    let mut shards = host::threads(broker.pid());
    shards.retain(|(name, _)| name.strip_prefix("shard-").is_some_and(|number| number.parse::<u32>().is_ok()));
    shards.sort();
    shards
}

#[test]
fn the_default_data_directory_is_made_in_the_working_directory() {
    let mut broker = Setup::with(Domain::priority()).without("--data-dir").start();
    broker.producer(QUEUE).post("hello");
    broker.crash_and_restart();
    broker.consumer(QUEUE).expect(["hello"]);
    assert!(broker.path("tickspool-data/member").is_file());
}

#[test]
fn a_change_in_the_number_of_partitions_is_refused() {
    let mut owner = Broker::with(Domain::priority());
    owner.stop();
    let setup = Setup::default().flag("--data-dir", owner.path("data").display()).flag("--partitions", 3);
    assert_mentions(&refusal(setup), &["2 partitions", "--partitions"]);
}

#[test]
fn each_shard_is_one_thread_pinned_to_its_own_core() {
    let broker = Broker::with(Domain::priority());
    assert_serves(&broker);
    let cpus = host::allowed_cpus().into_iter().take(2).enumerate();
    let expected: Vec<_> = cpus.map(|(shard, cpu)| (format!("shard-{shard}"), vec![cpu])).collect();
    assert_eq!(shard_affinities(&broker), expected);
}

#[test]
fn each_journal_is_open_with_o_direct_and_each_shard_has_an_io_uring() {
    let broker = Broker::with(Domain::priority());
    broker.producer("bmq://test/first").post("hello");
    broker.producer("bmq://test/second").post("hello");
    let descriptors = host::descriptors(broker.pid());
    for partition in ["data/partition-0", "data/partition-1"] {
        let folder = broker.path(partition).canonicalize().unwrap();
        let is_segment =
            |path: &std::path::Path| path.parent() == Some(&folder) && path.to_string_lossy().contains("segment");
        let segments: Vec<_> = descriptors.values().filter(|(path, _)| is_segment(path)).collect();
        assert!(!segments.is_empty(), "no segment of {partition} is open: {descriptors:?}");
        assert!(segments.iter().all(|(_, flags)| flags & libc::O_DIRECT != 0), "{segments:?}");
    }
    let rings = descriptors.values().filter(|(path, _)| path.as_os_str() == "anon_inode:[io_uring]").count();
    assert!(rings >= shard_affinities(&broker).len());
}

#[test]
fn by_default_only_the_allowed_cores_are_used() {
    let cpu = *host::allowed_cpus().last().unwrap();
    let setup = Setup::with(Domain::priority()).without("--cores").without("--partitions");
    let broker = setup.try_start(|command| host::confine_to_cpu(command, cpu)).unwrap();
    assert_serves(&broker);
    assert_eq!(shard_affinities(&broker), [("shard-0".to_owned(), vec![cpu])]);
}

#[test]
fn a_core_that_is_not_allowed_is_refused_by_number() {
    let cpu = host::allowed_cpus().last().unwrap() + 100;
    assert_mentions(&refusal(Setup::default().flag("--cores", cpu)), &[&cpu.to_string(), "--cores"]);
}

#[test]
fn blocked_io_uring_is_named_with_its_remedy() {
    let cause = Setup::default().try_start(host::deny_io_uring).expect_err("there is no other way to do I/O");
    assert_mentions(&cause, &["io_uring", "seccomp"]);
}

// Whether rings count as locked memory depends on the kernel, so either outcome can be right.
#[test]
fn with_little_locked_memory_the_broker_works_or_names_the_limit() {
    for bytes in [0, 64 << 10, 1 << 20] {
        match Setup::with(Domain::priority()).try_start(|command| host::limit_locked_memory(command, bytes)) {
            Ok(broker) => assert_serves(&broker),
            Err(cause) => assert_mentions(&cause, &["ulimit -l"]),
        }
    }
}

#[test]
fn a_data_directory_on_tmpfs_is_refused() {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let cause = refusal(Setup::default().flag("--data-dir", folder.path().display()));
    assert_mentions(&cause, &["tmpfs", &folder.path().to_string_lossy(), "--data-dir"]);
}

#[test]
fn a_port_in_use_is_named_and_its_owner_is_undisturbed() {
    let owner = Broker::with(Domain::priority());
    let cause = refusal(Setup::default().flag("--listen", owner.address()));
    assert_mentions(&cause, &[&owner.address().to_string(), "--listen"]);
    assert_serves(&owner);
}

#[test]
fn a_data_directory_that_another_broker_holds_is_refused_and_left_intact() {
    let mut owner = Broker::with(Domain::priority());
    owner.producer(QUEUE).post("before");
    let data = owner.path("data").display().to_string();
    assert_mentions(&refusal(Setup::default().flag("--data-dir", &data)), &[&data, "another", "--data-dir"]);
    owner.producer(QUEUE).post("after");
    owner.crash_and_restart();
    owner.consumer(QUEUE).expect(["before", "after"]);
}

#[test]
fn a_data_directory_that_is_a_file_is_refused_and_left_intact() {
    let folder = Setup::default();
    let file = folder.path("notes");
    std::fs::write(&file, "mine").unwrap();
    assert_mentions(&refusal(Setup::default().flag("--data-dir", file.display())), &[&file.to_string_lossy()]);
    assert_eq!(std::fs::read_to_string(file).unwrap(), "mine");
}

#[test]
fn a_journal_budget_that_is_too_small_is_refused() {
    assert_mentions(&refusal(Setup::default().flag("--journal-bytes", "1MiB")), &["--journal-bytes"]);
}

#[test]
fn a_domains_folder_that_is_missing_is_refused() {
    assert_mentions(&refusal(Setup::default().flag("--domains", "nowhere")), &["nowhere"]);
}

#[test]
fn settings_come_from_a_file_unless_a_flag_gives_them() {
    let setup = Setup::with(Domain::priority()).without("--partitions").flag("--config", "tickspool.toml");
    std::fs::write(setup.path("tickspool.toml"), "partitions = 3\njournal-bytes = \"1MiB\"\n").unwrap();
    let broker = setup.flag("--journal-bytes", "192MiB").start();
    assert_serves(&broker);
    assert!(broker.path("data/partition-2").is_dir());
}

#[test]
fn an_unknown_setting_in_the_file_is_refused_by_name() {
    let setup = Setup::default().flag("--config", "tickspool.toml");
    std::fs::write(setup.path("tickspool.toml"), "partitons = 3\n").unwrap();
    assert_mentions(&refusal(setup), &["tickspool.toml", "partitons"]);
}

#[test]
fn sigterm_and_sigint_stop_it_cleanly_with_clients_attached() {
    let mut broker = Broker::with(Domain::priority());
    for (number, signal) in [(0, libc::SIGTERM), (1, libc::SIGINT)] {
        let mut producer = broker.producer(QUEUE);
        producer.post(number);
        assert!(broker.end(signal).success());
        producer.session.into_connection().wait_for_close();
        broker.start();
    }
    broker.consumer(QUEUE).expect(0..2);
}

/// The directory holds three messages with a TTL of an hour, and was last used at the end of 2019.
fn long_stopped(drives: &[&str]) -> (Setup, Data) {
    let setup = Setup::with(Domain::priority()).flags("--data-dir", drives);
    let data = Data(setup.path("data"));
    std::fs::create_dir(&data.0).unwrap();
    let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/golden/long-stopped.tar.gz");
    assert!(run(Command::new("tar").args(["-xzf", archive, "-C"]).arg(&data.0), b"").status.success());
    (setup, data)
}

#[test]
fn a_broker_whose_messages_would_expire_after_a_very_long_stop_changes_nothing_until_its_clock_is_accepted() {
    for drives in [&["data"][..], &["data", "b", "c"]] {
        let (setup, data) = long_stopped(drives);
        let (mut broker, before) = (setup.stopped(), data.files());
        assert_mentions(&broker.start_refused(), &["days have passed", "--accept-clock"]);
        assert_eq!(data.files(), before);
    }
    let mut broker = long_stopped(&["data"]).0.try_start(|command| _ = command.arg("--accept-clock")).unwrap();
    broker.wait_for_log("MESSAGES_EXPIRED");
    assert_serves(&broker);
    broker.crash_and_restart();
}
