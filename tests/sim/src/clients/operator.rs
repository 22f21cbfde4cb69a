//! An operator who changes domains, aliases and a user through any node, edits nodes' files, and posts in between.
//!
//! Its domains are its own, so the producers and consumers of the load never notice.

use std::collections::{BTreeMap, BTreeSet};

use tickspool_core::{App, DomainFile, Settings, built_in_domain, parse_domain_file};
use tickspool_wire::admin::{Answer, Command, CommandError, Consent, PeekStart, Rights, Risk, UserChange};

use super::user::{USER, UserClient, password};
use crate::checks::settings::{Backlogs, Possible, PossibleFile};
use crate::env::{Env, MILLISECOND, NEVER, SECOND};
use crate::member::{CommandState, Member, node_of};
use crate::plan::{Plan, pick};
use crate::tally::Count;
use crate::world::World;

const NAMES: [&str; 3] = ["ops.a", "ops.b", "ops.c"];
const APPS: [&str; 3] = ["a", "b", "c"];
const POLL: u64 = 2 * MILLISECOND;
/// A client that is refused keeps trying, so the operator gives up on a post after this share of the storm.
const POSTS_PER_STORM_MIN: u64 = 8;

type Outcome = Result<Answer, CommandError>;
/// The number of the user's password and whether it may write, or `None` if there is no such user.
type User = Option<(u8, bool)>;

enum Work {
    Idle,
    Command { member: usize, number: u64, name: &'static str, command: Command },
    Post { since: u64, may_be_acked: Vec<bool> },
}

pub(crate) struct Operator {
    due: u64,
    is_working: bool,
    work: Work,
    client: Option<UserClient>,
    names: BTreeMap<&'static str, PossibleFile>,
    user: Possible<User>,
    /// What it last tried to make of the user.
    intended: User,
    /// By member: whether the last change to the user is known to have reached it.
    is_informed: Vec<bool>,
    backlogs: Backlogs,
}

impl Operator {
    /// Gives each member its own, different, file for the first name. Whichever is submitted first must stand.
    pub(crate) fn new(members: &[Member], env: &mut Env) -> Self {
        let files = Vec::from_iter(members.iter().map(|_| definition(0, env)));
        members.iter().zip(&files).for_each(|(member, file)| member.files.write(NAMES[0], file));
        let mut names = BTreeMap::from(NAMES.map(|name| (name, Possible::new([None]))));
        names.insert(NAMES[0], Possible::new(files.into_iter().map(Some).chain([None])));
        Self {
            due: NEVER,
            is_working: false,
            work: Work::Idle,
            client: None,
            names,
            user: Possible::new([None]),
            intended: None,
            is_informed: vec![true; members.len()],
            backlogs: Backlogs::default(),
        }
    }

    pub(crate) fn set_working(&mut self, is_working: bool) {
        (self.is_working, self.due) = (is_working, 0);
    }

    pub(crate) fn due(&self) -> u64 {
        self.client.as_ref().map_or(NEVER, UserClient::due).min(self.due)
    }

    pub(crate) fn step(&mut self, plan: &Plan, env: &mut Env, members: &mut [Member]) {
        let posted = self.client.as_mut().and_then(|client| client.step(env, members));
        let is_idle = match (&self.work, posted) {
            (Work::Post { since, may_be_acked }, Some(Some(guid))) => {
                let member = self.client.as_ref().map_or(0, UserClient::member);
                assert!(
                    may_be_acked[member],
                    "node {} took a post from a user whose right was revoked",
                    node_of(member)
                );
                env.tally.note(Count::UserPosts);
                self.backlogs.acked(guid, *since);
                true
            }
            (Work::Post { since, may_be_acked }, _)
                if posted.is_some() || env.now >= since + plan.storm_length / POSTS_PER_STORM_MIN =>
            {
                env.tally.add(Count::RevokedPosts, (!may_be_acked.contains(&true)).into());
                self.client = None;
                true
            }
            (&Work::Command { member, number, name, ref command }, _) => match members[member].command_state(number) {
                CommandState::Running => false,
                state => {
                    let outcome = if let CommandState::Answered(outcome) = state { Some(outcome) } else { None };
                    self.learn(name, &command.clone(), outcome, env);
                    true
                }
            },
            _ => false,
        };
        self.client.take_if(|_| posted == Some(None));
        match self.work {
            _ if is_idle => (self.work, self.due) = (Work::Idle, env.within(plan.storm_length / 100)),
            Work::Idle if self.due > env.now => {}
            Work::Idle if self.is_working => self.begin(plan, env, members),
            Work::Idle => (self.due, self.client) = (NEVER, None),
            _ => self.due = env.now + POLL,
        }
    }

