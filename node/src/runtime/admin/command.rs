//! The admin commands' grammar: BlazingMQ's, and a few more in its style. Keywords ignore case.

use tickspool_core::admin::PeekStart;
use tickspool_wire::{Uri, is_valid_domain};

use tickspool_shard::NodeId;

pub(super) const HELP: &str = "\
Each may follow ENCODING TEXT, ENCODING JSON_COMPACT or ENCODING JSON_PRETTY.

HELP
BROKERCONFIG DUMP                                   the settings in force
STAT SHOW                                           this node's shards and partitions
DOMAINS LIST
DOMAINS DOMAIN <d> INFOS                            settings, quota use and queues
DOMAINS DOMAIN <d> PURGE                            drops every queue's backlog
DOMAINS DOMAIN <d> QUEUE <q> INTERNALS              consumers, windows, and why it is stuck
DOMAINS DOMAIN <d> QUEUE <q> LIST [<app>] <offset> <count|UNLIMITED>
DOMAINS DOMAIN <d> QUEUE <q> PEEK [<app>] <offset> <count|UNLIMITED>
                                                    messages, not consumed; PEEK adds their contents.
                                                    An offset of @N starts at the sequence N
DOMAINS DOMAIN <d> QUEUE <q> PURGE <app|*>          drops the backlog of one app, or of all
DOMAINS DOMAIN <d> QUEUE <q> DELETE                 deletes it, if it is empty and has no client
DOMAINS RECONFIGURE <d>                             reads the domain's file again
DOMAINS REMOVE <d> [FINALIZE]                       purges and blocks it; delete its file, then FINALIZE
QUEUES LIST [<d>]
CLUSTERS LIST
CLUSTERS CLUSTER <c> STATUS                         each partition's leader and replicas
CLUSTERS CLUSTER <c> ADD|REMOVE <node>              repeat it until it answers SUCCESS
CLUSTERS CLUSTER <c> FORCE_GC_QUEUES                collects unused queues now, except kept ones
CLUSTERS CLUSTER <c> STORAGE SUMMARY
CLUSTERS CLUSTER <c> STORAGE DOMAIN <d> QUEUE_STATUS
";
/// More than the longest command has.
const WORDS_MAX: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Style {
    Text,
    Compact,
    Pretty,
}

pub(super) enum Command {
    Help,
    Config,
    Stats,
    Storage,
    Domains,
    Queues,
    Collect,
    Clusters,
    Cluster(ClusterCommand),
    InDomain(String, DomainCommand),
}

#[derive(Clone, Copy)]
pub(crate) enum ClusterCommand {
    Status { is_json: bool },
    Change { node: NodeId, is_member: bool },
}

pub(super) enum DomainCommand {
    Infos,
    Queues,
    Purge,
    Reconfigure,
    Remove,
    Finalize,
    Describe {
        queue: String,
    },
    /// `received` is how many bytes of its first message's JSON the asker has from earlier answers.
    Peek {
        queue: String,
        app: Option<String>,
        start: PeekStart,
        received: usize,
        count: u64,
        with_data: bool,
    },
    Delete {
        queue: String,
    },
    PurgeQueue {
        queue: String,
        app: Option<String>,
    },
}

pub(super) fn parse(text: &str) -> (Style, Result<Command, String>) {
    let words = Vec::from_iter(text.split_whitespace().take(WORDS_MAX));
    let upper = Vec::from_iter(words.iter().map(|word| word.to_ascii_uppercase()));
    let keys = Vec::from_iter(upper.iter().map(String::as_str));
    let (style, skipped) = match keys[..] {
        ["ENCODING", "TEXT", ..] => (Style::Text, 2),
        ["ENCODING", "JSON_COMPACT", ..] => (Style::Compact, 2),
        ["ENCODING", "JSON_PRETTY", ..] => (Style::Pretty, 2),
        _ => (Style::Text, 0),
    };
    (style, command(&keys[skipped..], &words[skipped..], style))
}

