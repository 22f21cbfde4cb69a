//! The commands, logins and opens that a node has in flight.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use tickspool_core::PartitionId;
use tickspool_shard::{Login, Secret};
use tickspool_wire::admin::{Answer, Command, CommandError};
use tickspool_wire::control::{Status, StatusCategory};

use super::system::{Caller, PasswordCheck, SessionId};
use crate::commands::{self, Cluster, Operator};

const COMMANDS_MAX: usize = 64;
/// The most opens that may wait at once for domains that the catalog lacks.
const OPENS_MAX: usize = 4096;
/// After a start, logins and commands wait this long for the catalog's leader, which knows the latest users.
const FIRST_NEWS_PATIENCE_NANOS: u64 = 3_000_000_000;

/// What a task leaves for the node to pass on.
pub(super) enum Finished {
    Command(Caller, Result<Answer, CommandError>),
    Open(Option<(SessionId, u32)>, Result<(), Status>),
    /// A password is ready to be checked.
    Password(PasswordCheck),
    /// A login is decided without that.
    Login(SessionId, Result<Login, &'static str>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Command,
    Open,
    Other,
}

type Task = Pin<Box<dyn Future<Output = Finished>>>;

pub(super) struct Tasks {
    cluster: Rc<Cluster>,
    running: Vec<(Kind, Task)>,
    /// The outcomes that the next poll returns, including those of requests that were refused at once.
    finished: Vec<Finished>,
    first_news_due: u64,
}

impl Tasks {
    pub(super) fn new(cluster: Rc<Cluster>) -> Self {
        Self { cluster, running: Vec::new(), finished: Vec::new(), first_news_due: 0 }
    }

    pub(super) fn follow_catalog(&mut self, now: u64) {
        self.first_news_due = now + FIRST_NEWS_PATIENCE_NANOS;
        self.spawn(Kind::Other, async |cluster| commands::follow_catalog(cluster).await);
    }

    pub(super) fn run_command(&mut self, caller: Caller, login: Option<Login>, command: Command) {
        let kind = if matches!(caller, Caller::Session(..)) { Kind::Command } else { Kind::Other };
        if kind == Kind::Command && self.count(kind) >= COMMANDS_MAX {
            let refusal = CommandError::Limit { limit: COMMANDS_MAX as u64, what: "commands waiting".to_owned() };
            return self.finish(Finished::Command(caller, Err(refusal)));
        }
        let is_about_this_node = matches!(command, Command::ShowConfig | Command::ShowShards | Command::ListOwnQueues);
        self.spawn(kind, async move |cluster| {
            let deadline = cluster.exchange().now + FIRST_NEWS_PATIENCE_NANOS;
            Finished::Command(
                caller,
                match is_about_this_node || cluster.has_heard_by(deadline).await {
                    true => commands::run(cluster, &operator(cluster, caller, login.as_ref()), command).await,
                    false => Err(CommandError::NoLeader(PartitionId::CATALOG)),
                },
            )
        });
    }

    /// Looks for a file of a domain that the catalog lacks, for a session's open or for a dead letter.
    pub(super) fn find_domain(&mut self, name: String, open: Option<(SessionId, u32)>) {
        if self.count(Kind::Open) >= OPENS_MAX {
            let text = format!("the limit is {OPENS_MAX} opens of unknown domains at once");
            return self.finish(Finished::Open(open, Err(Status::new(StatusCategory::NotReady, -1, text))));
        }
        self.spawn(Kind::Open, async move |cluster| {
            Finished::Open(open, commands::find_for_open(cluster, &name).await)
        });
    }

    /// Finds the hash to check a password against, or the user that a certificate names. There is at most one such task
    /// for each connection.
    pub(super) fn log_in(&mut self, session: SessionId, user: String, password: Option<Secret>) {
        let deadline = self.first_news_due;
        self.spawn(Kind::Other, async move |cluster| {
            cluster.has_heard_by(deadline).await;
            let users = &cluster.exchange().users;
            let Some(password) = password else {
                let login = users.users.get(&user).map(|_| Login { user, password_hash: None });
                return Finished::Login(session, login.ok_or(WRONG_PASSWORD));
            };
            match users.hash_for(&user).map(|(hash, is_known)| (hash.to_owned(), is_known)) {
                Some((password_hash, is_known)) => {
                    Finished::Password(PasswordCheck { session, user, password, password_hash, is_known })
                }
                None => Finished::Login(session, Err(WRONG_PASSWORD)),
            }
        });
    }

    pub(super) fn finish(&mut self, finished: Finished) {
        self.finished.push(finished);
    }

    /// Polls every task. There are few, and each poll of one that waits is a lookup in a map.
    pub(super) fn poll(&mut self) -> Vec<Finished> {
        self.cluster.exchange().wake_at = u64::MAX;
        let mut context = Context::from_waker(Waker::noop());
        self.running.retain_mut(|(_, task)| match task.as_mut().poll(&mut context) {
            Poll::Ready(finished) => {
                self.finished.push(finished);
                false
            }
            Poll::Pending => true,
        });
        std::mem::take(&mut self.finished)
    }

    fn count(&self, kind: Kind) -> usize {
        self.running.iter().filter(|task| task.0 == kind).count()
    }

    fn spawn(&mut self, kind: Kind, task: impl AsyncFnOnce(&Cluster) -> Finished + 'static) {
        let cluster = Rc::clone(&self.cluster);
        self.running.push((kind, Box::pin(async move { task(&cluster).await })));
    }
}

/// An unknown user gets this answer too, so that it does not show which users exist.
pub(super) const WRONG_PASSWORD: &str = "the user or the password is wrong";

/// The rights are looked up for each command, so a revocation holds for admin sessions that are already open.
pub(super) fn operator(cluster: &Cluster, caller: Caller, login: Option<&Login>) -> Operator {
    Operator(match (caller, login) {
        (Caller::Local(_), _) => vec!["*".to_owned()],
        (_, None) => cluster.config().access.anonymous.admin.clone(),
        (_, Some(login)) => {
            cluster.exchange().users.rights_of(login).map(|rights| rights.admin.clone()).unwrap_or_default()
        }
    })
}
