//! The command that returns dead letters to their origins.
//!
//! The node reads a page of letters, and decides from their labels where each may go. The leaders then move them, and
//! finish a batch that they have begun even if this node dies.

use std::collections::BTreeMap;
use std::ops::Range;

use tickspool_core::query::{CatalogQuery, Query, QueryAnswer, RedriveOrder};
use tickspool_core::{BATCH_BYTES_MAX, BATCH_MESSAGES_MAX, Domain, Mode, QueueAddress, Sequence, Timestamp, origin_of};
use tickspool_wire::admin::{Answer, CommandError, MessagePage, PeekStart, RedriveReport, StoredMessage};

use super::cluster::{Cluster, take};
use super::operator::Operator;
use super::queues::ask_holder;

/// The most letters that one command looks at, so that it is answered within a client's patience.
const PAGE_LETTERS: u64 = 8192;

/// Where some letters say that they come from.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Origin {
    domain: String,
    queue: String,
    app: String,
}

pub(super) async fn run(
    cluster: &Cluster,
    operator: &Operator,
    name: &str,
    queue: &str,
    sequences: Option<Range<u64>>,
) -> Result<Answer, CommandError> {
    let domain = operator.domain_to_change(cluster, name).await?;
    let sequences = match sequences {
        Some(sequences) => sequences,
        None => {
            let newest = peek(cluster, &domain, queue, PeekStart::Offset(-1), 1, false).await?.messages.pop();
            0..newest.map_or(0, |letter| letter.sequence + 1)
        }
    };
    let page = peek(cluster, &domain, queue, PeekStart::Sequence(sequences.start), PAGE_LETTERS, true).await?;
    let rest = page.messages.last().map(|last| last.sequence + 1..sequences.end).filter(|rest| !rest.is_empty());
    let (mut report, mut by_origin) =
        (RedriveReport { rest, ..RedriveReport::default() }, BTreeMap::<_, Vec<_>>::new());
    for letter in page.messages.iter().filter(|letter| letter.sequence < sequences.end) {
        match letter.data.as_ref().and_then(|(format, data)| origin_of(*format, &data.0)) {
            Some((uri, app)) => {
                let origin = Origin { domain: uri.domain().into(), queue: uri.queue().into(), app: app.into() };
                by_origin.entry(origin).or_default().push(letter);
            }
            None => report.add(0, [("their properties name no origin".to_owned(), 1)]),
        }
    }
    for (origin, letters) in by_origin {
        let origin_uri = format!("bmq://{}/{}", origin.domain, origin.queue);
        let address = match find(cluster, operator, &origin, (name, queue)).await {
            Ok(address) => address,
            Err(error @ (CommandError::NoLeader(_) | CommandError::NoAnswer(_))) => return Err(error),
            Err(error) => {
                report.add(0, [(format!("they cannot go to {origin_uri}: {error}"), letters.len() as u64)]);
                continue;
            }
        };
        for batch in batches(&letters) {
            let letters =
                batch.iter().map(|letter| (Sequence(letter.sequence), Timestamp(letter.arrival_ns))).collect();
            let order =
                RedriveOrder { origin: address, origin_uri: origin_uri.clone(), app: origin.app.clone(), letters };
            let answer = ask_holder(cluster, &domain, queue, |queue| Query::Redrive { queue, order }).await?;
            take!(answer, QueryAnswer::Redriven { returned, kept } => report.add(returned, kept));
        }
    }
    Ok(Answer::Redriven(report))
}

async fn peek(
    cluster: &Cluster,
    domain: &Domain,
    queue: &str,
    start: PeekStart,
    count: u64,
    with_data: bool,
) -> Result<MessagePage, CommandError> {
    let query = |queue| Query::Peek { queue, app: None, start, count, with_data };
    Ok(take!(ask_holder(cluster, domain, queue, query).await?, QueryAnswer::Messages(page) => page))
}

/// The address of an origin, whose queue is made again if it has been collected.
///
/// Anyone who may write to the dead-letter queue can forge a label, so the operator needs the right to the origin too.
async fn find(
    cluster: &Cluster,
    operator: &Operator,
    origin: &Origin,
    source: (&str, &str),
) -> Result<QueueAddress, CommandError> {
    let Origin { domain: name, queue, app } = origin;
    let domain = operator.domain_to_change(cluster, name).await?;
    if source == (name, queue) {
        return Err(CommandError::Invalid("they are in that queue already".to_owned()));
    } else if domain.settings.mode == Mode::Broadcast {
        return Err(CommandError::Invalid("a broadcast queue would not keep them".to_owned()));
    } else if domain.settings.apps.iter().all(|listed| listed.name != *app) {
        return Err(CommandError::NoSuchApp { uri: format!("bmq://{name}/{queue}"), app: app.clone() });
    }
    let placed = cluster.ask_catalog(CatalogQuery::Place { domain: name.clone(), queue: queue.clone() }).await?;
    let (address, domain) = take!(placed, QueryAnswer::Placed(address, domain) => (address, domain));
    cluster.ask(address.partition, Query::Declare { address, name: queue.clone(), domain }).await?;
    Ok(address)
}

/// Cuts letters into the batches that a queue stores together.
fn batches<'a>(letters: &'a [&StoredMessage]) -> impl Iterator<Item = &'a [&'a StoredMessage]> {
    let (mut count, mut bytes) = (0, 0);
    letters.chunk_by(move |last, next| {
        (count, bytes) = (count + 1, bytes + last.bytes as usize);
        let fits = count < BATCH_MESSAGES_MAX && bytes + next.bytes as usize <= BATCH_BYTES_MAX;
        if !fits {
            (count, bytes) = (0, 0);
        }
        fits
    })
}
