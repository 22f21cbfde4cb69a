//! `tickspool check`: reads configuration and domain files as the broker would, without starting it.

mod domains;
mod findings;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use tickspool_node::Access;
use tickspool_node::runtime::check_certificates;
use tickspool_wire::admin::Rights;

use self::findings::Findings;
use crate::serve::{self, AccessMissing};

/// Check a configuration file and domain files, without starting a broker
///
/// It takes every flag of `serve`, and follows a configuration to its folder of domain files. It changes nothing. Run it
/// where the broker will run, since it holds the settings against this machine's CPUs, addresses and limits, and against
/// the data directories. The status is 1 if the broker would refuse anything.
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
    let (configs, domain_paths): (Vec<_>, Vec<_>) = args.paths.iter().partition(|path| has_ending(path, "toml"));
    for path in configs {
        ensure!(args.serve.config.replace(path.clone()).is_none(), "give one configuration file at a time");
    }
    // Domain files alone can be checked anywhere, even where the default settings would not work.
    if domain_paths.is_empty() || !args.serve.is_empty() {
        check_config(args.serve, &mut findings);
    }
    for path in domain_paths {
        if path.is_dir() {
            domains::check_folder(path, &mut findings)
        } else {
            domains::check_file(path, None, &mut findings)
        }
    }

    let Findings { text, errors, warnings } = findings;
    std::io::stdout().write_all(text.as_bytes())?;
    ensure!(errors == 0 && !(args.strict && warnings > 0), "{errors} error(s) and {warnings} warning(s)");
    Ok(())
}

fn check_config(args: serve::Args, findings: &mut Findings) {
    let path = args.config.clone().unwrap_or("the flags".into());
    let config = match args.into_config() {
        Ok(config) => config,
        Err(error) if error.is::<AccessMissing>() => {
            let text = error.to_string();
            let (cause, lines_to_add) = text.split_once('\n').unwrap_or((&text, ""));
            findings.error(&path, cause);
            return findings.text += &format!("{lines_to_add}\n\n");
        }
        Err(error) => {
            let (text, named) = (format!("{error:#}"), format!("cannot use the configuration file {path:?}: "));
            return findings.error(&path, text.strip_prefix(&named).unwrap_or(&text));
        }
    };
    match config.validate() {
        Ok(clients) => {
            let tls = config.tls.as_ref().and_then(|tls| tls.listen).map(|address| format!("tls://{address}"));
            let ipc = config.ipc.as_ref().map(|ipc| format!("ipc:{}", ipc.path.display()));
            let listen = Vec::from_iter(config.listen.map(|it| it.to_string()).into_iter().chain(tls).chain(ipc));
            let (listen, data, cores) = (listen.join(" and "), &config.data_dirs, &config.cores);
            let text = format!("listens on {listen} for {clients} clients, stores in {data:?}, runs on CPUs {cores:?}");
            findings.ok(&path, text);
        }
        Err(error) => findings.error(&path, error),
    }
    match config.tls.as_ref().map(check_certificates) {
        Some(Ok(validities)) => {
            for (index, validity) in validities.iter().enumerate() {
                if validity.needs_attention() {
                    findings.warn(&path, validity);
                } else if index == 0 {
                    findings.ok(&path, validity);
                }
            }
        }
        Some(Err(error)) => findings.error(&path, error),
        None if config.guards_metrics() => {
            findings.warn(&path, "--admin-listen is not loopback, so /metrics needs --tls-cert, or --open-metrics");
        }
        None => {}
    }
    let Access { anonymous, users, .. } = &config.access;
    if users.is_empty() && *anonymous == Rights::default() {
        findings.warn(
            &path,
            "its [access] gives nobody any right, so every open would be refused unless the cluster has users already",
        );
    }
    // A folder that cannot be read is among the faults that the broker's own validation reports.
    for folder in config.domains.iter().filter(|folder| folder.read_dir().is_ok()) {
        domains::check_folder(folder, findings);
    }
}

fn has_ending(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(ending))
}
