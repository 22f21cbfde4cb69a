//! `tickspool inspect`: verifies a stopped data directory, or shows the messages in it.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytesize::ByteSize;
use serde_json::{Map, Value as Json, json};
use tickspool_core::offline::{CatalogSummary, QueueSummary, StoredMessage};
use tickspool_core::{Binding, PartitionId, Timestamp};
use tickspool_offline::{Filter, Finding, Inspection, Inspector, PartitionSummary};
use tickspool_wire::admin::Retained;
use tickspool_wire::{Guid, Properties, Transcoder, Uri, Value, printable};

use crate::exact_json::ExactJson;
use crate::terminal::unless_reader_left;

/// Verify a stopped data directory, or show the messages in it. It changes nothing
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tickspool inspect ./tickspool-data\n  \
    tickspool inspect ./tickspool-data --dump --queue bmq://local.priority/orders --since 2026-03-02T09:30:00Z")]
pub(crate) struct Args {
    /// The broker's --data-dir
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// List the stored messages instead of verifying everything. Each filter implies it
    #[arg(long)]
    list: bool,
    /// Like --list, with each message's properties and payload
    #[arg(long)]
    dump: bool,
    /// Only the messages of this queue
    #[arg(long, value_name = "URI", value_parser = parse_queue)]
    queue: Option<String>,
    /// Only the messages with this GUID, in 32 hex digits
    #[arg(long, value_parser = parse_guid)]
    guid: Option<Guid>,
    /// Only messages that arrived at this time or later, in UTC: 2026-03-02T09:30:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Only messages that arrived before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    /// Print JSON: one object for a verification, or one line for each message
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let inspector = Inspector::open(&args.directory)?;
    let mut out = BufWriter::new(io::stdout().lock());
    let has_filter = args.queue.is_some() || args.guid.is_some() || args.since.is_some() || args.until.is_some();
    let (damage, written) = if args.list || args.dump || has_filter {
        let arrival = args.since.unwrap_or_default()..args.until.unwrap_or(Timestamp(u64::MAX));
        let (mut transcoder, mut written) = (Transcoder::new(), Ok(()));
        let damage = inspector.messages(&Filter { queue: args.queue, guid: args.guid, arrival }, |queue, stored| {
            let contents = args.dump.then(|| Contents::of(stored, &mut transcoder));
            let write = if args.json { write_message_json } else { write_message };
            written = write(&mut out, queue, stored, contents);
            written.is_ok()
        })?;
        (damage, written)
    } else {
        let inspection = inspector.verify()?;
        let written = match args.json {
            true => writeln!(out, "{:#}", inspection_json(&inspection)),
            false => write_inspection(&mut out, &inspection),
        };
        (inspection.damage, written)
    };
    written.and_then(|()| out.flush()).or_else(unless_reader_left).context("cannot write to standard output")?;
    let Some((first, others)) = damage.split_first() else { return Ok(()) };
    let others = if others.is_empty() { String::new() } else { format!(", and in {} more places", others.len()) };
    bail!("{:?} is damaged: {first}{others}; `tickspool salvage --dry-run` says what that costs", args.directory)
}

fn write_inspection(out: &mut impl Write, inspection: &Inspection) -> io::Result<()> {
    for partition in &inspection.partitions {
        let PartitionSummary { id, log_segments, cold_segments, checkpoint_segments, .. } = partition;
        let [disk, live, segment] =
            [partition.disk_bytes, partition.live_bytes, inspection.segment_bytes.into()].map(ByteSize);
        let retained = Some(partition.retained_bytes).filter(|&bytes| bytes > 0);
        let retained = retained.map(|bytes| format!(", {} retained", ByteSize(bytes))).unwrap_or_default();
        let checkpoint =
            partition.checkpoint_index.map_or("no checkpoint".into(), |it| format!("a checkpoint at {it}"));
        match partition.last_index {
            Some(last) => writeln!(
                out,
                "partition {id}: {disk} on disk, {live} live{retained}; {last} log entries, {checkpoint}"
            )?,
            None => writeln!(out, "partition {id}: {disk} on disk; too damaged to show its queues")?,
        }
        writeln!(
            out,
            "  segments of {segment}: {log_segments} log, {cold_segments} cold, {checkpoint_segments} checkpoint"
        )?;
        partition.queues.iter().try_for_each(|queue| write_queue(out, queue))?;
    }
    for (label, names) in catalog_lists(&inspection.catalog).iter().filter(|(_, names)| !names.is_empty()) {
        writeln!(out, "{label}: {}", printable(names.join(", ")))?;
    }
    if inspection.is_replica {
        writeln!(out, "note: this is one replica of several, so its newest entries may not be committed")?;
    }
    let mut without_data = inspection.partitions.iter().filter(|partition| partition.lacks_data);
    without_data.try_for_each(|partition| writeln!(out, "note: {}", no_data_note(&partition.id)))?;
    inspection.notes.iter().try_for_each(|note| writeln!(out, "note: {note}"))?;
    inspection.damage.iter().try_for_each(|damage| writeln!(out, "DAMAGED: {damage}"))?;
    if inspection.damage.is_empty() { writeln!(out, "no damage found") } else { Ok(()) }
}