    fn begin(&mut self, plan: &Plan, env: &mut Env, members: &mut [Member]) {
        let (member, name) =
            (env.rng.usize(..members.len()), pick(&mut env.rng, &[NAMES[0], NAMES[0], NAMES[1], NAMES[2]]));
        let (domain, queue, app) = (name.to_owned(), "q".to_owned(), pick(&mut env.rng, &APPS).to_owned());
        let consent = pick(
            &mut env.rng,
            &[Consent::SafeOnly, Consent::SafeOnly, Consent::SafeOnly, Consent::DryRun, Consent::Yes],
        );
        self.due = env.now + POLL;
        let command = match env.rng.u8(..40) {
            draw if draw < 3 || (self.intended.is_none_or(|(_, may_write)| !may_write) && draw < 15) => {
                self.change_user(env)
            }
            ..18 => return self.post(name, member, plan, env),
            18..26 => peek(name, &app),
            26..34 => Command::ApplyDomain { domain, file: any_file(name, env).export(), consent },
            34..37 => {
                let file = if env.one_in(4) { redirect(name, env) } else { definition(0, env) };
                env.say(format_args!("the file of {name} on node {} is edited to {file:?}", node_of(member)));
                members[member].files.write(name, &file);
                return self.names.get_mut(name).expect("it is one of the names").edit(Some(file));
            }
            37 => Command::RemoveDomain { domain },
            38 => Command::PurgeQueue { domain, queue, app: Some(app) },
            _ => {
                self.client = None;
                Command::RemoveDomain { domain }
            }
        };
        env.say(format_args!("through node {}: {command:?}", node_of(member)));
        self.work = Work::Command { member, number: members[member].submit(command.clone(), env), name, command };
    }

    fn change_user(&mut self, env: &mut Env) -> Command {
        let rights = Rights { write: vec!["ops.*".to_owned()], ..Rights::default() };
        let number = env.rng.u8(..8);
        let (change, intended) = match (self.intended, env.rng.u8(..3)) {
            (None, _) => (UserChange::Add { password_hash: password(number), rights }, Some((number, true))),
            (Some((number, false)), _) => (UserChange::Grant(rights), Some((number, true))),
            (Some((number, true)), 0) => (UserChange::Revoke(rights), Some((number, false))),
            (Some(_), 1) => (UserChange::SetPassword { password_hash: password(number) }, Some((number, true))),
            (Some(_), _) => (UserChange::Remove, None),
        };
        self.intended = intended;
        Command::ChangeUser { user: USER.to_owned(), change, consent: Consent::SafeOnly }
    }

    fn post(&mut self, name: &'static str, member: usize, plan: &Plan, env: &mut Env) {
        let number = self.intended.map_or(0, |(number, _)| number);
        let client = self.client.get_or_insert_with(|| UserClient::new(member, number, plan, env));
        let is_allowed = self.user.may_be(|user| *user == Some((client.password, true)));
        if client.post(name, env) {
            self.work = Work::Post {
                since: env.now,
                may_be_acked: self.is_informed.iter().map(|it| is_allowed || !it).collect(),
            };
        } else {
            self.client = None;
        }
    }

