//! The value of `--subscription`: an expression, or `@FILE` for one that is too long for a command line.

use std::fs::File;
use std::io::Read;

use anyhow::ensure;
use tickspool_core::{EXPRESSION_BYTES_MAX, Expression, decode_text};

/// UTF-16 takes twice the bytes, and a mark.
const FILE_BYTES_MAX: usize = 2 * EXPRESSION_BYTES_MAX + 2;

/// No expression starts with `@`, so that can only mean a file.
pub(super) fn parse(argument: &str) -> anyhow::Result<String> {
    let Some(path) = argument.strip_prefix('@') else { return Ok(argument.to_owned()) };
    let mut bytes = Vec::new();
    File::open(path)?.take(FILE_BYTES_MAX as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= FILE_BYTES_MAX, "an expression may have {} KiB", EXPRESSION_BYTES_MAX >> 10);
    // The text names the subscription's group, so the way in which an editor saved it must not change it.
    let text = decode_text(&bytes)?.trim().replace("\r\n", "\n");
    ensure!(!text.is_empty(), "the file is empty; to take every message, leave out --subscription");
    Expression::compile(&text)?;
    Ok(text)
}
