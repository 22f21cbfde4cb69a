//! A stopped broker's data directory: damaging it, comparing it, and running the offline tools on it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tickspool_wire::crc32c;

use crate::{run, tickspool};

/// A data directory. The names of its files are counted from it, as in `partition-0/manifest-a`.
#[derive(Clone, Debug)]
pub struct Data(pub PathBuf);

/// What a tool printed, and how it ended.
#[derive(Clone, Debug)]
pub struct Report {
    /// Its standard output.
    pub text: String,
    /// The one line that it failed with, if it did.
    pub failure: Option<String>,
}

impl Report {
    /// A tool must succeed with no complaint, or fail with one line.
    #[track_caller]
    pub fn of(output: std::process::Output) -> Self {
        let [text, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let lines = errors.lines().count();
        assert!(matches!((output.status.code(), lines), (Some(0), 0) | (Some(1), 1)), "{}: {errors}", output.status);
        Self { text, failure: (lines > 0).then_some(errors) }
    }

    /// The output of a tool that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.failure, None, "{}", self.text);
        self.text
    }

    /// The cause of a tool that must have failed.
    #[track_caller]
    pub fn cause(self) -> String {
        self.failure.unwrap_or_else(|| panic!("the tool should have failed:\n{}", self.text))
    }

    /// The output, as one JSON value.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }
}

impl Data {
    /// Runs `tickspool inspect`.
    #[track_caller]
    pub fn inspect(&self, options: &[&str]) -> Report {
        self.tool("inspect", options)
    }

    /// Runs `tickspool salvage`.
    #[track_caller]
    pub fn salvage(&self, options: &[&str]) -> Report {
        self.tool("salvage", options)
    }

    /// The stored messages that pass `filters`, as `inspect --dump --json` gives them.
    #[track_caller]
    pub fn dump(&self, filters: &[&str]) -> Vec<Value> {
        let lines = self.inspect(&[&["--dump", "--json"], filters].concat()).success();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The path of a file or folder in it.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Every file, with its length and its CRC.
    pub fn files(&self) -> BTreeMap<String, (usize, u32)> {
        let describe = |name: String| {
            let bytes = self.read(&name);
            (name, (bytes.len(), crc32c(&bytes)))
        };
        self.names().into_iter().map(describe).collect()
    }

    /// The name of every file, in order.
    pub fn names(&self) -> Vec<String> {
        let (mut names, mut unvisited) = (Vec::new(), vec![self.0.clone()]);
        while let Some(path) = unvisited.pop() {
            match path.read_dir() {
                Ok(entries) => unvisited.extend(entries.map(|entry| entry.unwrap().path())),
                Err(_) => names.push(path.strip_prefix(&self.0).unwrap().to_str().unwrap().to_owned()),
            }
        }
        names.sort();
        names
    }

    /// The sum of the files' lengths.
    pub fn bytes(&self) -> u64 {
        self.names().iter().filter_map(|name| self.path(name).metadata().ok()).map(|it| it.len()).sum()
    }

    /// The bytes of a file.
    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// The file and offset of each copy of `text`, of which there must be one at least.
    #[track_caller]
    pub fn find(&self, text: &str) -> Vec<(String, u64)> {
        let mut places = Vec::new();
        for name in self.names() {
            let bytes = self.read(&name);
            places.extend(memchr::memmem::find_iter(&bytes, text).map(|offset| (name.clone(), offset as u64)));
        }
        assert!(!places.is_empty(), "no file holds {text:?}");
        places
    }

    /// Replaces some bytes of a file.
    pub fn overwrite(&self, name: &str, offset: u64, bytes: &[u8]) {
        self.open(name).write_all_at(bytes, offset).unwrap();
    }

    /// Flips one bit of a byte.
    pub fn flip(&self, name: &str, offset: u64) {
        let mut byte = [0];
        self.open(name).read_exact_at(&mut byte, offset).unwrap();
        self.overwrite(name, offset, &[byte[0] ^ 0x10]);
    }

    /// Cuts a file short.
    pub fn truncate(&self, name: &str, length: u64) {
        self.open(name).set_len(length).unwrap();
    }

    /// Removes a file or a folder.
    pub fn remove(&self, name: &str) {
        let path = self.path(name);
        if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }.unwrap();
    }

    /// Copies every file to a new directory.
    pub fn copy_to(&self, path: &Path) {
        for name in self.names() {
            fs::create_dir_all(path.join(&name).parent().unwrap()).unwrap();
            fs::copy(self.path(&name), path.join(&name)).unwrap();
        }
    }

    fn open(&self, name: &str) -> File {
        File::options().read(true).write(true).open(self.path(name)).unwrap()
    }

    #[track_caller]
    fn tool(&self, name: &str, options: &[&str]) -> Report {
        Report::of(run(tickspool().arg(name).arg(&self.0).args(options), b""))
    }
}
