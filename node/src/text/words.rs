//! The admin commands' grammar: BlazingMQ's, and a few more in its style. Keywords ignore case.

use tickspool_core::NodeId;
use tickspool_wire::Uri;
use tickspool_wire::admin::{Command, Consent, PeekStart};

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
DOMAINS RECONFIGURE <d> [YES]                       reads the domain's file again; YES lets that lose messages
DOMAINS REMOVE <d> [FINALIZE]                       removes it; FINALIZE once its file is deleted
QUEUES LIST [<d>]
CLUSTERS LIST
CLUSTERS CLUSTER <c> STATUS                         each partition's leader and replicas
CLUSTERS CLUSTER <c> ADD|REMOVE <node>              repeat it until it answers SUCCESS
CLUSTERS CLUSTER <c> FORCE_GC_QUEUES                collects unused queues now, except kept ones
CLUSTERS CLUSTER <c> STORAGE SUMMARY
CLUSTERS CLUSTER <c> STORAGE DOMAIN <d> QUEUE_STATUS
";
/// More words than the longest command has.
const WORDS_MAX: usize = 16;

/// The form of the answer to a command in BlazingMQ's syntax.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "these are the words after ENCODING")]
pub enum Encoding {
    Text,
    JsonCompact,
    JsonPretty,
}

/// What to show of an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    /// What our own commands show.
    Usual,
    /// The list of commands, in place of an answer.
    Help,
    /// The cluster's name, in place of an answer.
    ClusterName,
    /// Only `SUCCESS`, without the details of the change.
    Success,
    /// The journals of the shards, in place of their other figures.
    Storage,
    /// The rest of a peek that comes in parts: a message's sequence, and how many bytes of its JSON the asker has.
    PeekRest(u64, usize),
}

type Words = Result<(View, Option<Command>), String>;

pub(super) fn parse(text: &str) -> (Encoding, Words) {
    let words = Vec::from_iter(text.split_whitespace().take(WORDS_MAX));
    let upper = Vec::from_iter(words.iter().map(|word| word.to_ascii_uppercase()));
    let keys = Vec::from_iter(upper.iter().map(String::as_str));
    let (encoding, skipped) = match keys[..] {
        ["ENCODING", "TEXT", ..] => (Encoding::Text, 2),
        ["ENCODING", "JSON_COMPACT", ..] => (Encoding::JsonCompact, 2),
        ["ENCODING", "JSON_PRETTY", ..] => (Encoding::JsonPretty, 2),
        _ => (Encoding::Text, 0),
    };
    (encoding, command(&keys[skipped..], &words[skipped..]))
}

/// `keys` are the `words` in capitals.
fn command(keys: &[&str], words: &[&str]) -> Words {
    let domain = || words[2].to_owned();
    let reload = |consent| Ok((View::Success, Some(Command::ReloadDomain { domain: domain(), consent })));
    let command = match *keys {
        ["HELP"] => return Ok((View::Help, None)),
        ["BROKERCONFIG", "DUMP"] => Command::ShowConfig,
        ["STAT", "SHOW"] => Command::ShowShards,
        ["DOMAINS", "LIST"] => Command::ListDomains,
        ["QUEUES", "LIST"] => Command::ListQueues { domain: None },
        ["QUEUES", "LIST", _] => Command::ListQueues { domain: Some(domain()) },
        ["CLUSTERS", "LIST"] => return Ok((View::ClusterName, None)),
        ["CLUSTERS", "CLUSTER", _, "STATUS"] => Command::ClusterStatus,
        ["CLUSTERS", "CLUSTER", _, "FORCE_GC_QUEUES"] => Command::CollectQueues,
        ["CLUSTERS", "CLUSTER", _, "STORAGE", "SUMMARY"] => return Ok((View::Storage, Some(Command::ShowShards))),
        ["CLUSTERS", "CLUSTER", _, verb @ ("ADD" | "REMOVE"), node] => {
            let Ok(node @ 1..) = node.parse() else { return Err("a node's id is from 1 to 65535".to_owned()) };
            Command::ChangeMembership { node: NodeId(node), is_member: verb == "ADD" }
        }
        ["CLUSTERS", "CLUSTER", _, "STORAGE", "DOMAIN", _, "QUEUE_STATUS"] => {
            Command::ListQueues { domain: Some(words[5].to_owned()) }
        }
        ["DOMAINS", "RECONFIGURE", _] => return reload(Consent::SafeOnly),
        ["DOMAINS", "RECONFIGURE", _, "YES"] => return reload(Consent::Yes),
        ["DOMAINS", "REMOVE", _] => Command::RemoveDomain { domain: domain() },
        ["DOMAINS", "REMOVE", _, "FINALIZE"] => Command::FinalizeRemoval { domain: domain() },
        ["DOMAINS", "DOMAIN", _, "INFOS"] => Command::DescribeDomain { domain: domain() },
        ["DOMAINS", "DOMAIN", _, "PURGE"] => Command::PurgeDomain { domain: domain() },
        ["DOMAINS", "DOMAIN", _, "QUEUE", _, ..] => {
            let command = queue_command(domain(), words[4].to_owned(), &keys[5..], &words[5..])?;
            // If `?id=` were let through as part of the name, a purge that seemed to be for one app would be for all.
            let is_valid =
                Uri::parse(&format!("bmq://{}/{}", words[2], words[4])).is_ok_and(|uri| uri.queue() == words[4]);
            return if is_valid {
                Ok(command)
            } else {
                Err("those are not the names of a domain and a queue".to_owned())
            };
        }
        _ => return Err(unknown()),
    };
    Ok((View::Usual, Some(command)))
}

fn queue_command(domain: String, queue: String, keys: &[&str], words: &[&str]) -> Words {
    let app = || Some(words[1].to_owned()).filter(|app| app != "*");
    let (verb, app, offset, count) = match *keys {
        ["INTERNALS"] => return Ok((View::Usual, Some(Command::DescribeQueue { domain, queue }))),
        ["DELETE"] => return Ok((View::Usual, Some(Command::DeleteQueue { domain, queue }))),
        ["PURGE", _] => return Ok((View::Usual, Some(Command::PurgeQueue { domain, queue, app: app() }))),
        [verb @ ("LIST" | "PEEK"), offset, count] => (verb, None, offset, count),
        [verb @ ("LIST" | "PEEK"), _, offset, count] => (verb, app(), offset, count),
        _ => return Err(unknown()),
    };
    let count = if count == "UNLIMITED" { Ok(u64::MAX) } else { count.parse() };
    let ((start, view), count) =
        peek_start(offset).zip(count.ok()).ok_or("give a whole offset, and a count or UNLIMITED")?;
    Ok((view, Some(Command::Peek { domain, queue, app, start, count, with_data: verb == "PEEK" })))
}

/// Reads an offset, `@SEQUENCE` or `@SEQUENCE+BYTES`.
fn peek_start(word: &str) -> Option<(PeekStart, View)> {
    let Some(place) = word.strip_prefix('@') else { return Some((PeekStart::Offset(word.parse().ok()?), View::Usual)) };
    let (sequence, received) = place.split_once('+').unwrap_or((place, "0"));
    let sequence = sequence.parse().ok()?;
    Some((PeekStart::Sequence(sequence), View::PeekRest(sequence, received.parse().ok()?)))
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