    /// `outcome` is `None` if the command's process ended first.
    fn learn(&mut self, name: &'static str, command: &Command, outcome: Option<Outcome>, env: &mut Env) {
        env.say(format_args!("the outcome is {outcome:?}"));
        let is_unknown = matches!(outcome, None | Some(Err(CommandError::NoAnswer(_))));
        env.tally.add(Count::CommandsInDoubt, is_unknown.into());
        let possible = self.names.get_mut(name).expect("it is one of the names");
        match (command, outcome) {
            (Command::ApplyDomain { file, consent, .. }, outcome) if *consent != Consent::DryRun => {
                let (file, _) = parse_domain_file(file.as_bytes()).expect("an exported file parses");
                let change = match outcome {
                    Some(Ok(Answer::DomainChange(change))) => Some(change),
                    Some(Err(CommandError::NeedsConsent(_))) => return env.tally.note(Count::ChangesRefused),
                    _ if is_unknown => None,
                    _ => return,
                };
                env.tally.add(Count::AliasChanges, matches!(file, DomainFile::Redirect(_)).into());
                if let DomainFile::Definition(settings) = &file {
                    // A domain that is new, or was removed and is empty, may have any TTL without consent.
                    let is_new = change
                        .as_ref()
                        .map_or(possible.may_be(|it| !matches!(it, Some(DomainFile::Definition(_)))), |it| it.is_new);
                    if settings.ttl_seconds > 0 && (*consent == Consent::Yes || is_new) {
                        self.backlogs.consent(name, None, NEVER);
                    }
                    let is_dropped = |app: &&str| match &change {
                        Some(change) => change.risks.contains(&Risk::AppRemoved((*app).to_owned())),
                        None => settings.apps.iter().all(|kept| kept.name != *app),
                    };
                    for app in APPS.into_iter().filter(is_dropped).filter(|_| *consent == Consent::Yes) {
                        env.tally.note(Count::AppsRemoved);
                        self.backlogs.consent(
                            name,
                            Some(app.to_owned()),
                            if is_unknown { NEVER } else { env.now + SECOND },
                        );
                    }
                }
                possible.set(Some(file), !is_unknown);
            }
            (Command::RemoveDomain { .. }, Some(Ok(Answer::Removed { alias_of, .. }))) => {
                env.tally.note(Count::NamesRemoved);
                possible.set(None, true);
                if alias_of.is_none() {
                    self.backlogs.consent(name, None, env.now);
                }
            }
            (Command::RemoveDomain { .. }, Some(Err(CommandError::NoSuchDomain(_)))) => {}
            // A removal has several steps, and one that fails may have taken the first.
            (Command::RemoveDomain { .. }, _) => {
                possible.set(None, false);
                self.backlogs.consent(name, None, if is_unknown { NEVER } else { env.now });
            }
            (Command::PurgeQueue { app, .. }, outcome) if is_unknown || matches!(outcome, Some(Ok(_))) => {
                self.backlogs.consent(name, app.clone(), if is_unknown { NEVER } else { env.now });
            }
            // Through an alias these would be another domain's messages.
            (Command::Peek { app: Some(app), .. }, Some(Ok(Answer::Messages(page))))
                if !possible.may_be(|it| matches!(it, Some(DomainFile::Redirect(_)))) =>
            {
                let app = APPS.into_iter().find(|known| known == app).expect("it is one of the apps");
                self.backlogs.seen(name, app, page.messages.iter().map(|message| message.guid));
            }
            (Command::ChangeUser { change, .. }, outcome) => self.learn_of_user(change, outcome, is_unknown),
            _ => {}
        }
    }

    fn learn_of_user(&mut self, change: &UserChange, outcome: Option<Outcome>, is_unknown: bool) {
        let unreached = match outcome {
            Some(Ok(Answer::UserChanged { unreached, .. })) => Some(unreached),
            _ if is_unknown => None,
            // An earlier change that was in doubt has turned out otherwise than it was taken to.
            Some(Err(CommandError::NoSuchUser(_))) => return self.intended = None,
            _ => return,
        };
        let changed = |user: &User| match (change, *user, self.intended) {
            (UserChange::Grant(_) | UserChange::Revoke(_), Some((number, _)), Some((_, may_write))) => {
                Some((number, may_write))
            }
            (UserChange::SetPassword { .. }, Some((_, may_write)), Some((number, _))) => Some((number, may_write)),
            _ => self.intended,
        };
        self.user.change(changed, !is_unknown);
        for (member, is_informed) in self.is_informed.iter_mut().enumerate() {
            *is_informed = unreached.as_ref().is_some_and(|unreached| !unreached.contains(&node_of(member)));
        }
    }
}

impl World {
    /// Every node must give the same settings and users, which commands or edits made, and act on them. No message may be missing.
    pub(crate) fn check_settings(&mut self) {
        self.wait_for("the last command", |world| world.operator.as_ref().is_none_or(|it| it.due() == NEVER));
        let Some(operator) = self.operator.take() else { return };
        self.env.say(format_args!("phase: settings"));
        let mut held = BTreeSet::new();
        for (&name, possible) in &operator.names {
            let exports = self.ask_each(&Command::ExportDomain { domain: name.to_owned() }, |outcome| match outcome {
                Ok(Answer::DomainFile(text)) => {
                    Some(parse_domain_file(text.as_bytes()).expect("an exported file parses").0)
                }
                _ => None,
            });
            possible.check(name, &exports);
            if let Some(DomainFile::Definition(settings)) = &exports {
                self.check_queue_follows(name, settings);
            }
            for app in APPS.into_iter().filter(|_| !matches!(exports, Some(DomainFile::Redirect(_)))) {
                if let Ok(Answer::Messages(page)) = self.ask(0, peek(name, app)) {
                    held.extend(page.messages.iter().map(|message| (name, app, message.guid.0)));
                }
            }
        }
        self.env.tally.add(Count::BacklogsChecked, operator.backlogs.check(&held));

        let may_write = self.ask_each(&Command::ListUsers, |outcome| match outcome {
            Ok(Answer::Users(list)) => list.users.get(USER).map(|rights| !rights.write.is_empty()),
            other => panic!("the users cannot be listed: {other:?}"),
        });
        assert!(
            operator.user.may_be(|user| user.map(|it| it.1) == may_write),
            "no command left the user with {may_write:?}"
        );
    }

