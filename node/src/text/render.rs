//! Turns answers into tables for people and JSON for scripts. Control characters from clients are escaped.

use std::time::{Duration, UNIX_EPOCH};

use bytesize::ByteSize;
use serde::Serialize;
use serde_json::{Value as Json, json};
use tickspool_core::NodeId;
use tickspool_wire::admin::{
    Answer, ClientInfo, ClusterStatus, Concern, DomainChange, DomainInfo, QueueDetail, QueueSummary, Rights,
    ShardSample, Standing, UserList,
};
use tickspool_wire::printable;

use super::output::{Output, table};
use super::peek;
use super::words::{Encoding, HELP, View};

macro_rules! row {
    ($($cell:expr),* $(,)?) => { [$($cell.to_string()),*] };
}

/// An answer in one form.
pub fn render(answer: &Answer, view: View, encoding: Encoding) -> String {
    // To make both forms, and the JSON as a tree, would take most of the time of a list of 100,000 queues.
    let (Answer::Queues(all), View::Usual) = (answer, view) else { return lay_out(answer, view).encode(encoding) };
    let text = match encoding {
        Encoding::Text => Ok(queues(all)),
        Encoding::JsonCompact => serde_json::to_string(all),
        Encoding::JsonPretty => serde_json::to_string_pretty(all),
    };
    text.expect("answers have text for keys")
}

fn lay_out(answer: &Answer, view: View) -> Output {
    let result = |text: String| Output::new(text.clone(), &json!({ "result": text }));
    match (answer, view) {
        (_, View::Help) => Output::new(HELP, &json!({ "help": HELP })),
        (_, View::ClusterName) => Output::new("local", &["local"]),
        (_, View::Success) | (Answer::Done | Answer::BackupBegun(_) | Answer::BackupChunk(_), _) => {
            result("SUCCESS".to_owned())
        }
        (Answer::Pending { reason }, _) => result(format!("PENDING: {reason}")),
        (Answer::Config(json), _) => Output::new(settings(json), json),
        (Answer::Shards(samples), View::Storage) => storage(samples),
        (Answer::Shards(samples), _) => shards(samples),
        (Answer::Cluster(status), _) => cluster(status),
        (Answer::Domains(all), _) => domains(all),
        (Answer::Domain { domain: info, queues }, _) => domain(info, queues),
        (Answer::DomainFile(text), _) => Output::new(text, &serde_json::from_str::<Json>(text).unwrap_or_default()),
        (Answer::DomainChange(change), _) => domain_change(change),
        (Answer::Removed { name, alias_of: Some(target), .. }, _) => Output::new(
            format!("Removed the alias {name}; {target} is untouched"),
            &json!({ "purged": 0, "alias_of": target }),
        ),
        (Answer::Removed { name, purged, .. }, _) => {
            Output::new(format!("Purged {purged} message(s), and removed {name}"), &json!({ "purged": purged }))
        }
        (Answer::Queues(all), _) => Output::new(queues(all), all),
        (Answer::Queue(detail), _) => queue(detail),
        (Answer::Messages(page), View::PeekRest(sequence, bytes)) => peek::answer(page, Some((sequence, bytes))),
        (Answer::Messages(page), _) => peek::answer(page, None),
        (Answer::Purged(count), _) => Output::new(format!("Purged {count} message(s)"), &json!({ "purged": count })),
        (Answer::Redriven(report), _) => {
            let kept =
                report.kept.iter().map(|(reason, count)| format!("\n! {count} stay, since {}", printable(reason)));
            let text = format!("Returned {} dead letter(s){}", report.returned, String::from_iter(kept));
            Output::new(text, &json!({ "returned": report.returned, "kept": report.kept }))
        }
        (Answer::Deleted { uri }, _) => Output::new(format!("Deleted {uri}"), &json!({ "deleted": uri })),
        (Answer::Collected(count), _) => {
            Output::new(format!("Collected {count} queue(s)"), &json!({ "collected": count }))
        }
        (Answer::Users(list), _) => users(list),
        (Answer::UserChanged { user, unreached }, _) => {
            let text = format!("The change to {} is in force\n", printable(user))
                + &silence(unreached, "will follow it once it is back");
            Output::new(text, &json!({ "user": user, "unreached": unreached }))
        }
        (Answer::Clients { clients: all, unreached }, _) => clients("", all, unreached),
        (Answer::Disconnected { clients: all, unreached }, _) => {
            clients(&format!("Disconnected {} client(s)\n\n", all.len()), all, unreached)
        }
    }
}