fn catalog_lists(catalog: &CatalogSummary) -> [(&'static str, Vec<String>); 4] {
    let [mut domains, mut aliases, mut removed] = Default::default();
    for (name, binding) in &catalog.names {
        match binding {
            Binding::Domain | Binding::DeadLetters => Vec::push(&mut domains, name.clone()),
            Binding::Alias(target) => Vec::push(&mut aliases, format!("{name} -> {target}")),
            Binding::Removed => Vec::push(&mut removed, name.clone()),
        }
    }
    [("domains", domains), ("aliases", aliases), ("removed", removed), ("users", catalog.users.clone())]
}

fn write_queue(out: &mut impl Write, queue: &QueueSummary) -> io::Result<()> {
    let (uri, usage) = (&queue.uri, queue.usage);
    let retained = queue.retained.filter(|retained| retained.usage.messages > 0);
    let values = queue.last_values.filter(|values| values.messages > 0);
    match queue.oldest {
        Some((sequence, arrival)) => {
            let (messages, bytes, arrival) = (usage.messages, ByteSize(usage.bytes), time(arrival));
            writeln!(out, "  {uri}: {messages} messages, {bytes}; the oldest is {sequence}, from {arrival}")?;
            queue.pending.iter().try_for_each(|(app, count)| writeln!(out, "    pending for {app:?}: {count}"))?;
        }
        None if retained.is_some() || values.is_some() => writeln!(out, "  {uri}: nothing pending")?,
        None => writeln!(out, "  {uri}: {}", if queue.is_journaled { "empty" } else { "keeps nothing on disk" })?,
    }
    if let Some(Retained { oldest, oldest_arrival_ns, usage }) = retained {
        let (bytes, arrival) = (ByteSize(usage.bytes), time(Timestamp(oldest_arrival_ns.unwrap_or(0))));
        writeln!(out, "    retained: {} messages, {bytes}; the oldest is {oldest}, from {arrival}", usage.messages)?;
    }
    if let Some(values) = values {
        writeln!(out, "    last values: {} keys, {}", values.messages, ByteSize(values.bytes))?;
    }
    if queue.dead_letters > 0 { writeln!(out, "    dead letters to send: {}", queue.dead_letters) } else { Ok(()) }
}

fn inspection_json(inspection: &Inspection) -> Json {
    let retained = |it: Retained| {
        let oldest = it.oldest_arrival_ns.map(|at| json!({ "sequence": it.oldest, "arrival": time(Timestamp(at)) }));
        json!({ "messages": it.usage.messages, "bytes": it.usage.bytes, "oldest": oldest })
    };
    let queue = |queue: &QueueSummary| {
        json!({
            "uri": queue.uri,
            "mode": queue.mode,
            "journaled": queue.is_journaled,
            "messages": queue.usage.messages,
            "bytes": queue.usage.bytes,
            "oldest": queue.oldest.map(|(sequence, at)| json!({ "sequence": sequence.0, "arrival": time(at) })),
            "next_sequence": queue.next.0,
            "pending": Map::from_iter(queue.pending.iter().map(|(app, count)| (app.clone(), json!(count)))),
            "dead_letters": queue.dead_letters,
            "retained": queue.retained.map(retained),
            "last_values": queue.last_values,
        })
    };
    let partition = |partition: &PartitionSummary| {
        json!({
            "partition": partition.id.0,
            "disk_bytes": partition.disk_bytes,
            "live_bytes": partition.live_bytes,
            "retained_bytes": partition.retained_bytes,
            "log_segments": partition.log_segments,
            "cold_segments": partition.cold_segments,
            "checkpoint_segments": partition.checkpoint_segments,
            "checkpoint_index": partition.checkpoint_index,
            "last_index": partition.last_index,
            "hollow": partition.lacks_data,
            "queues": Vec::from_iter(partition.queues.iter().map(queue)),
        })
    };
    json!({
        "segment_bytes": inspection.segment_bytes,
        "replica": inspection.is_replica,
        "partitions": Vec::from_iter(inspection.partitions.iter().map(partition)),
        "catalog": Json::from_iter(catalog_lists(&inspection.catalog)),
        "damage": findings_json(&inspection.damage),
        "notes": findings_json(&inspection.notes),
    })
}

pub(crate) fn no_data_note(partition: &PartitionId) -> String {
    format!("partition {partition} holds no data, since this replica was waiting for its leader's")
}

pub(crate) fn findings_json(findings: &[Finding]) -> Json {
    findings
        .iter()
        .map(|Finding { file, offset, cause }| json!({ "file": file, "offset": offset, "cause": cause }))
        .collect()
}

/// A message as its consumer would see it.
struct Contents<'a> {
    properties: Properties<'a>,
    payload: &'a [u8],
    /// The broker takes compressed data unseen, so a producer can have stored some that does not expand.
    is_still_compressed: bool,
}

