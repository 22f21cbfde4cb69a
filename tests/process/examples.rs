//! The client's examples and the tutorial, run as their documentation says.

use std::fs;
use std::path::Path;
use std::process::Command;

use tickspool_tests::{Setup, examples, run};

const TUTORIAL: &str = include_str!("../../docs/tutorial.md");

/// Each of the tutorial's code blocks in `language`, with the text before it.
fn blocks(language: &str) -> Vec<(&'static str, &'static str)> {
    let parts = Vec::from_iter(TUTORIAL.split("```"));
    let block = |pair: &[&'static str]| Some((pair[0], pair[1].strip_prefix(language)?.strip_prefix('\n')?));
    parts.chunks_exact(2).filter_map(block).collect()
}

#[test]
fn the_tutorial_shows_the_code_that_is_compiled() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../client/examples/tutorial");
    for (before, code) in blocks("rust") {
        let file = before.rsplit_once("`src/bin/").and_then(|(_, rest)| rest.split('`').next()).unwrap();
        assert_eq!(code, fs::read_to_string(folder.join(file)).unwrap(), "docs/tutorial.md differs from {file}");
    }
    assert_eq!(blocks("rust").len(), fs::read_dir(folder).unwrap().count());
}

#[test]
fn each_command_of_the_tutorial_prints_what_the_page_shows() {
    let mut broker = Setup::default().stopped();
    let folder = broker.path("trades");
    fs::create_dir_all(&folder).unwrap();
    let steps = Vec::from_iter(blocks("console").into_iter().flat_map(|(_, block)| {
        let lines = Vec::from_iter(block.lines());
        Vec::from_iter(lines.chunk_by(|_, next| !next.starts_with("$ ")).map(<[_]>::to_vec))
    }));
    assert!(steps.len() > blocks("rust").len());
    for step in steps {
        let mut printed = String::new();
        match Vec::from_iter(step[0].split(' '))[1..] {
            ["tickspool", "serve", "&"] => broker.start(),
            ["kill", "-9", ..] => broker.kill(),
            ["cat", file] => printed = fs::read_to_string(folder.join(file)).unwrap(),
            ["cargo", "run", "--bin", name] => {
                let mut program = Command::new(&examples()[&format!("tutorial-{name}")]);
                let output = run(program.current_dir(&folder).env("BMQ_BROKER_URI", broker.address().to_string()), b"");
                assert!(output.status.success(), "{name}: {output:?}");
                printed = String::from_utf8(output.stdout).unwrap();
            }
            _ => panic!("the test cannot run {:?}", step[0]),
        }
        assert_eq!(Vec::from_iter(printed.lines()), step[1..], "{}", step[0]);
    }
}

#[test]
fn every_example_runs_against_the_built_in_domains() {
    let expected = [
        ("async_echo", &["received ping"][..]),
        ("busy_poll", &["received 100000 ticks, lost 0"]),
        ("fanout", &["audit: 300 VOD.L", "audit: 40 AZN.L", "audit: 5000 BP.L", "risk: 5000 BP.L"]),
        ("hello", &["received VOD.L 300 @ 101.25"]),
    ];
    // `sqlite` and `vwap` keep a file, and `mode_kills` runs them. `feeds::example` runs the market's programs.
    let is_run_elsewhere = |name: &str| {
        ["sqlite", "vwap", "feed_handler", "book_builder", "back_test"].contains(&name) || name.starts_with("tutorial-")
    };
    let names = examples().keys().filter(|name| !is_run_elsewhere(name));
    assert_eq!(Vec::from_iter(names), expected.map(|(name, _)| name), "each example needs a row here");
    let broker = Setup::default().start();
    for (name, lines) in expected {
        let output = run(Command::new(&examples()[name]).arg(broker.address().to_string()), b"");
        assert!(output.status.success(), "{name}: {output:?}");
        let mut printed: Vec<_> = std::str::from_utf8(&output.stdout).unwrap().lines().collect();
        printed.sort_unstable();
        assert_eq!(printed, lines, "{name}");
    }
}
