//! `tickspool check`: reads configuration and domain files as the broker would, without starting it.

use std::fmt::{Display, Write as _};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use tickspool_core::{DomainFile, Mode, Settings};
use tickspool_journal::BUDGET_BYTES_MIN;
use tickspool_shard::runtime::{BrokerError, domain_file_path, read_domain_file};
use tickspool_wire::{Uri, is_valid_domain};

use crate::serve;

/// Check a configuration file and domain files, without starting a broker
///
/// It takes every flag of `serve`, and follows a configuration to its folder of domain files. It looks at neither the
/// host nor a data directory: `doctor` and `inspect` do. The status is 1 if the broker would refuse anything.
#[derive(clap::Args)]
#[command(
    arg_required_else_help = true,
    mut_args = serve::show_only(&["paths", "strict", "config", "domains"]),
    after_help = "Examples:
  tickspool check /etc/tickspool/tickspool.toml
  tickspool check --strict domains/"
)]
#[group(skip)]
pub(crate) struct Args {
    /// A configuration file (*.toml), a domain file, or a folder of domain files
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Fail on warnings too, such as a misspelt key
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    serve: serve::Args,
}

pub(crate) fn run(mut args: Args) -> anyhow::Result<()> {
    let mut findings = Findings::default();
    let (configs, domains): (Vec<_>, Vec<_>) = args.paths.iter().partition(|path| has_ending(path, "toml"));
    for path in configs {
        ensure!(args.serve.config.replace(path.clone()).is_none(), "give one configuration file at a time");
    }
    findings.check_config(args.serve);
    for path in domains {
        if path.is_dir() { findings.check_folder(path) } else { findings.check_domain(None, path) }
    }

    let Findings { text, errors, warnings } = findings;
    std::io::stdout().write_all(text.as_bytes())?;
    ensure!(errors == 0 && !(args.strict && warnings > 0), "{errors} error(s) and {warnings} warning(s)");
    Ok(())
}

#[derive(Default)]
struct Findings {
    text: String,
    errors: usize,
    warnings: usize,
}

impl Findings {
    fn check_config(&mut self, args: serve::Args) {
        let path = args.config.clone();
        let config = args.into_config().and_then(|config| {
            // Without --partitions the count is the data directory's, and at least one.
            let partitions = u32::from(config.partitions.unwrap_or(1));
            let bytes_min = BUDGET_BYTES_MIN * u64::from(partitions);
            ensure!(config.journal_bytes >= bytes_min, BrokerError::Budget { partitions, bytes_min });
            Ok(config)
        });
        match (config, path) {
            (Ok(config), path) => {
                if let Some(path) = path {
                    let (listen, data, cores) = (config.listen, &config.data_dirs, &config.cores);
                    self.add("ok", &path, format!("listens on {listen}, stores in {data:?}, runs on CPUs {cores:?}"));
                }
                config.domains.iter().for_each(|folder| self.check_folder(folder));
            }
            (Err(error), path) => {
                let (text, name) = (format!("{error:#}"), path.as_deref().unwrap_or(Path::new("the flags")));
                let named = format!("cannot use the configuration file {name:?}: ");
                self.error(name, text.strip_prefix(&named).unwrap_or(&text));
            }
        }
    }

    fn check_folder(&mut self, folder: &Path) {
        let entries = match folder.read_dir() {
            Ok(entries) => entries.chain(folder.join("domains").read_dir().into_iter().flatten()),
            Err(error) => return self.error(folder, error),
        };
        let mut paths = Vec::from_iter(entries.flatten().map(|entry| entry.path()).filter(|path| !path.is_dir()));
        paths.retain(|path| file_name(path).to_lowercase().contains(".json") && !file_name(path).starts_with('.'));
        paths.sort();
        if paths.is_empty() {
            self.warn(folder, "it has no <domain>.json, so every open would be refused");
        }
        paths.iter().for_each(|path| self.check_domain(Some(folder), path));
    }

    /// What a file says of other domains is checked only if its whole `folder` is.
    fn check_domain(&mut self, folder: Option<&Path>, path: &Path) {
        if let Some(folder) = folder {
            let name = file_name(path);
            let Some(domain) = name.strip_suffix(".json").filter(|domain| is_valid_domain(domain)) else {
                return self.warn(path, "it is never read: its name is not a domain's with .json after it");
            };
            if let Some(first) = domain_file_path(folder, domain).filter(|first| first != path) {
                return self.warn(path, format!("it is never read: {first:?} comes first"));
            }
        }
        let (file, warnings) = match read_domain_file(path) {
            Ok(read) => read,
            Err(cause) => return self.error(path, cause),
        };
        match file {
            DomainFile::Redirect(target) => match folder.and_then(|folder| fault_of_alias(folder, &target)) {
                Some(fault) => self.error(path, format!("it redirects to {target}, which {fault}")),
                None => self.add("ok", path, format!("an alias of {target}")),
            },
            DomainFile::Definition(settings) => {
                self.add("ok", path, summary(&settings));
                let letters = settings.dead_letter_queue.as_deref().and_then(|uri| Uri::parse(uri).ok());
                if let Some((folder, uri)) = folder.zip(letters)
                    && domain_file_path(folder, uri.domain()).is_none()
                {
                    self.warn(path, format!("its dead letters go to the domain {}, which has no file", uri.domain()));
                }
            }
        }
        warnings.iter().for_each(|warning| self.warn(path, warning));
    }

    fn warn(&mut self, path: &Path, text: impl Display) {
        self.warnings += 1;
        self.add("warning", path, text);
    }

    fn error(&mut self, path: &Path, text: impl Display) {
        self.errors += 1;
        self.add("error", path, text);
    }

    fn add(&mut self, verdict: &str, path: &Path, text: impl Display) {
        let _ = writeln!(self.text, "{}", serve::printable(&format!("{verdict:<9}{}: {text}", path.display())));
    }
}

fn fault_of_alias(folder: &Path, target: &str) -> Option<&'static str> {
    match domain_file_path(folder, target).map(|path| read_domain_file(&path)) {
        None => Some("has no file"),
        Some(Err(_)) => Some("is refused"),
        Some(Ok((DomainFile::Redirect(_), _))) => Some("redirects again"),
        Some(Ok((DomainFile::Definition(_), _))) => None,
    }
}

/// The settings that are most costly to get wrong, as the broker understands them.
fn summary(settings: &Settings) -> String {
    let mut mode = format!("{:?}", settings.mode).to_lowercase();
    if settings.mode == Mode::Fanout {
        mode += &format!(" to {:?}", Vec::from_iter(settings.apps.iter().map(|app| &app.name)));
    }
    let level = settings.durability.map_or("not on disk".to_owned(), |level| format!("at {level:?}").to_lowercase());
    let ttl = humantime::format_duration(std::time::Duration::from_secs(settings.ttl_seconds));
    let (messages, bytes) = (settings.queue_limits.messages, bytesize::ByteSize(settings.queue_limits.bytes));
    format!("{mode}, {level}, TTL {ttl}, up to {messages} messages and {bytes} a queue")
}

fn file_name(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

fn has_ending(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(ending))
}