    fn check_queue_follows(&mut self, name: &str, settings: &Settings) {
        if let Ok(Answer::Queue(queue)) =
            self.ask(0, Command::DescribeQueue { domain: name.to_owned(), queue: "q".to_owned() })
        {
            let apps = BTreeSet::from_iter(queue.summary.apps.iter().map(|app| &app.name));
            let expected = (settings.apps.iter().map(|app| &app.name).collect(), settings.queue_limits.messages);
            assert_eq!(
                (apps, queue.summary.limit.messages),
                expected,
                "the queue of {name} follows other settings than the catalog's"
            );
        }
    }

    /// Returns what every node answers alike. The first round lets each submit a file that it has and nobody has used yet.
    fn ask_each<T: PartialEq + std::fmt::Debug>(&mut self, command: &Command, read: impl Fn(Outcome) -> T) -> T {
        let members = self.members.len();
        let mut answers = Vec::from_iter((0..2 * members).map(|turn| read(self.ask(turn % members, command.clone()))))
            .split_off(members);
        assert!(answers.iter().all(|answer| *answer == answers[0]), "the nodes disagree on {command:?}: {answers:?}");
        answers.swap_remove(0)
    }

    /// Runs a command while no fault is left.
    pub(crate) fn ask(&mut self, member: usize, command: Command) -> Outcome {
        let number = self.members[member].submit(command, &mut self.env);
        loop {
            self.run_for(POLL);
            match self.members[member].command_state(number) {
                CommandState::Running => {}
                CommandState::Answered(Err(error @ (CommandError::NoAnswer(_) | CommandError::NoLeader(_)))) => {
                    panic!("a healthy cluster says: {error}")
                }
                CommandState::Answered(outcome) => return outcome,
                CommandState::Lost => panic!("node {} has stopped while no fault was left", node_of(member)),
            }
        }
    }
}

fn peek(name: &str, app: &str) -> Command {
    let (domain, queue, app) = (name.to_owned(), "q".to_owned(), Some(app.to_owned()));
    Command::Peek { domain, queue, app, start: PeekStart::Offset(0), count: u64::MAX, with_data: false }
}

fn any_file(name: &str, env: &mut Env) -> DomainFile {
    match env.rng.u8(..12) {
        ..3 => redirect(name, env),
        3 => definition(1, env),
        _ => definition(0, env),
    }
}

fn redirect(name: &str, env: &mut Env) -> DomainFile {
    DomainFile::Redirect(
        pick(&mut env.rng, &Vec::from_iter(NAMES.into_iter().filter(|&other| other != name))).to_owned(),
    )
}

/// Its quota tells it from every other.
fn definition(ttl_seconds: u64, env: &mut Env) -> DomainFile {
    let mut settings = Settings { ttl_seconds, ..built_in_domain("local.fanout").expect("the domain is built in") };
    settings.queue_limits.messages = env.rng.u64(1000..1 << 32);
    let absent = env.rng.usize(..2 * APPS.len());
    let apps = APPS.into_iter().enumerate().filter(|&(index, _)| index != absent);
    settings.apps = apps.map(|(_, name)| App { name: name.to_owned(), subscriptions: Vec::new() }).collect();
    DomainFile::Definition(Box::new(settings))
}
