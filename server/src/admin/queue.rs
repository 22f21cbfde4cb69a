//! `tickspool queue`: lists queues, looks into one, and purges, redrives or deletes it.

use anyhow::{Context, bail, ensure};
use tickspool_client::admin::{Answer, Command, RedriveReport};
use tickspool_wire::Uri;

use super::flags::{Confirmation, Request, domain_name};
use super::peek;

/// List queues, see why one is stuck, peek at its messages, or purge, redrive or delete it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tickspool queue describe bmq://local.priority/trades")]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    request: Request,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the queues, with their depths and oldest messages, and what feeds retain
    #[command(after_help = "Example:\n  tickspool queue list local.priority")]
    List {
        /// List only this domain's queues
        #[arg(value_parser = domain_name)]
        domain: Option<String>,
    },
    /// Show a queue's apps, consumers and windows, and why its messages wait
    #[command(after_help = "Example:\n  tickspool queue describe bmq://local.fanout/trades --json")]
    Describe {
        /// The queue
        #[arg(value_parser = Uri::parse)]
        uri: Uri,
    },
    /// Show pending messages without consuming them. With --json each is a line that `post --json` takes
    #[command(after_help = "Example:\n  tickspool queue peek bmq://local.priority/trades --offset -5")]
    Peek {
        /// The queue. With ?id=APP, only what that app has yet to confirm
        #[arg(value_parser = Uri::parse)]
        uri: Uri,
        /// How many messages to skip. A negative number counts from the newest
        #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
        offset: i64,
        /// How many messages to show
        #[arg(long, default_value_t = 10)]
        count: u64,
    },
    /// Drop a queue's messages, with those that it retains and its last values. Its clients stay attached
    #[command(after_help = "Example:\n  tickspool queue purge 'bmq://local.fanout/trades?id=a'")]
    Purge {
        /// The queue. With ?id=APP, only for that app
        #[arg(value_parser = Uri::parse)]
        uri: Uri,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Return a dead-letter queue's messages to the queues and apps that gave up on them
    #[command(after_help = "Example:\n  tickspool queue redrive bmq://local.priority.dead-letters/trades")]
    Redrive {
        /// The dead-letter queue
        #[arg(value_parser = Uri::parse)]
        uri: Uri,
    },
    /// Delete a queue that is empty and has no client, even one that is kept for its readers or producers
    #[command(after_help = "Example:\n  tickspool queue delete bmq://local.priority/trades")]
    Delete {
        /// The queue
        #[arg(value_parser = Uri::parse)]
        uri: Uri,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let names = |uri: &Uri| (uri.domain().to_owned(), uri.queue().to_owned());
    args.request.run(&match args.action {
        Action::List { domain } => Command::ListQueues { domain },
        Action::Describe { uri } => {
            let (domain, queue) = names(&uri);
            Command::DescribeQueue { domain, queue }
        }
        Action::Peek { uri, offset, count } => {
            return peek::run(&mut args.request.broker.connect_admin()?, &uri, offset, count, args.request.json);
        }
        Action::Redrive { uri } => return redrive(&args.request, &uri),
        Action::Delete { uri, confirmation } => {
            ensure!(uri.app_id().is_none(), "a queue is deleted for all of its apps; leave out ?id=");
            confirmation
                .ask(&format!("Delete {uri}, and forget what its producers have posted and its readers have read?"))?;
            let (domain, queue) = names(&uri);
            Command::DeleteQueue { domain, queue }
        }
        Action::Purge { uri, confirmation } => {
            confirmation.ask(&format!("Drop every message of {uri}?"))?;
            let (domain, queue) = names(&uri);
            Command::PurgeQueue { domain, queue, app: uri.app_id().map(str::to_owned) }
        }
    })
}

/// Fails if a letter stays, after it has said why, so that a script notices.
fn redrive(request: &Request, uri: &Uri) -> anyhow::Result<()> {
    ensure!(uri.app_id().is_none(), "a dead letter leaves its queue for all of that queue's apps; leave out ?id=");
    let (mut admin, mut total) = (request.broker.connect_admin()?, RedriveReport::default());
    loop {
        let (domain, queue, sequences) = (uri.domain().to_owned(), uri.queue().to_owned(), total.rest.take());
        let answer = admin.run(&Command::Redrive { domain, queue, sequences });
        let answer = answer.with_context(|| {
            format!("the redrive stopped after {} dead letter(s), and is safe to repeat", total.returned)
        })?;
        let Answer::Redriven(page) = answer else { bail!("the broker has answered {answer:?}") };
        total.add(page.returned, page.kept);
        total.rest = page.rest;
        if total.rest.is_none() {
            break;
        }
    }
    let kept = total.kept.values().sum::<u64>();
    request.print(&Answer::Redriven(total))?;
    ensure!(kept == 0, "{kept} dead letter(s) stay in {uri}");
    Ok(())
}
