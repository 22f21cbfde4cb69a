//! The programs under test, built from the current sources.

use std::collections::BTreeMap;
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use serde_json::Value;

use crate::{host, wait_for};

struct Programs {
    tickspool: PathBuf,
    examples: BTreeMap<String, PathBuf>,
}

static PROGRAMS: LazyLock<Result<Programs, String>> = LazyLock::new(build);

/// It ties a program to this thread, as `host::end_with_this_thread` does. That needs a fork, which is slow in a
/// process as large as the tests', and they start the command thousands of times.
const SETPRIV: &str = "/usr/bin/setpriv";

/// The `tickspool` command.
pub fn tickspool() -> Command {
    let mut command = Command::new(SETPRIV);
    command.arg("--pdeathsig=KILL").arg(tickspool_path()).env_remove("BMQ_BROKER_URI");
    command
}

/// Where that program is, for a script that runs it.
pub fn tickspool_path() -> &'static Path {
    &programs().tickspool
}

/// The client's examples, by name.
pub fn examples() -> &'static BTreeMap<String, PathBuf> {
    &programs().examples
}

/// Runs a command to its end, with `input` as its standard input.
#[track_caller]
pub fn run(command: &mut Command, input: &[u8]) -> Output {
    let mut files = [(); 3].map(|()| tempfile::tempfile_in(scratch_root()).unwrap());
    files[0].write_all(input).and_then(|()| files[0].rewind()).unwrap();
    let [stdin, stdout, stderr] = files.each_ref().map(|file| file.try_clone().unwrap());
    if command.get_program() != SETPRIV {
        host::end_with_this_thread(command);
    }
    let mut child = command.stdin(stdin).stdout(stdout).stderr(stderr).spawn().unwrap();
    let status = wait_for(&format!("{command:?} to exit"), || child.try_wait().unwrap());
    let [_, stdout, stderr] = files.map(|mut file| {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
        bytes
    });
    Output { status, stdout, stderr }
}

/// The folder that Cargo calls `CARGO_TARGET_TMPDIR`, a name that it does not give to libraries.
pub(crate) fn scratch_root() -> PathBuf {
    let root = profile_directory().with_file_name("tmp");
    std::fs::create_dir_all(&root).unwrap();
    root
}

/// A test runs as `<target>/<profile>/deps/<test>`.
fn profile_directory() -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
}

fn programs() -> &'static Programs {
    PROGRAMS.as_ref().unwrap_or_else(|errors| panic!("cannot build the programs under test:\n{errors}"))
}

/// Cargo builds another package's binary for a test only by accident, so ask for it. Selecting the whole workspace
/// and its examples resolves features as `cargo test` does, which leaves nothing to compile after that command.
fn build() -> Result<Programs, String> {
    let directory = profile_directory();
    let profile = directory.file_name().filter(|&name| name != "debug").unwrap_or("dev".as_ref());
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--workspace", "--bin=tickspool", "--examples", "--message-format=json-render-diagnostics"]);
    cargo.arg("--profile").arg(profile).arg("--target-dir").arg(directory.parent().unwrap());
    // Cargo sets these for the running test, and a build script that watches one would run again.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(name);
        }
    }
    let output = cargo.current_dir(env!("CARGO_MANIFEST_DIR")).output().map_err(|error| error.to_string())?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }

    let (mut tickspool, mut examples) = (None, BTreeMap::new());
    for message in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().flatten() {
        let Some((name, path)) = message["target"]["name"].as_str().zip(message["executable"].as_str()) else {
            continue;
        };
        if name == "tickspool" {
            tickspool = Some(path.into());
        } else if message["manifest_path"].as_str().is_some_and(|it| Path::new(it).ends_with("client/Cargo.toml")) {
            examples.insert(name.to_owned(), path.into());
        }
    }
    Ok(Programs { tickspool: tickspool.ok_or("Cargo built no `tickspool`")?, examples })
}
