//! The client's examples, run as their documentation says.

use std::process::Command;

use tickspool_tests::{Setup, examples, run};

#[test]
fn every_example_runs_against_the_built_in_domains() {
    let expected = [
        ("async_echo", &["received ping"][..]),
        ("busy_poll", &["received 100000 ticks, lost 0"]),
        ("fanout", &["audit: 300 VOD.L", "audit: 40 AZN.L", "audit: 5000 BP.L", "risk: 5000 BP.L"]),
        ("hello", &["received VOD.L 300 @ 101.25"]),
    ];
    // These two keep a file, and `mode_kills` runs them.
    let names = examples().keys().filter(|name| !["sqlite", "vwap"].contains(&name.as_str()));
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
