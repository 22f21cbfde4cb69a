//! The controller alone, with no log and no partitions.

use std::rc::Rc;
use std::sync::Arc;

use tickspool_wire::admin::{CommandError, Rights};

use super::{Controller, Transaction};
use crate::catalog::{Binding, Catalog, CatalogRecord, NameInfo, User};
use crate::domain::{Domain, DomainFile, Settings, built_in_domain};
use crate::id::{ClientId, DomainId, NodeId, PartitionId, QueueAddress, QueueId, Timestamp};
use crate::query::{CatalogQuery, NodeQuestion, QueryAnswer, QueryResult};
use crate::request::{Output, Reply};

#[derive(Default)]
struct Rig {
    catalog: Rc<Catalog>,
    controller: Controller,
    now: Timestamp,
}

fn definition(ttl_seconds: u64) -> DomainFile {
    DomainFile::Definition(Box::new(Settings { ttl_seconds, ..built_in_domain("local.priority").unwrap() }))
}

impl Rig {
    /// Returns the replies that the step gives.
    fn step(&mut self, step: impl FnOnce(&mut Controller, &mut Transaction<'_>)) -> Vec<Reply> {
        let mut transaction = Transaction::new(&mut self.catalog, 2, self.now, Ok(()));
        step(&mut self.controller, &mut transaction);
        transaction
            .outputs
            .into_iter()
            .filter_map(|it| if let Output::Reply(_, reply) = it { Some(reply) } else { None })
            .collect()
    }

    fn send(&mut self, query: CatalogQuery) -> Vec<Reply> {
        self.step(|controller, transaction| controller.query(ClientId::default(), query, transaction))
    }

    fn ask(&mut self, query: CatalogQuery) -> QueryResult {
        let Some(Reply::Answer(result)) = self.send(query).pop() else { panic!("there is no answer") };
        result
    }

    fn apply(&mut self, name: &str, revision: u64, file: DomainFile) -> Result<(), CommandError> {
        self.ask(CatalogQuery::Apply { name: name.to_owned(), revision, file, is_dry_run: false }).map(drop)
    }

    fn open(&mut self, uri: &str) -> Vec<Reply> {
        self.step(|controller, transaction| {
            controller.resolve(ClientId::default(), 0, Box::new(uri.parse().unwrap()), transaction)
        })
    }

    fn watch(&mut self, users_revision: Option<u64>) -> Vec<Reply> {
        self.send(CatalogQuery::Watch { node: NodeId(1), users_revision })
    }

    fn name(&self, name: &str) -> NameInfo {
        self.catalog.describe(name)
    }
}

#[test]
fn a_change_that_was_planned_against_older_settings_fails_unless_it_is_its_own_repeat() {
    let mut rig = Rig::default();
    rig.apply("d", 0, definition(10)).unwrap();
    assert_eq!(rig.apply("d", 0, definition(10)), Ok(()));
    assert_eq!(rig.apply("d", 1, definition(5)), Err(CommandError::Conflict("d".to_owned())));
    assert_eq!(rig.name("d").file(), Some(definition(10)));
}

#[test]
fn no_queue_is_opened_until_a_node_has_submitted_its_files() {
    let mut rig = Rig::default();
    assert!(rig.open("bmq://d/q").is_empty());
    rig.apply("d", 0, definition(0)).unwrap();
    assert!(matches!(rig.watch(Some(0))[..], [Reply::Resolved { outcome: Ok(_), .. }]));
}

#[test]
fn a_dead_letter_domain_follows_its_origin_until_it_is_given_settings_of_its_own() {
    let mut rig = Rig::default();
    rig.watch(None);
    rig.apply("d", 0, definition(0)).unwrap();
    rig.open("bmq://d.dead-letters/q");
    let with_quota = |messages| {
        let mut settings = built_in_domain("local.priority").unwrap();
        settings.queue_limits.messages = messages;
        DomainFile::Definition(Box::new(settings))
    };
    rig.apply("d", 1, with_quota(7)).unwrap();
    assert_eq!(rig.name("d.dead-letters").file(), Some(with_quota(7)));
    rig.apply("d.dead-letters", 1, with_quota(8)).unwrap();
    rig.apply("d", 2, with_quota(9)).unwrap();
    assert_eq!(rig.name("d.dead-letters").file(), Some(with_quota(8)));
}

#[test]
fn of_the_domains_in_format_1_those_with_queues_are_in_force_and_a_built_in_one_loses_its_ttl() {
    let (mut rig, week) = (Rig::default(), 7 * 24 * 3600);
    let catalog = Rc::make_mut(&mut rig.catalog);
    for (id, name) in [(1, "used"), (2, "local.priority"), (3, "unused")] {
        let settings = Settings { ttl_seconds: week, ..built_in_domain("local.priority").unwrap() };
        catalog.apply(CatalogRecord::Define(Arc::new(Domain {
            id: DomainId(id),
            revision: 1,
            name: name.to_owned(),
            settings,
        })));
    }
    for id in 1..=2 {
        catalog.assign(
            DomainId(id),
            "q".to_owned(),
            QueueAddress { partition: PartitionId(0), queue: QueueId(id.into()) },
        );
    }
    rig.step(Controller::begin_term);
    assert_eq!(
        ["used", "local.priority", "unused"].map(|name| rig.name(name).file()),
        [Some(definition(week)), Some(definition(0)), None]
    );
    rig.apply("unused", 0, definition(0)).unwrap();
    let info = rig.name("unused");
    assert_eq!(
        (info.binding, info.target.map(|it| (it.id, it.revision))),
        (Some(Binding::Domain), Ok((DomainId(3), 2)))
    );
}

#[test]
fn a_watch_is_answered_by_a_change_of_users_or_a_question_that_is_still_fresh() {
    let mut rig = Rig::default();
    assert!(rig.watch(Some(0)).is_empty());
    let user = Some(User { password_hash: String::new(), rights: Rights::all() });
    let replies = rig.send(CatalogQuery::SetUser { name: "root".to_owned(), revision: 0, user });
    assert!(
        matches!(&replies[0], Reply::Answer(Ok(QueryAnswer::News { users: Some(users), .. })) if users.get("root").is_some())
    );

    let question = || CatalogQuery::AskNode { node: NodeId(1), question: NodeQuestion::Sync };
    assert!(rig.send(question()).is_empty());
    rig.now = Timestamp(3_000_000_000);
    assert!(rig.watch(Some(1)).is_empty());
    assert!(matches!(&rig.ask(question()), Ok(QueryAnswer::News { users: None, questions }) if questions.len() == 1));
}