fn or_dash(cell: Option<impl ToString>) -> String {
    cell.map_or("-".to_owned(), |cell| cell.to_string())
}

fn age(millis: Option<u64>) -> String {
    millis.map_or("-".to_owned(), |millis| humantime::format_duration(Duration::from_secs(millis / 1000)).to_string())
}

/// A setting as JSON would have it, but with its text as it was typed, since subscriptions often have quotes in them.
fn plain(value: &Json) -> String {
    match value {
        Json::String(text) => printable(text),
        Json::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(plain)).join(", ")),
        Json::Object(fields) => {
            let fields = fields.iter().map(|(name, value)| format!("{}: {}", printable(name), plain(value)));
            format!("{{{}}}", Vec::from_iter(fields).join(", "))
        }
        other => other.to_string(),
    }
}

fn word(value: &impl Serialize) -> String {
    json!(value).as_str().unwrap_or("none").to_owned()
}

fn settings(json: &Json) -> String {
    table(["SETTING", "VALUE"], json.as_object().into_iter().flatten().map(|(name, value)| row![name, plain(value)]))
}

fn silence(nodes: &[NodeId], consequence: &str) -> String {
    nodes.iter().map(|node| format!("! node {node} has not answered, and {consequence}\n")).collect()
}

fn cluster(status: &ClusterStatus) -> Output {
    let mut rows = Vec::new();
    for (number, partition) in status.partitions.iter().enumerate() {
        for replica in &partition.nodes {
            let role = match replica.standing {
                _ if partition.leader == Some(replica.node) => "leader",
                Standing::Voter => "follower",
                Standing::Learner => "learner",
                Standing::Leaving => "leaving",
                Standing::Outsider => "outsider",
            };
            let state = match (replica.last_entry, replica.concern) {
                (None, _) => "down",
                (_, Some(Concern::OldCopy)) => "old-copy",
                (_, Some(Concern::Diverged)) => "diverged",
                _ if partition.behind.contains(&replica.node) => "behind",
                _ => "up",
            };
            let entry = replica.last_entry.map_or("-".to_owned(), |entry| entry.to_string());
            rows.push(row![number, partition.term, replica.node, role, state, entry]);
        }
    }
    let verdict = match status.partitions.iter().any(|partition| partition.leader.is_none()) {
        true => format!("unavailable: {}", status.problems.join("; ")),
        false if status.healthy => "healthy".to_owned(),
        false => format!("degraded: {}", status.problems.join("; ")),
    };
    Output::new(
        table(["PARTITION", "TERM", "NODE", "ROLE", "STATE", "LAST ENTRY"], rows) + "\n" + &verdict + "\n",
        status,
    )
}

fn users(list: &UserList) -> Output {
    let patterns = |patterns: &[String]| if patterns.is_empty() { "-".to_owned() } else { patterns.join(",") };
    let row = |name: String, rights: &Rights| {
        [name, patterns(&rights.read), patterns(&rights.write), patterns(&rights.admin)]
    };
    let rows = list.users.iter().map(|(name, rights)| row(printable(name), rights));
    let anonymous = row("(anonymous, on this node)".to_owned(), &list.anonymous);
    Output::new(table(["USER", "READ", "WRITE", "ADMIN"], rows.chain([anonymous])), list)
}

fn clients(heading: &str, clients: &[ClientInfo], unreached: &[NodeId]) -> Output {
    let rows = clients.iter().map(|it| {
        let more =
            Some(it.queue_count - it.queues.len()).filter(|&more| more > 0).map(|more| format!(" and {more} more"));
        let (user, queues) =
            (it.user.as_ref().map_or("-".to_owned(), printable), it.queues.join(" ") + &more.unwrap_or_default());
        row![
            it.node,
            it.address,
            printable(&it.process),
            it.pid,
            user,
            age(Some(it.connected_seconds * 1000)),
            printable(queues)
        ]
    });
    let text = table(["NODE", "ADDRESS", "PROCESS", "PID", "USER", "CONNECTED", "QUEUES"], rows)
        + &silence(unreached, "its clients are left out");
    Output::new(heading.to_owned() + &text, &json!({ "clients": clients, "unreached": unreached }))
}

