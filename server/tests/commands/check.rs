//! `tickspool check`, the example configuration, and completions.

use std::collections::BTreeSet;
use std::fs;
use std::io::BufRead;
use std::path::Path;

use crate::harness::{Ended, Process, folder};

const DOMAIN: &str = r#"{"definition": {"parameters": {
    "mode": {"priority": {}}, "consistency": {"strong": {}},
    "messageTtl": 3600,
    "storage": {"config": {"fileBacked": {}},
        "domainLimits": {"messages": 90, "bytes": 4096}, "queueLimits": {"messages": 9, "bytes": 2048}}
}}}"#;

/// Runs the command in a folder that has only these files, and sees that it gains none.
fn check(files: &[(&str, &str)], arguments: &[&str]) -> Ended {
    let folder = folder();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    }
    let count = || folder.path().read_dir().unwrap().count();
    let before = count();
    let ended = Process::start_with(&[&["check"], arguments].concat(), |it| _ = it.current_dir(folder.path())).end();
    assert_eq!(count(), before);
    ended
}

#[track_caller]
fn assert_line(ended: &Ended, parts: &[&str]) {
    assert!(ended.output.lines().any(|line| parts.iter().all(|part| line.contains(part))), "no {parts:?} in {ended:?}");
}

fn project_file(path: &str) -> String {
    fs::read_to_string(format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// The flags in `serve --help`, without their dashes, that a file can give, and the one setting that only a file can.
fn settings() -> BTreeSet<String> {
    let help = Process::start(&["serve", "--help"]).end().success();
    let flags = help.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
    flags.filter(|&flag| flag != "config" && flag != "accept-clock").chain(["access"]).map(str::to_owned).collect()
}

#[test]
fn a_configuration_is_followed_to_its_domain_files() {
    let files = [("etc/broker.toml", "domains = 'here'"), ("etc/here/trades.json", DOMAIN)];
    let ended = check(&files, &["etc/broker.toml", "--strict"]);
    assert_line(&ended, &["ok", "broker.toml", "127.0.0.1:30114"]);
    assert_line(&ended, &["ok", "trades.json", "priority, at quorum, TTL 1h, up to 9 messages and 2.0 KiB"]);
    ended.success();
}

#[test]
fn every_faulty_file_is_named_in_one_run() {
    let wrong = DOMAIN.replace("3600", "-1");
    let files = [
        ("d/good.json", DOMAIN),
        ("d/wrong.json", &wrong),
        ("d/alias.json", r#"{"redirect": "good"}"#),
        ("d/second.json", r#"{"redirect": "alias"}"#),
        ("d/astray.json", r#"{"redirect": "nowhere"}"#),
    ];
    let ended = check(&files, &["d"]);
    assert_line(&ended, &["error", "wrong.json", "line 3", "messageTtl"]);
    assert_line(&ended, &["ok", "alias.json", "an alias of good"]);
    assert_line(&ended, &["error", "second.json", "redirects again"]);
    assert_line(&ended, &["error", "astray.json", "no domain nowhere"]);
    ended.assert_failure("3 error(s)");
}

#[test]
fn warnings_fail_only_a_strict_check() {
    let odd = DOMAIN.replace(r#""messageTtl""#, r#""maxQeues": 1, "messageTtl""#).replace(": 9,", ": 0,");
    let files = [("d/odd.json", &*odd), ("d/domains/odd.json", DOMAIN), ("d/saved\u{1b}.json.txt", DOMAIN)];
    let ended = check(&files, &["--domains", "d"]);
    assert_line(&ended, &["warning", "maxQeues", "maxQueues"]);
    assert_line(&ended, &["warning", "a quota of 0"]);
    assert_line(&ended, &["warning", "d/domains/odd.json", "comes first"]);
    assert_line(&ended, &["warning", "saved\\u{1b}.json.txt", "never read"]);
    ended.success();
    check(&files, &["d", "--strict"]).assert_failure("4 warning(s)");
}

#[test]
fn dead_letters_that_could_never_be_delivered_are_errors() {
    let sending_to = |domain: &str| {
        DOMAIN.replace(
            r#""messageTtl": 3600"#,
            &format!(r#""maxDeliveryAttempts": 1, "deadLetterQueue": "bmq://{domain}/q""#),
        )
    };
    let targets = [
        ("d/plain.json", DOMAIN.to_owned()),
        ("d/feed.json", DOMAIN.replace("priority", "broadcast").replace("strong", "eventual")),
        ("d/alias.json", r#"{"redirect": "feed"}"#.to_owned()),
        ("d/appless.json", DOMAIN.replace("priority", "fanout")),
        ("d/shut.json", DOMAIN.replace(": 90,", ": 0,")),
        ("d/volatile.json", DOMAIN.replace("fileBacked", "inMemory")),
    ];
    for (target, verdict, cause) in [
        ("plain", "ok", "no TTL"),
        ("plain.dead-letters", "ok", "no TTL"),
        ("volatile", "warning", "a restart loses them"),
        ("missing", "error", "no domain missing"),
        ("missing.dead-letters", "error", "no domain missing"),
        ("feed", "error", "is broadcast"),
        ("alias", "error", "is broadcast"),
        ("appless", "error", "has no app"),
        ("shut", "error", "a quota of 0"),
    ] {
        let source = [("d/source.json", sending_to(target))];
        let files = Vec::from_iter(targets.iter().chain(&source).map(|(name, text)| (*name, text.as_str())));
        let ended = check(&files, &["d"]);
        assert_line(&ended, &[verdict, "source.json", cause]);
        assert_eq!(ended.code == Some(1), verdict == "error", "{ended:?}");
    }
}

/// Both commands must refuse the settings for the same cause. No listener is on a default port, in case one did not.
#[track_caller]
fn assert_both_refuse(folder: &Path, settings: &str, cause: &str) {
    let missing = ["listen", "admin-listen"].into_iter().filter(|key| !settings.lines().any(|it| it.starts_with(key)));
    let text = missing.fold(settings.to_owned(), |text, key| format!("{text}\n{key} = '127.0.0.1:0'"));
    fs::write(folder.join("broker.toml"), text).unwrap();
    let run =
        |command| Process::start_with(&[command, "--config", "broker.toml"], |it| _ = it.current_dir(folder)).end();
    let checked = run("check");
    assert_line(&checked, &["error", cause]);
    checked.assert_failure("1 error(s)");
    run("serve").assert_failure(cause);
}

#[test]
fn settings_that_the_broker_would_refuse_are_refused() {
    let folder = folder();
    fs::write(folder.path().join("secret"), "sixteen bytes or more").unwrap();
    let node = "node-id = 1\ncluster-secret-file = 'secret'\n";
    for (text, cause) in [
        ("\npartitons = 3", "line 2"),
        ("accept-clock = true", "accept-clock"),
        ("journal-bytes = '1MiB'", "too small"),
        ("journal-bytes = '40MiB'\npartitions = 3", "54MiB"),
        ("journal-bytes = '900PiB'", "open files"),
        ("deduplication-bytes = 0", "at least 1KiB"),
        ("cores = '1000'", "CPU 1000"),
        ("poll\u{a0}= true", "no-break space"),
        ("node-id = 1", "--peer"),
        ("log-format = 'xml'", "`json`"),
        ("domains = 'nowhere'", "No such file"),
        ("domains = ''", "the path is empty"),
        ("data-dir = ''", "the path is empty"),
        ("data-dir = ['a', ' ', 'c']", "the path is empty"),
        ("data-dir = []", "the list is empty"),
        ("data-dir = ['a', './a/', 'c']", "the same folder"),
        ("data-dir = 'secret/data'", "not a directory"),
        ("data-dir = '/dev/shm/tickspool-never-made'", "tmpfs"),
        ("listen = '127.0.0.9:9'\nadmin-listen = '127.0.0.9:9'", "another of this broker's listeners"),
        (&format!("{node}listen = '127.0.0.9:9'\npeer = '1=127.0.0.9:9'"), "another of this broker's listeners"),
        ("access.users.a.password = '$argon2id$v=19$m=1,t=0,p=1$c2FsdHNhbHQ$aGFzaGhhc2hoYXNoaGFzaA'", "hash-password"),
    ] {
        assert_both_refuse(folder.path(), text, cause);
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 2, "a refusal should make no directory");
}

#[test]
fn settings_are_held_against_the_data_directory_even_while_a_broker_has_it() {
    let folder = folder();
    fs::write(folder.path().join("secret"), "sixteen bytes or more").unwrap();
    let flags =
        ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0", "--partitions", "1", "--journal-bytes", "96MiB"];
    let run = |command| Process::start_with(&[&[command], &flags[..]].concat(), |it| _ = it.current_dir(folder.path()));
    let mut broker = run("serve");
    assert!(broker.output().lines().next().is_some(), "{}", broker.errors());
    run("check").end().success();
    for (text, cause) in [
        ("partitions = 2", "made with 1 partitions"),
        ("journal-bytes = '20MiB'", "at least 72MiB"),
        ("node-id = 2\npeer = '2=127.0.0.9:9'\ncluster-secret-file = 'secret'", "belongs to node 1"),
    ] {
        assert_both_refuse(folder.path(), text, cause);
    }
}

#[test]
fn the_example_configuration_is_sound_and_names_every_setting() {
    let example = project_file("dist/tickspool.toml");
    let uncommented = example.lines().map(|line| match line.strip_prefix('#') {
        Some(setting) if !setting.starts_with([' ', '#']) => setting,
        _ => line,
    });
    let uncommented = Vec::from_iter(uncommented).join("\n");
    let identity = rcgen::generate_simple_self_signed(["broker".to_owned()]).unwrap();
    let (certificate, key) = (identity.cert.pem(), identity.signing_key.serialize_pem());
    let tls_files = [("broker.pem", &*certificate), ("broker.key", &key), ("ca.pem", &certificate)];
    for text in [example.as_str(), &uncommented] {
        // The examples of CPUs, hosts and folders are not this machine's.
        let cpu = tickspool_node::runtime::allowed_cores()[0].to_string();
        let text = &*text.replace("2-5", &cpu).replace("node1.example", "127.0.0.1").replace("/var/lib/", "");
        let text = &*text.replace("/run/tickspool/", "").replace("\"users\"", "0");
        let files = [("broker.toml", text), ("domains/a.json", DOMAIN), ("cluster.secret", "sixteen bytes or more")];
        check(&[files, tls_files].concat(), &["broker.toml", "--strict"]).success();
    }
    let named = BTreeSet::from_iter(uncommented.parse::<toml::Table>().unwrap().keys().cloned());
    assert_eq!(named, settings(), "dist/tickspool.toml should have a line for each flag of `serve`");
}

#[test]
fn the_manual_has_a_row_for_every_setting() {
    let manual = project_file("docs/configuration.md");
    for setting in settings().into_iter().chain(["--accept-clock".to_owned()]) {
        assert_eq!(manual.matches(&format!("\n| `{setting}` |")).count(), 1, "{setting} in docs/configuration.md");
    }
}

#[test]
fn bash_completes_commands_and_their_flags() {
    let script = Process::start(&["completions", "bash"]).end().success();
    let trial = r#"source "$1"
        COMP_WORDS=(tickspool doc) COMP_CWORD=1; _tickspool tickspool doc tickspool; echo "${COMPREPLY[@]}"
        COMP_WORDS=(tickspool serve --prea) COMP_CWORD=2; _tickspool tickspool --prea serve; echo "${COMPREPLY[@]}""#;
    let folder = folder();
    let path = folder.path().join("completions");
    fs::write(&path, script).unwrap();
    let output = std::process::Command::new("bash").args(["-c", trial, "bash"]).arg(path).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "doctor\n--preallocate\n", "{output:?}");
}
