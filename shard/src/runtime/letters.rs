//! Saves the poison messages of a domain that has no dead-letter queue.

use std::fmt::Write;
use std::io;
use std::path::Path;

use tickspool_core::DeadLetter;
use tickspool_wire::{Properties, Transcoder, Value};

use super::directory::{make_folder, write_durably};

/// Writes the payload to one file and all else to another. A letter that comes twice has the same name both times.
pub(super) fn save(data_directory: &Path, letter: &DeadLetter) -> io::Result<()> {
    let folder = data_directory.join("dead-letters");
    make_folder(&folder)?;
    // A domain's name can be longer than a file's, so the name holds numbers alone.
    let name = format!("{}-{}-{}", letter.number, letter.source.partition, letter.source.queue);

    let mut transcoder = Transcoder::new();
    let (format, data) = transcoder.expand(letter.format, &letter.data).unwrap_or((letter.format, &letter.data));
    let properties = Properties::parse(data, format.style).unwrap_or_default();
    let mut text = format!("queue: {}\nguid: {}\ncompression: {:?}\n", letter.origin, letter.guid, format.compression);
    for (name, value) in properties {
        let name = name.escape_ascii();
        let _ = match value {
            Value::String(bytes) | Value::Binary(bytes) => {
                writeln!(text, "property {name}: \"{}\"", bytes.escape_ascii())
            }
            Value::Bool(value) => writeln!(text, "property {name}: {value}"),
            integer => writeln!(text, "property {name}: {}", integer.as_i64().unwrap_or_default()),
        };
    }
    write_durably(&folder.join(format!("{name}.payload")), &data[properties.area_len()..])?;
    write_durably(&folder.join(format!("{name}.txt")), text.as_bytes())
}