impl<'a> Contents<'a> {
    fn of(stored: &StoredMessage<'a>, transcoder: &'a mut Transcoder) -> Self {
        let (format, data) = (stored.message.format, stored.message.data);
        let expanded = transcoder.expand(format, data);
        let (is_still_compressed, (format, data)) = (expanded.is_err(), expanded.unwrap_or((format, data)));
        let properties = Properties::parse(data, format.style).unwrap_or_default();
        Self { properties, payload: &data[properties.area_len()..], is_still_compressed }
    }
}

fn write_message(
    out: &mut dyn Write,
    queue: &QueueSummary,
    stored: &StoredMessage<'_>,
    contents: Option<Contents<'_>>,
) -> io::Result<()> {
    let (guid, bytes) = (stored.message.guid, stored.message.data.len());
    write!(out, "{} {} {guid} {} {bytes} bytes", queue.uri, stored.sequence, time(stored.arrival))?;
    for (app, attempts) in stored.pending() {
        write!(out, ", pending for {app:?}")?;
        if attempts > 0 {
            write!(out, " after {attempts} failed deliveries")?;
        }
    }
    let uses = [(stored.is_retained, ", retained"), (stored.is_last_value, ", last value")];
    writeln!(out, "{}", String::from_iter(uses.iter().filter(|it| it.0).map(|it| it.1)))?;
    let Some(contents) = contents else { return Ok(()) };
    for (name, value) in contents.properties {
        write!(out, "  {} = ", escaped(name))?;
        match value {
            Value::String(bytes) | Value::Binary(bytes) => writeln!(out, "\"{}\"", escaped(bytes))?,
            other => writeln!(out, "{}", property_json(other))?,
        }
    }
    let label = if contents.is_still_compressed { "payload, which does not expand" } else { "payload" };
    writeln!(out, "  {label}: \"{}\"", escaped(contents.payload))
}

/// A dump may be all that is left of a message, so it is written between quotes in a form that gives back every byte.
fn escaped(bytes: &[u8]) -> String {
    bytes.escape_ascii().to_string().replace("\\'", "'")
}

fn write_message_json(
    out: &mut dyn Write,
    queue: &QueueSummary,
    stored: &StoredMessage<'_>,
    contents: Option<Contents<'_>>,
) -> io::Result<()> {
    let mut properties = None;
    let mut message = json!({
        "queue": queue.uri,
        "sequence": stored.sequence.0,
        // It has more digits than a reader that uses floats keeps.
        "epoch": stored.epoch.to_string(),
        "guid": stored.message.guid.to_string(),
        "arrival": time(stored.arrival),
        "bytes": stored.message.data.len(),
        "compression": format!("{:?}", stored.message.format.compression).to_lowercase(),
        "pending": Vec::from_iter(stored.pending().map(|(app, attempts)| json!({ "app": app, "attempts": attempts }))),
        "retained": stored.is_retained,
        "last_value": stored.is_last_value,
    });
    if let Some(contents) = contents {
        let property = |(name, value)| (String::from_utf8_lossy(name).into_owned(), property_json(value));
        properties = Some(("properties", ExactJson::Object(contents.properties.into_iter().map(property).collect())));
        message[if contents.is_still_compressed { "compressed_payload" } else { "payload" }] =
            text_json(contents.payload);
    }
    writeln!(out, "{}", ExactJson::extend(message, properties))
}

fn property_json(value: Value<'_>) -> ExactJson {
    ExactJson::Plain(match value {
        Value::Decimal(number) => return ExactJson::decimal(number),
        Value::Bool(value) => json!(value),
        Value::String(bytes) => text_json(bytes),
        Value::Binary(bytes) => json!({ "base64": BASE64.encode(bytes) }),
        integer => json!(integer.as_i64()),
    })
}

fn text_json(bytes: &[u8]) -> Json {
    str::from_utf8(bytes).map_or_else(|_| json!({ "base64": BASE64.encode(bytes) }), Json::from)
}

fn time(time: Timestamp) -> String {
    humantime::format_rfc3339_nanos(UNIX_EPOCH + Duration::from_nanos(time.0)).to_string()
}

fn parse_time(text: &str) -> Result<Timestamp, String> {
    let time = humantime::parse_rfc3339_weak(text).map_err(|error| format!("{error}; write 2026-03-02T09:30:00Z"))?;
    Ok(Timestamp(0) + time.duration_since(UNIX_EPOCH).unwrap_or_default())
}

fn parse_guid(text: &str) -> Result<Guid, &'static str> {
    let is_hex = text.len() == 32 && text.bytes().all(|digit| digit.is_ascii_hexdigit());
    let bits = u128::from_str_radix(text, 16).ok().filter(|_| is_hex).ok_or("give 32 hex digits")?;
    Ok(Guid(bits.to_be_bytes()))
}

fn parse_queue(text: &str) -> Result<String, String> {
    match Uri::parse(text).map_err(|error| error.to_string())? {
        uri if uri.app_id().is_some() => {
            Err("leave out ?id=; each message shows the apps that it is pending for".into())
        }
        uri => Ok(uri.canonical().to_owned()),
    }
}
