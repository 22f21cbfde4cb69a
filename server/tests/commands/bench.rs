//! `tickspool bench`. These tests check its accounts and its tidiness, never a speed.

use std::fs;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tickspool_bench::{Control, Cores, LocalBroker, ServeOptions, Transport, Workload};

use crate::harness::{Broker, Process, folder, signal, until};

const BRIEF: [&str; 6] = ["--warmup", "0", "--duration", "200ms", "--timeout", "1m"];

fn bench(folder: &Path, flags: &str) -> Process {
    let flags: Vec<_> = flags.split_whitespace().collect();
    Process::start(&[&["bench", "--dir", folder.to_str().unwrap()], &BRIEF[..], &flags].concat())
}

/// The first value under `key` in the report's JSON, which has one to a line.
fn value<'a>(json: &'a str, key: &str) -> &'a str {
    let found = json.lines().find_map(|line| line.trim().strip_prefix(&format!("\"{key}\": ")));
    found.unwrap_or_else(|| panic!("no {key} in {json}")).trim_end_matches(',').trim_matches('"')
}

fn counts(json: &str) -> [u64; 3] {
    ["sent", "acked", "received"].map(|key| value(json, key).parse().unwrap())
}

fn is_empty(folder: &Path) -> bool {
    folder.read_dir().unwrap().next().is_none()
}

/// A long benchmark whose broker has been started, and that broker's process id.
fn running(folder: &Path, transport: &str) -> (Process, u32) {
    let bench = Process::start(&[
        "bench",
        "--dir",
        folder.to_str().unwrap(),
        "--no-floors",
        "--duration",
        "2m",
        "--rate",
        "10",
        "--transport",
        transport,
    ]);
    let children = format!("/proc/{0}/task/{0}/children", bench.id());
    let broker = until("the broker", || fs::read_to_string(&children).unwrap().trim().parse().ok());
    until("the broker's data", || {
        folder.read_dir().unwrap().next()?.unwrap().path().join("data/member").metadata().ok()
    });
    (bench, broker)
}

fn is_dead(process: u32) -> bool {
    fs::read_to_string(format!("/proc/{process}/status")).map_or(true, |status| status.contains("zombie"))
}

#[test]
fn three_replicas_of_its_own_carry_a_run_over_rings_and_over_tcp() {
    for link in ["rings", "tcp"] {
        let scratch = folder();
        let json = bench(scratch.path(), &format!("--no-floors --json - --replicas 3 --link {link}")).end().success();
        assert_eq!((counts(&json), value(&json, "link")), ([2000; 3], link));
        assert!(value(&json, "elections").parse::<u64>().is_ok());
        assert!(is_empty(scratch.path()));
    }
}

