//! Carries out an admin command.

use std::collections::BTreeMap;

use serde_json::json;
use tickspool_core::PartitionId;
use tickspool_core::admin::{Answer, PeekStart, Query, QueueSummary};

use super::command::{self, Command, DomainCommand, HELP, Style};
use super::render::{self, DomainView, Output};
use super::{Desk, peek};
use crate::runtime::domains;
use tickspool_shard::{Rights, covers};

/// An answer travels in one event, which holds a little more than this.
const ANSWER_BYTES_MAX: usize = 64 << 20;

/// A failure is text that starts with `error: `, or JSON with the one key `error`.
pub(crate) fn run_command(text: &str, rights: &Rights, desk: &Desk) -> String {
    let (style, command) = command::parse(text);
    encode(command.and_then(|command| perform(command, rights, desk)), style, ANSWER_BYTES_MAX)
}

fn encode(outcome: Result<Output, String>, style: Style, bytes_max: usize) -> String {
    let failure = |reason: String| Output::new(format!("error: {reason}"), &json!({ "error": reason }));
    let answer = in_style(outcome.unwrap_or_else(failure), style);
    // A session that speaks JSON escapes the answer once more.
    let escaped_bytes = |byte: u8| match byte {
        b'"' | b'\\' | b'\n' => 2,
        ..b' ' => 6,
        _ => 1,
    };
    if answer.bytes().map(escaped_bytes).sum::<usize>() <= bytes_max {
        return answer;
    }
    let reason = format!("the answer is over the limit of {} MiB; ask for less, such as one domain", bytes_max >> 20);
    in_style(failure(reason), style)
}

fn in_style(output: Output, style: Style) -> String {
    match style {
        Style::Text => output.text,
        Style::Compact => output.json.to_string(),
        Style::Pretty => format!("{:#}", output.json),
    }
}

fn perform(command: Command, rights: &Rights, desk: &Desk) -> Result<Output, String> {
    let require = |domain: &str| {
        let refusal = || format!("this session has no admin right for {domain}; authenticate as a user who has");
        covers(&rights.admin, domain).then_some(()).ok_or_else(refusal)
    };
    match &command {
        Command::Help => {}
        Command::InDomain(domain, _) => require(domain)?,
        // These show what the session may see, and no more.
        Command::Domains | Command::Queues if !rights.admin.is_empty() => {}
        _ => require("*")?,
    }
    Ok(match command {
        Command::Help => Output::new(HELP.to_owned(), &json!({ "help": HELP })),
        Command::Config => render::config(&desk.config),
        Command::Stats => render::shards(&desk.samples()?.0),
        Command::Storage => render::storage(&desk.samples()?.0),
        Command::Clusters => Output::new("local".to_owned(), &["local"]),
        Command::Cluster(command) => {
            let text = desk.ask_host(move |broker| broker.run_cluster_command(command))?;
            Output { json: serde_json::from_str(&text).unwrap_or_else(|_| json!({ "result": text })), text }
        }
        Command::Collect => {
            let count = total(desk.ask_every_leader(&Query::Collect)?);
            Output::new(format!("Collected {count} queue(s)"), &json!({ "collected": count }))
        }
        Command::Queues => {
            render::queues(&Vec::from_iter(desk.queues(None)?.into_iter().filter(|it| require(&it.domain).is_ok())))
        }
        Command::Domains => {
            render::domains(&Vec::from_iter(survey(None, desk)?.into_iter().filter(|it| require(&it.name).is_ok())))
        }
        Command::InDomain(name, command) => {
            // A domain whose file is gone or broken still has its queues.
            let domain =
                domains::resolve_domain(desk.config.domains.as_deref(), &name).map_or(name, |(true_name, _)| true_name);
            require(&domain)?;
            perform_in_domain(domain, command, desk)?
        }
    })
}

