//! The folder of domain files.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use tickspool_core::DOMAIN_FILE_BYTES_MAX;

use crate::domain_files::DomainFolder;

/// A folder of domain files. As with BlazingMQ, they may be in a folder `domains` within it.
pub struct Folder(pub PathBuf);

impl Folder {
    /// The file that defines the domain `name`, which must be a valid one: without a slash, it cannot leave the folder.
    pub fn path_of(&self, name: &str) -> Option<PathBuf> {
        self.places().map(|place| place.join(format!("{name}.json"))).find(|path| path.is_file())
    }

    /// Reads a domain file, or enough of it to show that it is too large.
    ///
    /// # Errors
    /// It cannot be read.
    pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(path)?.take(DOMAIN_FILE_BYTES_MAX as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
    }

    fn places(&self) -> impl Iterator<Item = PathBuf> {
        [self.0.clone(), self.0.join("domains")].into_iter()
    }
}

impl DomainFolder for Folder {
    fn names(&self) -> Vec<String> {
        let entries = self.places().flat_map(|place| place.read_dir()).flatten().flatten();
        let names = entries.filter_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(".json")?.to_owned()));
        // Editors keep their locks and drafts under names that start with a dot.
        Vec::from_iter(BTreeSet::from_iter(
            names.filter(|name| tickspool_wire::is_valid_domain(name) && !name.starts_with('.')),
        ))
    }

    fn read(&self, name: &str) -> Option<io::Result<Vec<u8>>> {
        self.path_of(name).map(|path| Self::read_file(&path))
    }
}