/// `keys` are the `words` in capitals.
fn command(keys: &[&str], words: &[&str], style: Style) -> Result<Command, String> {
    let (domain, command) = match *keys {
        ["HELP"] => return Ok(Command::Help),
        ["BROKERCONFIG", "DUMP"] => return Ok(Command::Config),
        ["STAT", "SHOW"] => return Ok(Command::Stats),
        ["DOMAINS", "LIST"] => return Ok(Command::Domains),
        ["QUEUES", "LIST"] => return Ok(Command::Queues),
        ["CLUSTERS", "LIST"] => return Ok(Command::Clusters),
        ["CLUSTERS", "CLUSTER", _, "STATUS"] => {
            return Ok(Command::Cluster(ClusterCommand::Status { is_json: style != Style::Text }));
        }
        ["CLUSTERS", "CLUSTER", _, "FORCE_GC_QUEUES"] => return Ok(Command::Collect),
        ["CLUSTERS", "CLUSTER", _, "STORAGE", "SUMMARY"] => return Ok(Command::Storage),
        ["CLUSTERS", "CLUSTER", _, verb @ ("ADD" | "REMOVE"), node] => {
            let Ok(node @ 1..) = node.parse() else { return Err("a node's id is from 1 to 65535".to_owned()) };
            return Ok(Command::Cluster(ClusterCommand::Change { node: NodeId(node), is_member: verb == "ADD" }));
        }
        ["CLUSTERS", "CLUSTER", _, "STORAGE", "DOMAIN", _, "QUEUE_STATUS"] => (words[5], DomainCommand::Queues),
        ["QUEUES", "LIST", _] => (words[2], DomainCommand::Queues),
        ["DOMAINS", "RECONFIGURE", _] => (words[2], DomainCommand::Reconfigure),
        ["DOMAINS", "REMOVE", _] => (words[2], DomainCommand::Remove),
        ["DOMAINS", "REMOVE", _, "FINALIZE"] => (words[2], DomainCommand::Finalize),
        ["DOMAINS", "DOMAIN", _, "INFOS"] => (words[2], DomainCommand::Infos),
        ["DOMAINS", "DOMAIN", _, "PURGE"] => (words[2], DomainCommand::Purge),
        ["DOMAINS", "DOMAIN", _, "QUEUE", _, ..] => {
            let command = queue_command(words[4].to_owned(), &keys[5..], &words[5..])?;
            // Were `?id=` let through as part of the name, a purge that seemed to be for one app would be for all.
            if !Uri::parse(&format!("bmq://{}/{}", words[2], words[4])).is_ok_and(|uri| uri.queue() == words[4]) {
                return Err("those are not the names of a domain and a queue".to_owned());
            }
            (words[2], command)
        }
        _ => return Err(unknown()),
    };
    if is_valid_domain(domain) {
        Ok(Command::InDomain(domain.to_owned(), command))
    } else {
        Err("that is not the name of a domain".to_owned())
    }
}

fn queue_command(queue: String, keys: &[&str], words: &[&str]) -> Result<DomainCommand, String> {
    let app = || Some(words[1].to_owned()).filter(|app| app != "*");
    let (verb, app, offset, count) = match *keys {
        ["INTERNALS"] => return Ok(DomainCommand::Describe { queue }),
        ["DELETE"] => return Ok(DomainCommand::Delete { queue }),
        ["PURGE", _] => return Ok(DomainCommand::PurgeQueue { queue, app: app() }),
        [verb @ ("LIST" | "PEEK"), offset, count] => (verb, None, offset, count),
        [verb @ ("LIST" | "PEEK"), _, offset, count] => (verb, app(), offset, count),
        _ => return Err(unknown()),
    };
    let count = if count == "UNLIMITED" { Ok(u64::MAX) } else { count.parse() };
    let ((start, received), count) =
        peek_start(offset).zip(count.ok()).ok_or("give a whole offset, and a count or UNLIMITED")?;
    Ok(DomainCommand::Peek { queue, app, start, received, count, with_data: verb == "PEEK" })
}

/// Reads an offset, `@SEQUENCE` or `@SEQUENCE+BYTES`.
fn peek_start(word: &str) -> Option<(PeekStart, usize)> {
    let Some(place) = word.strip_prefix('@') else { return Some((PeekStart::Offset(word.parse().ok()?), 0)) };
    let (sequence, received) = place.split_once('+').unwrap_or((place, "0"));
    Some((PeekStart::Sequence(sequence.parse().ok()?), received.parse().ok()?))
}

fn unknown() -> String {
    "unknown command; HELP lists them".to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_row_of_its_own_words_makes_the_parser_panic() {
        let words = Vec::from_iter(
            HELP.split(|it: char| it.is_whitespace() || it == '|')
                .filter(|it| !it.is_empty())
                .chain(["-1", "7", "@7", "@7+7", "é"]),
        );
        let (mut state, mut parsed) = (0x71c5_u64, 0);
        for line in HELP.lines().cycle().take(20_000) {
            let mut draw = |bound: usize| {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                (state >> 33) as usize % bound
            };
            let mut row = Vec::from_iter(line.split_whitespace().take(draw(10)));
            row.iter_mut()
                .filter(|word| word.starts_with(['<', '[']))
                .for_each(|word| *word = words[draw(words.len())]);
            parsed += usize::from(parse(&row.join(" ")).1.is_ok());
        }
        assert!(parsed > 1000, "only {parsed} rows were commands");
    }
}