fn perform_in_domain(domain: String, command: DomainCommand, desk: &Desk) -> Result<Output, String> {
    let success = || Output::new("SUCCESS".to_owned(), &json!({ "result": "SUCCESS" }));
    let purged = |count| Output::new(format!("Purged {count} message(s)"), &json!({ "purged": count }));
    let find = || survey(Some(&domain), desk)?.pop().ok_or_else(|| format!("there is no domain {domain}"));
    let ask_holder = |queue: &str, query| {
        let found = desk.ask_every_leader(&query)?.into_iter().find(|answer| !matches!(answer, Answer::NoSuchQueue));
        found.ok_or_else(|| format!("there is no queue bmq://{domain}/{queue}"))
    };
    let domain = domain.clone();
    let answer = match command {
        DomainCommand::Infos => return Ok(render::domain(&find()?)),
        DomainCommand::Queues => return Ok(render::queues(&find()?.queues)),
        DomainCommand::Purge => {
            find()?;
            return Ok(purged(total(desk.ask_every_leader(&Query::Purge { domain, queue: None, app: None })?)));
        }
        DomainCommand::Remove => {
            find()?;
            let count = remove(&domain, desk)?;
            let text = format!("Purged {count} message(s), and blocked {domain}; delete its file, then FINALIZE");
            return Ok(Output::new(text, &json!({ "purged": count })));
        }
        DomainCommand::Finalize if !desk.queues(Some(&domain))?.is_empty() => {
            return Err(format!("{domain} still has queues; run DOMAINS REMOVE {domain} first"));
        }
        DomainCommand::Finalize => {
            desk.ask_leader(PartitionId::CATALOG, &Query::Block { domain, is_blocked: false })?
        }
        DomainCommand::Reconfigure => desk.ask_leader(PartitionId::CATALOG, &Query::Reload { domain })?,
        DomainCommand::Describe { queue } => ask_holder(&queue, Query::Describe { domain, queue: queue.clone() })?,
        DomainCommand::Peek { queue, app, start, received, count, with_data } => {
            let query = Query::Peek { domain, queue: queue.clone(), app, start, count, with_data };
            let received = if let PeekStart::Sequence(sequence) = start { Some((sequence, received)) } else { None };
            match ask_holder(&queue, query)? {
                Answer::Messages { messages, next } => return Ok(peek::answer(&messages, next, received)),
                other => other,
            }
        }
        DomainCommand::Delete { queue } => {
            let uri = format!("bmq://{domain}/{queue}");
            ask_holder(&queue, Query::Delete { domain, queue: Some(queue.clone()) })?;
            return Ok(Output::new(format!("Deleted {uri}"), &json!({ "deleted": uri })));
        }
        DomainCommand::PurgeQueue { queue, app } => {
            ask_holder(&queue, Query::Purge { domain, queue: Some(queue.clone()), app })?
        }
    };
    Ok(match answer {
        Answer::Count(count) => purged(count),
        Answer::Queue(detail) => render::queue(&detail),
        Answer::Domains(reloaded) => {
            reloaded.into_iter().try_for_each(|domain| desk.ask_every_leader(&Query::Define(domain)).map(drop))?;
            success()
        }
        _ => success(),
    })
}

/// Opens are blocked before the check, so that none can slip in after it.
fn remove(domain: &str, desk: &Desk) -> Result<u64, String> {
    let block =
        |is_blocked| desk.ask_leader(PartitionId::CATALOG, &Query::Block { domain: domain.to_owned(), is_blocked });
    block(true)?;
    let is_open = |queue: &&QueueSummary| queue.producers + queue.consumers > 0;
    let checked = desk.queues(Some(domain)).and_then(|queues| match queues.iter().find(is_open) {
        Some(open) => Err(format!("bmq://{domain}/{} is open; stop its clients first", open.name)),
        None => Ok(()),
    });
    checked.or_else(|reason| block(false).and(Err(reason)))?;
    let purged = total(desk.ask_every_leader(&Query::Purge { domain: domain.to_owned(), queue: None, app: None })?);
    desk.ask_every_leader(&Query::Delete { domain: domain.to_owned(), queue: None })?;
    Ok(purged)
}

/// One domain or all, by name: those that have queues, with the settings in force, and those that only have a file.
fn survey(only: Option<&str>, desk: &Desk) -> Result<Vec<DomainView>, String> {
    let folder = desk.config.domains.as_deref();
    let names = only.map_or_else(|| domains::names(folder), |name| vec![name.to_owned()]);
    let mut settings = BTreeMap::from_iter(names.iter().filter_map(|name| domains::resolve_domain(folder, name).ok()));
    if let Answer::Domains(in_use) = desk.ask_leader(PartitionId::CATALOG, &Query::Domains)? {
        let wanted = in_use.iter().filter(|domain| only.is_none_or(|name| name == domain.name));
        settings.extend(wanted.map(|domain| (domain.name.clone(), domain.settings.clone())));
    }
    let mut queues = desk.queues(only)?;
    let view = |(name, settings)| DomainView {
        queues: queues.extract_if(.., |it| it.domain == name).collect(),
        name,
        settings,
    };
    Ok(settings.into_iter().map(view).collect())
}

fn total(answers: Vec<Answer>) -> u64 {
    answers.into_iter().map(|answer| if let Answer::Count(count) = answer { count } else { 0 }).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_that_no_event_could_hold_becomes_an_error() {
        const { assert!(ANSWER_BYTES_MAX + 4096 <= tickspool_wire::DATA_EVENT_BYTES_MAX) };
        let encoded = |text: String| encode(Ok(Output::new(text, &0)), Style::Text, 1 << 20);
        assert_eq!(encoded("x".repeat(1 << 20)).len(), 1 << 20);
        for text in ["x".repeat((1 << 20) + 1), "\"".repeat(1 << 20), "\0".repeat(1 << 18)] {
            assert!(encoded(text).starts_with("error: the answer is over the limit of 1 MiB"));
        }
    }
}