fn domain_change(change: &DomainChange) -> Output {
    let mut lines = vec![match (change.is_new, change.settings.is_empty(), change.is_applied) {
        (true, _, true) => format!("Created {}", change.name),
        (true, _, false) => format!("This would create {}", change.name),
        (_, true, _) => format!("{} is unchanged", change.name),
        (.., true) => format!("Changed {}:", change.name),
        (.., false) => format!("This would change {}:", change.name),
    }];
    lines.extend(change.settings.iter().map(|setting| format!("  {setting}")));
    lines.extend(
        (change.is_applied && !change.risks.is_empty()).then(|| format!("Dropped {} message(s)", change.dropped)),
    );
    lines.extend((!change.is_applied && !change.risks.is_empty()).then(|| format!("! {change}")));
    lines.extend(change.warnings.iter().map(|warning| format!("! {warning}")));
    let mut output = Output::new(String::from_iter(lines.iter().map(|line| printable(line) + "\n")), change);
    if change.is_applied {
        output.json["result"] = "SUCCESS".into();
    }
    output
}

fn shards(samples: &[ShardSample]) -> Output {
    let rows = samples.iter().map(|it| {
        let (turns, led) = (it.turns.counts.iter().sum::<u64>(), it.partitions.iter().filter(|it| it.leader.is_some()));
        let (busy, longest) =
            (format!("{:.1}s", it.turns.sum_seconds), format!("{:.2}ms", it.longest_turn_seconds * 1e3));
        row![it.node, it.shard, it.connections, led.count(), turns, busy, longest, it.hops]
    });
    let headings = ["NODE", "SHARD", "CLIENTS", "LEADS", "TURNS", "BUSY", "LONGEST TURN", "HOPS"];
    Output::new(table(headings, rows), &json!({ "shards": samples }))
}

fn storage(samples: &[ShardSample]) -> Output {
    let partitions =
        || samples.iter().flat_map(|shard| shard.partitions.iter().map(|partition| (shard.node, partition)));
    let rows = partitions().map(|(node, it)| {
        let padding = format!("{}%", it.padding_bytes * 100 / it.written_bytes.max(1));
        row![
            node,
            it.partition,
            ByteSize(it.live_bytes),
            ByteSize(it.retained_bytes),
            ByteSize(it.allocated_bytes),
            ByteSize(it.budget_bytes),
            padding
        ]
    });
    let json = partitions().map(|(node, it)| {
        json!({ "node": node, "partition": it.partition, "live_bytes": it.live_bytes, "retained_bytes": it.retained_bytes, "allocated_bytes": it.allocated_bytes, "budget_bytes": it.budget_bytes })
    });
    Output::new(
        table(["NODE", "PARTITION", "LIVE", "RETAINED", "ON DISK", "BUDGET", "PADDING"], rows),
        &Vec::from_iter(json),
    )
}

fn domains(domains: &[DomainInfo]) -> Output {
    let rows = domains.iter().map(|it| {
        let mode = if it.is_removed { "being removed".to_owned() } else { word(&it.mode) };
        row![
            it.name,
            mode,
            word(&it.durability),
            it.queue_count,
            it.stored.messages,
            ByteSize(it.stored.bytes),
            it.retained.messages,
            it.last_values.messages,
            it.aliases.join(",")
        ]
    });
    Output::new(
        table(["DOMAIN", "MODE", "DURABILITY", "QUEUES", "MESSAGES", "BYTES", "RETAINED", "KEYS", "ALIASES"], rows),
        &domains,
    )
}

fn domain(domain: &DomainInfo, its_queues: &[QueueSummary]) -> Output {
    let DomainInfo { name, stored, retained, last_values, limit, .. } = domain;
    let (bytes, bytes_max) = (ByteSize(stored.bytes + last_values.bytes), ByteSize(limit.bytes));
    let messages = stored.messages + last_values.messages;
    let mut usage = format!("{name} holds {messages} of {} messages, and {bytes} of {bytes_max}\n", limit.messages);
    if last_values.messages > 0 {
        usage += &format!("{} of those are last values, of {}\n", last_values.messages, ByteSize(last_values.bytes));
    }
    if retained.messages > 0 {
        usage +=
            &format!("outside its quota it retains {} messages, of {}\n", retained.messages, ByteSize(retained.bytes));
    }
    let mut output = Output::new([usage, settings(&domain.settings), queues(its_queues)].join("\n"), domain);
    output.json["queues"] = json!(its_queues);
    output
}

