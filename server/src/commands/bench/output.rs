//! Where the results of `tickspool bench` go: standard output, and the files that the flags name.

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tickspool_bench::{Report, Sweep};

use super::args::Args;

/// A flag's file, if it was given, and what makes its contents.
type File<'a> = (&'a Option<PathBuf>, &'a dyn Fn(&mut Vec<u8>) -> io::Result<()>);

/// Finds a mistyped path before the run, and not after it.
pub(super) fn check_destinations(args: &Args) -> anyhow::Result<()> {
    let paths = Vec::from_iter([&args.json, &args.hdr, &args.svg, &args.timeline].into_iter().flatten());
    for (index, path) in paths.iter().enumerate() {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        ensure!(folder.is_dir(), "cannot write {path:?}: there is no folder {folder:?}");
        ensure!(!path.is_dir(), "cannot write {path:?}: it is a folder");
        let is_device = path.exists() && !path.is_file();
        ensure!(is_device || !paths[..index].contains(path), "cannot write {path:?}: two flags name it");
    }
    Ok(())
}

pub(super) fn publish_run(args: &Args, report: &Report) -> anyhow::Result<()> {
    let colored = io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let files: [File<'_>; 3] = [
        (&args.hdr, &|bytes| report.write_histogram_log(bytes)),
        (&args.svg, &|bytes| bytes.write_all(report.svg().as_bytes())),
        (&args.timeline, &|bytes| bytes.write_all(report.timeline_svg().as_bytes())),
    ];
    publish(args, &report.text(colored), &report.json(), &files)
}

pub(super) fn publish_sweep(args: &Args, sweep: &Sweep) -> anyhow::Result<()> {
    let files: [File<'_>; 2] = [
        (&args.hdr, &|bytes| sweep.write_histogram_log(bytes)),
        (&args.svg, &|bytes| bytes.write_all(sweep.svg().as_bytes())),
    ];
    publish(args, &sweep.text(), &sweep.json(), &files)
}

/// Tries every output, so that one failure does not cost the others.
pub(super) fn publish(args: &Args, text: &str, json: &str, files: &[File<'_>]) -> anyhow::Result<()> {
    let prints_json = args.json.as_deref() == Some(Path::new("-"));
    let printed = if prints_json { json } else { text };
    let mut result = io::stdout().write_all(printed.as_bytes()).context("cannot write to standard output");
    let json_file: File<'_> = (if prints_json { &None } else { &args.json }, &|bytes| bytes.write_all(json.as_bytes()));
    for (path, make) in [json_file].iter().chain(files) {
        if let Some(path) = path {
            let mut contents = Vec::new();
            let written = make(&mut contents).and_then(|()| fs::write(path, contents));
            result = result.and(written.with_context(|| format!("cannot write {path:?}")));
        }
    }
    result
}
