//! A node's own domain files, or the built-in domains that stand in for them.

use std::io;

use serde_json::Value as Json;
use tickspool_core::{BUILT_IN_DOMAINS, DomainFile, built_in_domain, decode_text, parse_domain_file};
use tickspool_wire::admin::CommandError;
use xxhash_rust::xxh3::xxh3_64;

/// The folder that `--domains` names.
pub trait DomainFolder {
    /// The names that have a file, in order.
    fn names(&self) -> Vec<String>;

    /// The bytes of a domain's file, if it has one. The name is a valid domain's, so it has no slash.
    fn read(&self, name: &str) -> Option<io::Result<Vec<u8>>>;
}

/// A domain file that has been read.
pub(crate) struct ParsedFile {
    pub(crate) file: DomainFile,
    pub(crate) warnings: Vec<String>,
    /// A hash of the file's keys and values alone. So neither saving the file in another layout, nor a release that
    /// adds a default, makes a stale file look newly edited.
    pub(crate) digest: u64,
}

impl ParsedFile {
    pub(crate) fn parse(label: &str, bytes: &[u8]) -> Result<Self, CommandError> {
        let (file, warnings) = parse_domain_file(bytes).map_err(|cause| refusal(label, cause))?;
        let json = decode_text(bytes).ok().and_then(|text| serde_json::from_str::<Json>(&text).ok());
        Ok(Self { file, warnings, digest: digest(&json.unwrap_or_default()) })
    }
}

/// A hash that ignores the order of keys, since `serde_json` prints them sorted.
pub(crate) fn digest(json: &Json) -> u64 {
    xxh3_64(json.to_string().as_bytes())
}

/// The node's folder of domain files. `None` stands for the built-in domains.
pub(crate) struct DomainFiles(pub(crate) Option<Box<dyn DomainFolder>>);

impl DomainFiles {
    pub(crate) fn is_built_in(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.0.as_ref().map_or_else(|| BUILT_IN_DOMAINS.map(str::to_owned).into(), |folder| folder.names())
    }

    pub(crate) fn read(&self, name: &str) -> Result<Option<ParsedFile>, CommandError> {
        let Some(folder) = &self.0 else {
            let file = built_in_domain(name).map(|settings| DomainFile::Definition(Box::new(settings)));
            return Ok(file.map(|file| ParsedFile { file, warnings: Vec::new(), digest: 0 }));
        };
        let label = format!("{name}.json");
        folder
            .read(name)
            .map(|bytes| ParsedFile::parse(&label, &bytes.map_err(|cause| refusal(&label, cause))?))
            .transpose()
    }

    /// What to do about a domain that does not exist.
    pub(crate) fn advice(&self, name: &str) -> String {
        match self.0 {
            Some(_) => {
                format!("create it with `tickspool domain apply`, or add {name}.json to the broker's --domains folder")
            }
            None => format!("use one of {}, or create it with `tickspool domain apply`", BUILT_IN_DOMAINS.join(", ")),
        }
    }
}

fn refusal(label: &str, cause: impl ToString) -> CommandError {
    CommandError::InvalidFile { file: label.to_owned(), cause: cause.to_string() }
}