fn queues(queues: &[QueueSummary]) -> String {
    let rows = queues.iter().map(|it| {
        let unconfirmed = it.apps.iter().map(|app| app.unconfirmed).sum::<u64>();
        row![
            it.uri(),
            it.partition,
            it.stored.messages,
            ByteSize(it.stored.bytes),
            unconfirmed,
            age(it.oldest_age_ms),
            it.producers,
            it.consumers
        ]
    });
    let headings = ["QUEUE", "PARTITION", "MESSAGES", "BYTES", "UNCONFIRMED", "OLDEST", "PRODUCERS", "CONSUMERS"];
    table(headings, rows) + &feeds(queues)
}

/// A second table, for the queues that have a feed's figures.
fn feeds(queues: &[QueueSummary]) -> String {
    let date = |nanos| humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(nanos));
    let rows = Vec::from_iter(queues.iter().filter(|it| it.is_feed()).map(|it| {
        [
            it.uri(),
            or_dash(it.retained.map(|it| it.usage.messages)),
            or_dash(it.retained.map(|it| ByteSize(it.usage.bytes))),
            or_dash(it.retained.filter(|it| it.usage.messages > 0).map(|it| it.oldest)),
            or_dash(it.retained.and_then(|it| it.oldest_arrival_ns).map(date)),
            or_dash(it.last_values.map(|it| it.messages)),
            or_dash(it.last_values.map(|it| ByteSize(it.bytes))),
            or_dash(it.reader_lag_max),
        ]
    }));
    let headings = ["FEED", "RETAINED", "BYTES", "FIRST", "SINCE", "KEYS", "VALUE BYTES", "LAG"];
    if rows.is_empty() { String::new() } else { "\n".to_owned() + &table(headings, rows) }
}

fn queue(detail: &QueueDetail) -> Output {
    let mut parts = vec![queues(std::slice::from_ref(&detail.summary))];
    let apps = detail.summary.apps.iter().map(|app| row![app.name, app.backlog, app.unconfirmed, app.consumers]);
    parts.extend((apps.len() > 0).then(|| table(["APP", "BACKLOG", "UNCONFIRMED", "CONSUMERS"], apps)));
    let windows = detail.consumers.iter().flat_map(|consumer| {
        let address = consumer.address.map_or("-".to_owned(), |address| address.to_string());
        let windows = consumer.subscriptions.iter().map(move |it| {
            let state = [(!consumer.is_reading, "not reading"), (it.is_full, "full"), (true, "ready")]
                .into_iter()
                .find(|it| it.0);
            let window = format!("{} of {}", it.used.messages, it.window.messages);
            row![it.priority, window, state.map_or("", |it| it.1), printable(&it.expression)]
        });
        let none = consumer.subscriptions.is_empty().then(|| row!["-", "-", "not configured", ""]);
        windows.chain(none).map(move |[priority, window, state, text]| {
            let app = or_dash(Some(&consumer.app).filter(|app| !app.is_empty()));
            row![app, address, consumer.pid, priority, window, state, or_dash(consumer.lag), text]
        })
    });
    let headings = ["APP", "CONSUMER", "PID", "PRIORITY", "WINDOW", "STATE", "LAG", "SUBSCRIPTION"];
    parts.extend((!detail.consumers.is_empty()).then(|| table(headings, windows)));
    let mut notes = String::new();
    let letters = (detail.dead_letters > 0)
        .then(|| format!("{} poison messages wait for their destination", detail.dead_letters));
    let keyless = Some(detail.summary.counters.keyless).filter(|&count| count > 0);
    let keyless = keyless.map(|count| format!("{count} messages were posted without the domain's key"));
    notes.extend(detail.findings.iter().chain(&letters).chain(&keyless).map(|finding| format!("! {finding}\n")));
    parts.extend((!notes.is_empty()).then_some(notes));
    Output::new(parts.join("\n"), detail)
}
