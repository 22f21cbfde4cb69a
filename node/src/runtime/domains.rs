//! Finds a domain's settings: in a folder of files, or among the built-in ones.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use tickspool_core::{
    BUILT_IN_DOMAINS, DomainFile, Settings, built_in_domain, dead_letter_domain, dead_letter_origin, parse_domain_file,
};
use tickspool_wire::control::{Status, StatusCategory};

/// A domain's settings must fit one entry of the smallest journal.
const FILE_BYTES_MAX: u64 = 128 << 10;

/// The code with which a domain that has no file is refused.
const NO_SUCH_DOMAIN: i32 = -1;

/// The settings of `name`, with the name that a redirect leads to.
pub(super) fn find(folder: Option<&Path>, name: &str) -> Result<(String, Settings), Status> {
    let Some(folder) = folder else {
        let known = BUILT_IN_DOMAINS.join(", ");
        let text = format!("there is no domain {name}; use one of {known}, or start the broker with --domains");
        return built_in_domain(name).map(|settings| (name.to_owned(), settings)).ok_or(unknown(NO_SUCH_DOMAIN, text));
    };
    match read(folder, name)? {
        DomainFile::Definition(settings) => Ok((name.to_owned(), *settings)),
        DomainFile::Redirect(target) => match read(folder, &target)? {
            DomainFile::Definition(settings) => Ok((target, *settings)),
            DomainFile::Redirect(next) => {
                Err(unknown(-3, format!("{name} redirects to {target}, which redirects again; point it at {next}")))
            }
        },
    }
}

/// The true name and the settings that an open in the domain `name` would get. It follows a redirect, and derives a
/// domain of dead letters that has no file from the one that it serves, as the catalog does.
///
/// # Errors
/// Why such an open would be refused.
pub fn resolve_domain(folder: Option<&Path>, name: &str) -> Result<(String, Settings), Status> {
    find(folder, name).or_else(|status| match dead_letter_origin(name) {
        Some(origin) if status.code == NO_SUCH_DOMAIN => {
            find(folder, &origin).map(|(origin, settings)| (dead_letter_domain(&origin), settings.for_dead_letters()))
        }
        _ => Err(status),
    })
}

/// The names that have a file, or the built-in ones.
pub(super) fn names(folder: Option<&Path>) -> Vec<String> {
    let Some(folder) = folder else { return BUILT_IN_DOMAINS.iter().map(|&name| name.to_owned()).collect() };
    let entries =
        [folder.to_owned(), folder.join("domains")].into_iter().flat_map(|it| it.read_dir()).flatten().flatten();
    let names = entries.filter_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(".json")?.to_owned()));
    names.filter(|name| tickspool_wire::is_valid_domain(name)).collect()
}

fn unknown(code: i32, text: String) -> Status {
    Status::new(StatusCategory::Unknown, code, text)
}

/// The file that defines the domain `name`, which must be a valid one: without a slash, it cannot leave the folder.
pub fn domain_file_path(folder: &Path, name: &str) -> Option<PathBuf> {
    let file = format!("{name}.json");
    // BlazingMQ is given the folder above the one with the files.
    [folder.join(&file), folder.join("domains").join(&file)].into_iter().find(|path| path.is_file())
}

/// What a domain file says, and the warnings that it draws.
///
/// # Errors
/// Why the broker refuses it.
pub fn read_domain_file(path: &Path) -> Result<(DomainFile, Vec<String>), String> {
    parse_domain_file(&read_limited(path).map_err(|error| error.to_string())?).map_err(|error| error.to_string())
}

fn read(folder: &Path, name: &str) -> Result<DomainFile, Status> {
    let file = format!("{name}.json");
    let Some(path) = domain_file_path(folder, name) else {
        return Err(unknown(
            NO_SUCH_DOMAIN,
            format!("there is no domain {name}; add {file} to the broker's --domains folder"),
        ));
    };
    match read_domain_file(&path) {
        Ok((domain, warnings)) => {
            warnings.iter().for_each(|warning| tracing::warn!("DOMAIN_FILE: {path:?}: {warning}"));
            Ok(domain)
        }
        Err(cause) => {
            tracing::error!("DOMAIN_FILE: {path:?} is refused: {}", tickspool_wire::printable(&cause));
            Err(Status::new(StatusCategory::Refused, -10, format!("the domain file {file} is refused: {cause}")))
        }
    }
}

fn read_limited(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)? as u64 > FILE_BYTES_MAX {
        return Err(io::Error::other(format!("it is larger than the limit of {} KiB", FILE_BYTES_MAX >> 10)));
    }
    Ok(bytes)
}