#[test]
fn a_run_prints_its_report_writes_its_files_and_tidies_up() {
    let (scratch, results) = (folder(), folder());
    let [json, hdr, svg, timeline] =
        ["json", "hdr", "svg", "timeline"].map(|kind| results.path().join(kind).display().to_string());
    let flags = ["bench", "--dir", scratch.path().to_str().unwrap(), "--json", &json, "--hdr", &hdr, "--svg", &svg];
    let text =
        Process::start(&[&flags[..], &["--timeline", &timeline, "--never-yield"], &BRIEF].concat()).end().success();
    for part in [
        "never yielding",
        "priority, quorum, 128 bytes",
        "█",
        "p99.99",
        "sum of the two",
        "2,000 sent, 2,000 ACKed",
        "passed",
    ] {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
    let json = fs::read_to_string(json).unwrap();
    assert_eq!(counts(&json), [2000; 3]);
    assert!(value(&json, "broker_cores_used").parse::<f64>().unwrap() > 0.0);
    assert!(fs::read_to_string(hdr).unwrap().contains("Tag=delivery,"));
    assert!(fs::read_to_string(svg).unwrap().starts_with("<svg"));
    assert!(fs::read_to_string(timeline).unwrap().contains("seconds after the warm-up"));
    assert!(is_empty(scratch.path()));
}

#[test]
fn lists_make_a_sweep_with_a_run_for_each_pair() {
    let (scratch, results) = (folder(), folder());
    let [json, svg] = ["json", "svg"].map(|kind| results.path().join(kind).display().to_string());
    let flags = format!("--size 1KiB,64 --rate 1k,2k --durability in-memory --no-floors --json {json} --svg {svg}");
    let text = bench(scratch.path(), &flags).end().success();
    assert_eq!(text.lines().filter(|line| line.starts_with("64 ") || line.starts_with("1,024 ")).count(), 4, "{text}");
    let json = fs::read_to_string(json).unwrap();
    let steps = json.split("\"counts\"").skip(1).map(|step| (value(step, "size"), counts(step)));
    assert_eq!(Vec::from_iter(steps), [("64", [200; 3]), ("64", [400; 3]), ("1024", [200; 3]), ("1024", [400; 3])]);
    assert!(fs::read_to_string(svg).unwrap().contains("1,024 bytes") && is_empty(scratch.path()));
}

#[test]
fn a_fault_ends_a_sweep_but_not_its_report() {
    let flags = ["bench", "--no-floors", "--size", "64,128", "--rate", "max", "--json", "-"];
    let ended = Broker::with_quota(10).command(&flags).end();
    ended.assert_failure("64 bytes at max");
    assert_eq!(ended.output.matches("\"sustained\": false").count(), 1, "{ended:?}");
}

#[test]
fn a_filter_gets_its_share_and_the_rest_is_not_left_in_the_queues() {
    let broker = Broker::start();
    let content = "--keys 10 --property px=99.5 --property px=101.25 --property venue=XLON --no-floors --json -";
    let filter = ["--subscription", r#"sym in ("K1", "K7") && px > 100 && venue == "XLON""#];
    for (flags, copies) in [
        ("--queues 2 --consumers 4 --producers 2 --deduplication-keys", 1),
        ("--mode fanout", 3),
        ("--mode broadcast --consumers 2", 2),
    ] {
        let flags = Vec::from_iter(["bench", content, flags].into_iter().flat_map(str::split_whitespace));
        let json = broker.command(&[&flags[..], &filter, &BRIEF].concat()).end().success();
        assert_eq!(counts(&json), [2000, 2000, 200 * copies]);
        assert_eq!(value(&json, "filtered_out"), (1800 * copies).to_string());
    }
    let list = broker.command(&["queue", "list", "--json"]).end().success();
    let stored = Vec::from_iter(list.split("\"stored\"").skip(1).map(|queue| value(queue, "messages")));
    assert!(stored.len() >= 3 && stored.iter().all(|&messages| messages == "0"), "{list}");
}

#[test]
fn its_own_broker_can_keep_the_last_value_of_each_key() {
    let scratch = folder();
    let json = bench(scratch.path(), "--keys 100 --key-property id --last-values --no-floors --json -").end().success();
    assert_eq!((counts(&json), value(&json, "keys"), value(&json, "last_values")), ([2000; 3], "100", "true"));
}

#[test]
fn a_secured_broker_takes_a_password_or_a_certificate_and_nothing_less() {
    let (scratch, mut workload) = (folder(), Workload::default());
    let file = |name: &str, contents: String| {
        fs::write(scratch.path().join(name), contents).unwrap();
        scratch.path().join(name).display().to_string()
    };
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let (mut client, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    client.distinguished_name.push(DnType::CommonName, "gateway");
    let certificate = file("gateway.pem", client.signed_by(&key, &authority).unwrap().pem());
    let key = file("gateway.key", key.serialize_pem());
    let hash = Process::start(&["hash-password"]).feed("sesame\n").success();
    let rights = "read = ['bench']\nwrite = ['bench']";
    let users =
        format!("[access.users.gateway]\n{rights}\n[access.users.trader]\n{rights}\npassword = '{}'", hash.trim());

    let mut options = ServeOptions::new(env!("CARGO_BIN_EXE_tickspool"), Cores::allowed().unwrap().first().into());
    let (config, client_ca) = (file("tickspool.toml", users), file("clients.pem", authority.pem()));
    options.arguments = ["--config", &config, "--tls-client-ca", &client_ca].map(Into::into).into();
    workload.transport = Transport::Tls;
    let broker = LocalBroker::start(&options, scratch.path(), &workload, &Control::default()).unwrap();
    let (address, authority) = (broker.address(), broker.authority().unwrap().display());
    let log_in = |flags: &str, password: &str| {
        let flags =
            format!("bench --broker tls://{address} --tls-ca {authority} --domain bench --no-floors --json - {flags}");
        let flags = Vec::from_iter(flags.split_whitespace().chain(BRIEF));
        Process::start_with(&flags, |command| _ = command.env("TICKSPOOL_PASSWORD", password)).end()
    };
    assert_eq!(counts(&log_in("--user trader", "sesame").success()), [2000; 3]);
    assert_eq!(counts(&log_in(&format!("--tls-cert {certificate} --tls-key {key}"), "").success()), [2000; 3]);
    log_in("--user trader", "wrong").assert_failure("password");
    log_in("", "").assert_failure("authenticate");
}

#[test]
fn every_level_and_mode_delivers_each_message_to_each_reader() {
    let cases = [
        ("--durability disk --queues 50 --producers 3 --consumers 7", 1),
        ("--durability memory --size 2KiB --compression lz4", 1),
        ("--durability in-memory --size 2KiB --compression zlib --consumers 3", 1),
        ("--mode fanout --apps x,y --consumers 2 --producers 2", 2),
        ("--mode broadcast --consumers 10 --queues 2", 5),
    ];
    for transport in ["tcp", "ipc"] {
        for (flags, copies) in cases {
            let flags = format!("{flags} --transport {transport} --rate max --in-flight 500 --no-floors --json -");
            let json = bench(folder().path(), &flags).end().success();
            let [sent, acked, received] = counts(&json);
            assert!(sent > 0 && (acked, received) == (sent, sent * copies), "{flags}: {json}");
            assert_eq!(value(&json, "transport"), transport);
        }
    }
}

#[test]
fn a_run_over_shared_memory_has_the_bare_ring_as_its_floor() {
    let text = bench(folder().path(), "--transport ipc --durability in-memory").end().success();
    for part in ["in-memory, shared memory", "bare polled ring", "2,000 sent, 2,000 ACKed", "passed"] {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
    assert!(!text.contains("TCP"), "{text}");
}

#[test]
fn its_own_broker_is_reached_through_shared_memory_and_leaves_no_socket() {
    let scratch = folder();
    let (bench, broker) = running(scratch.path(), "ipc");
    let regions = || fs::read_to_string(format!("/proc/{}/maps", bench.id())).unwrap().matches("/memfd:").count();
    until("a region for the producer and one for the consumer", || (regions() >= 2).then_some(()));
    let arguments = fs::read_to_string(format!("/proc/{broker}/cmdline")).unwrap();
    let socket = Path::new(arguments.split('\0').skip_while(|&word| word != "--listen-ipc").nth(1).unwrap());
    assert!(socket.exists());

    let address = format!("ipc:{}", socket.display());
    let flags = ["bench", "--broker", &address, "--domain", "bench", "--rate", "max", "--no-floors", "--json", "-"];
    let json = Process::start(&[&flags[..], &BRIEF].concat()).end().success();
    let [sent, acked, received] = counts(&json);
    assert!(sent > 0 && (acked, received) == (sent, sent) && value(&json, "transport") == "ipc", "{json}");

    signal(bench.id(), libc::SIGINT);
    bench.end().assert_failure("interrupted");
    assert!(!socket.parent().unwrap().exists() && is_empty(scratch.path()));
}

#[test]
fn tls_carries_a_run_through_its_own_broker_and_through_a_running_one() {
    let scratch = folder();
    let text = bench(scratch.path(), "--transport tls --durability in-memory").end().success();
    for part in ["in-memory, TLS", "bare TCP relay, no TLS", "2,000 sent, 2,000 ACKed", "passed"] {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
    assert!(is_empty(scratch.path()));

    let options = ServeOptions::new(env!("CARGO_BIN_EXE_tickspool"), Cores::allowed().unwrap().first().into());
    let mut workload = Workload::default();
    workload.transport = Transport::Tls;
    let broker = LocalBroker::start(&options, scratch.path(), &workload, &Control::default()).unwrap();
    let (address, authority) = (broker.address(), broker.authority().unwrap().display());
    let flags = format!("--broker tls://{address} --tls-ca {authority} --domain bench --no-floors --json -");
    let json = bench(scratch.path(), &flags).end().success();
    assert_eq!((counts(&json), value(&json, "transport")), ([2000; 3], "tls"));
}

#[test]
fn a_running_broker_is_measured_through_its_own_domains() {
    let broker = Broker::start();
    for (mode, received) in [("priority", 2000), ("fanout", 6000), ("broadcast", 2000)] {
        let json = broker.command(&[&["bench", "--mode", mode, "--json", "-"], &BRIEF[..]].concat()).end().success();
        assert_eq!(counts(&json), [2000, 2000, received]);
        assert!(json.contains("\"relay\"") && !json.contains("synced_write"), "{json}");
    }
    broker.command(&["bench", "--no-floors", "--domain", "no.such.domain"]).end().assert_failure("no.such.domain");
}

#[test]
fn a_mode_that_is_not_the_domains_is_refused() {
    let broker = Broker::start();
    for (mode, domain) in [("broadcast", "local.priority"), ("priority", "local.broadcast")] {
        let ended = broker.command(&["bench", "--no-floors", "--mode", mode, "--domain", domain]).end();
        ended.assert_failure(&format!("{domain} is not in {mode} mode"));
        assert_eq!(ended.output, "");
    }
}

#[test]
fn a_rate_that_is_not_held_fails_the_run() {
    let broker = Broker::start();
    let flags =
        "bench --no-floors --mode broadcast --size 16 --rate 1000M --warmup 100ms --duration 100ms --timeout 1m";
    let ended = Process::start(&[&Vec::from_iter(flags.split(' '))[..], &["--broker", &broker.address]].concat()).end();
    ended.assert_failure("the rate was not held");
    assert!(ended.output.contains("FAILED") && !ended.output.contains("behind schedule by 0"), "{ended:?}");
}

#[test]
fn refused_messages_fail_the_run_but_not_the_report() {
    let ended = Broker::with_quota(10).command(&["bench", "--no-floors", "--rate", "max"]).end();
    ended.assert_failure("quota of 10 messages");
    assert!(ended.output.contains("FAILED"), "{ended:?}");
}

#[test]
fn a_signal_takes_the_broker_and_the_folder_with_it() {
    for number in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        let scratch = folder();
        let (bench, broker) = running(scratch.path(), "tcp");
        signal(bench.id(), number);
        bench.end().assert_failure("interrupted");
        assert!(is_dead(broker) && is_empty(scratch.path()));
    }
}

#[test]
fn the_broker_does_not_outlive_a_killed_benchmark() {
    let scratch = folder();
    let (bench, broker) = running(scratch.path(), "tcp");
    drop(bench);
    until("the broker's end", || is_dead(broker).then_some(()));
}

#[test]
fn the_death_of_the_broker_is_named_as_the_cause() {
    let scratch = folder();
    let (bench, broker) = running(scratch.path(), "tcp");
    signal(broker, libc::SIGKILL);
    bench.end().assert_failure("the benchmark's broker");
    assert!(is_empty(scratch.path()));
}

#[test]
fn bad_flags_are_explained() {
    let scratch = folder();
    let cases = [
        ("--size 8", "16 bytes"),
        ("--rate 0", "`max`"),
        ("--rate 10k,fast", "\"fast\": give 1 to"),
        ("--rate 10,000", "write a number without one"),
        ("--rate 10k,", "a value on each side"),
        ("--size 1KiB,1024", "the same value twice"),
        ("--size 64,8", "16 bytes"),
        ("--size 64,128 --timeline t.svg", "one size and one rate"),
        ("--size 64,128 --delivery-modes", "needs one size"),
        ("--svg same --hdr same", "two flags name it"),
        ("--keys 0", "number of keys"),
        ("--keys 5 --property sym=A", "the one for the keys"),
        ("--keys 5 --key-property _id", "must start with a letter or digit"),
        ("--last-values", "--keys"),
        ("--property qty", "NAME=VALUE"),
        ("--property qty=1 --subscription qty>", "the subscription is not valid"),
        ("--property qty=1 --subscription qty>1", "matches none of the messages"),
        ("--mode broadcast --deduplication-keys", "priority or fanout"),
        ("--broker 127.0.0.1:0 --tls-cert me.pem", "both --tls-cert and --tls-key"),
        ("--queues 0", "number of queues"),
        ("--cores 1000", "core 1000 is not available"),
        ("--mode broadcast --durability quorum", "never stored"),
        ("--in-flight 5", "needs --rate max"),
        ("--transport tcp --broker ipc:socket", "a run has one transport"),
        ("--broker 127.0.0.1:0 --broker ipc:socket", "a run has one transport"),
        ("--transport tls --broker 127.0.0.1:0", "a run has one transport"),
        ("--tls-ca ca.pem", "--broker"),
        ("--svg no/such/folder/plot.svg", "there is no folder"),
        ("--no-floors -- --no-such-flag", "--no-such-flag"),
    ];
    for (flags, cause) in cases {
        bench(scratch.path(), flags).end().assert_failure(cause);
    }
    bench(Path::new("/dev/shm"), "").end().assert_failure("held in memory");
    bench(&scratch.path().join("missing"), "").end().assert_failure("cannot make a folder");
    assert!(is_empty(scratch.path()));
}

#[test]
fn every_delivery_mode_gets_a_rate() {
    let folder = folder();
    for transport in ["tcp", "ipc"] {
        let json = bench(folder.path(), &format!("--delivery-modes --transport {transport} --json -")).end().success();
        let modes: Vec<_> = json.split("\"mode\": ").skip(1).collect();
        assert_eq!(modes.len(), 6, "{json}");
        assert!(modes.iter().all(|mode| value(mode, "messages") != "0"), "{json}");
    }
    assert!(is_empty(folder.path()));
}
