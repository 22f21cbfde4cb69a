//! A data directory that an earlier build wrote must still be read. `tests/golden/README.md` says how to make one.

use std::path::{Path, PathBuf};
use std::process::Command;

use tickspool_tests::{Broker, Data, Dialect, Want, run};
use tickspool_wire::Value;

use crate::sample::{self, ORDERS, READERS, REJECTED, SEQUENCES};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/golden");

/// Unpacks the sample's directory as `data` in `folder`.
pub(crate) fn unpack(folder: &Path) -> Data {
    Data(extract("format-1.tar.gz", folder).join("data"))
}

/// Unpacks one of the archives in `folder`, which it makes and returns.
pub(crate) fn extract(archive: &str, folder: &Path) -> PathBuf {
    std::fs::create_dir_all(folder).unwrap();
    tar(Command::new("tar").arg("-xzf").arg(Path::new(FOLDER).join(archive)).arg("-C").arg(folder));
    folder.to_owned()
}

fn tar(command: &mut Command) {
    let output = run(command, b"");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn assert_serves_the_sample(broker: &Broker) {
    for reader in READERS {
        let pending = reader.pending();
        let mut consumer = broker.session(Dialect::Native).into_consumer(&reader.uri(), &[Want::all()]);
        let deliveries = consumer.expect(pending.iter().map(|&sequence| sample::payload(reader.queue, sequence)));
        for (delivery, sequence) in deliveries.iter().zip(pending) {
            let (stamp, attempts) = (delivery.stamp.unwrap(), u8::from((reader.queue, sequence) == (ORDERS, REJECTED)));
            assert_eq!((stamp.sequence, stamp.attempts), (sequence, attempts));
            assert_eq!(delivery.guid, sample::guid(reader.queue, sequence));
            assert_eq!(delivery.format.compression, sample::compression(sequence));
            assert_eq!(delivery.property("sequence"), Value::Int64(sequence as i64));
        }
        consumer.confirm(&deliveries);
        if reader.queue == ORDERS {
            broker.producer(ORDERS).post("new");
            assert_eq!(consumer.receive().stamp.unwrap().sequence, SEQUENCES.end);
        }
    }
}

#[test]
fn the_golden_directory_opens_and_gives_every_message() {
    let setup = sample::setup();
    sample::assert_has_every_kind_of_segment(&unpack(&setup.path("")));
    assert_serves_the_sample(&setup.start());
}

#[test]
fn a_directory_made_by_this_build_gives_the_same() {
    let mut broker = sample::make();
    if let Some(name) = std::env::var_os("GOLDEN_WRITE") {
        let mut command = Command::new("tar");
        command.args(["--owner=0", "--group=0", "--numeric-owner", "--sort=name", "-czf"]);
        tar(command.arg(Path::new(FOLDER).join(name)).arg("-C").arg(broker.path("")).arg("data"));
    }
    broker.start();
    assert_serves_the_sample(&broker);
}
