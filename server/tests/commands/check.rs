//! `tickspool check`, the example configuration, and completions.

use std::collections::BTreeSet;
use std::fs;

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

/// The flags in `serve --help`, without their dashes, and the one setting that only a file can give.
fn settings() -> BTreeSet<String> {
    let help = Process::start(&["serve", "--help"]).end().success();
    let flags = help.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
    flags.filter(|&flag| flag != "config").chain(["access"]).map(str::to_owned).collect()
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
    assert_line(&ended, &["error", "astray.json", "nowhere, which has no file"]);
    ended.assert_failure("3 error(s)");
}

#[test]
fn warnings_fail_only_a_strict_check() {
    let odd = DOMAIN.replace(r#""messageTtl""#, r#""maxQeues": 1, "deadLetterQueue": "bmq://dead/q", "messageTtl""#);
    let files = [("d/odd.json", &*odd), ("d/domains/odd.json", DOMAIN), ("d/saved\u{1b}.json.txt", DOMAIN)];
    let ended = check(&files, &["--domains", "d"]);
    assert_line(&ended, &["warning", "maxQeues", "maxQueues"]);
    assert_line(&ended, &["warning", "the domain dead, which has no file"]);
    assert_line(&ended, &["warning", "d/domains/odd.json", "comes first"]);
    assert_line(&ended, &["warning", "saved\\u{1b}.json.txt", "never read"]);
    ended.success();
    check(&files, &["d", "--strict"]).assert_failure("4 warning(s)");
}

#[test]
fn settings_that_the_broker_would_refuse_are_refused() {
    for (text, cause) in [
        ("\npartitons = 3", "line 2"),
        ("journal-bytes = '1MiB'", "too small"),
        ("poll\u{a0}= true", "no-break space"),
        ("node-id = 1", "--peer"),
        ("log-format = 'xml'", "`json`"),
        ("domains = 'nowhere'", "No such file"),
    ] {
        let ended = check(&[("broker.toml", text)], &["--config", "broker.toml"]);
        assert_line(&ended, &["error", cause]);
        ended.assert_failure("1 error(s)");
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
    for text in [example.as_str(), &uncommented] {
        let files = [("broker.toml", text), ("domains/a.json", DOMAIN), ("cluster.secret", "sixteen bytes or more")];
        check(&files, &["broker.toml", "--strict"]).success();
    }
    let named = BTreeSet::from_iter(uncommented.parse::<toml::Table>().unwrap().keys().cloned());
    assert_eq!(named, settings(), "dist/tickspool.toml should have a line for each flag of `serve`");
}

#[test]
fn the_manual_has_a_row_for_every_setting() {
    let manual = project_file("docs/configuration.md");
    for setting in settings() {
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
