//! When the client leaves a node, and when it stays.

use std::time::Duration;

use tickspool_client::protocol::Action;
use tickspool_client::*;
use tickspool_wire::Features;
use tickspool_wire::control::{Body, Status};

use crate::mock::Session;
use crate::pair::{BROADCAST, Pair, URI, config, seconds, session};

fn two_nodes() -> Config {
    Config::with_brokers(["first:1", "second:1"])
}

fn milliseconds(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn holding() -> Session {
    session(|session| session.holds_acks = true)
}

fn say_no_leader(pair: &mut Pair) {
    pair.broker.output.no_leader();
    pair.run();
}

/// Lets the client's next attempt reach `broker`.
fn arrive(pair: &mut Pair, broker: Session) {
    pair.run();
    pair.next_broker = Some(broker);
    while pair.next_broker.is_some() {
        pair.pass(milliseconds(10));
    }
}

#[test]
fn a_node_without_a_leader_is_left_with_a_disconnect_request_and_its_posts_go_to_the_next() {
    let mut pair = Pair::with(two_nodes(), holding());
    let queue = pair.open(URI, QueueOptions::writer());
    pair.client.post(queue, "x").unwrap();
    say_no_leader(&mut pair);
    assert!(matches!(pair.broker.requests.last(), Some(Body::Disconnect(_))));
    arrive(&mut pair, Session::default());
    assert_eq!(pair.actions, [Action::Connect(0), Action::Close, Action::Connect(1)]);
    assert!(pair.acks()[0].is_success());
}

#[test]
fn a_client_stays_at_a_node_without_a_leader_if_leaving_cannot_help() {
    let forgetful = session(|session| (session.holds_acks, session.deduplication_ms) = (true, Some(0)));
    for (config, broker) in [(config(), holding()), (two_nodes().reconnect(false), holding()), (two_nodes(), forgetful)]
    {
        let mut pair = Pair::with(config, broker);
        let queue = pair.open(URI, QueueOptions::writer());
        pair.client.post(queue, "x").unwrap();
        say_no_leader(&mut pair);
        assert!(pair.client.is_connected() && pair.client.unacked() == 1);
    }
}

#[test]
fn a_cluster_without_a_leader_is_gone_round_slowly_and_fails_no_post() {
    let mut pair = Pair::with(two_nodes(), holding());
    let queue = pair.open(URI, QueueOptions::writer());
    pair.client.post(queue, "x").unwrap();
    let mut moves = 0;
    while pair.now < seconds(60) {
        say_no_leader(&mut pair);
        if !pair.client.is_connected() {
            moves += 1;
            arrive(&mut pair, holding());
        }
        pair.pass(milliseconds(10));
    }
    assert!((60..=121).contains(&moves), "{moves} moves");
    assert_eq!((pair.acks().len(), pair.client.unacked()), (0, 1));
}

#[test]
fn closing_before_or_during_a_move_still_gets_the_posts_stored() {
    for (closes_only_the_queue, closes_first) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut pair = Pair::with(two_nodes(), holding());
        let queue = pair.open(URI, QueueOptions::writer());
        pair.client.post(queue, "x").unwrap();
        for is_close in [closes_first, !closes_first] {
            match (is_close, closes_only_the_queue) {
                (true, true) => pair.client.close_queue(pair.now, queue).unwrap(),
                (true, false) => pair.client.stop(pair.now),
                (false, _) => say_no_leader(&mut pair),
            }
        }
        arrive(&mut pair, Session::default());
        assert!(pair.acks()[0].is_success());
        assert_eq!(pair.client.uri(queue), None);
        assert_eq!(pair.client.outcome(), (!closes_only_the_queue).then_some(&Ok(())));
    }
}

#[test]
fn silence_is_borne_for_a_second_only_where_it_cannot_be_back_pressure_and_there_is_another_node() {
    let stock = || session(|session| session.features = Some(Features { failover: false, ..Features::ALL }));
    for (config, broker, leaves) in
        [(two_nodes(), Session::default(), true), (two_nodes(), stock(), false), (config(), Session::default(), false)]
    {
        let mut pair = Pair::with(config, broker);
        pair.pass(seconds(10));
        // The program itself is paused.
        pair.now += seconds(600);
        pair.pass(seconds(1));
        pair.mute = true;
        pair.pass(milliseconds(400));
        assert!(pair.client.is_connected());
        pair.pass(milliseconds(600));
        assert_eq!(pair.client.is_connected(), !leaves);
    }
}

#[test]
fn a_silent_node_that_owes_acks_is_left_after_a_quarter_of_a_second_if_that_loses_nothing() {
    let forgetful = session(|session| (session.holds_acks, session.deduplication_ms) = (true, Some(0)));
    for (config, broker, listens, leaves) in [
        (two_nodes(), holding(), false, true),
        (two_nodes(), holding(), true, false),
        (two_nodes(), forgetful, false, false),
        (two_nodes().silence_timeout(seconds(5)), holding(), false, false),
        (config(), holding(), false, false),
    ] {
        let mut pair = Pair::with(config, broker);
        let queue = pair.open(URI, QueueOptions::writer());
        if listens {
            pair.open(BROADCAST, QueueOptions::reader());
        }
        pair.client.post(queue, "x").unwrap();
        pair.mute = true;
        pair.pass(milliseconds(249));
        assert!(pair.client.is_connected());
        pair.pass(milliseconds(1));
        assert_eq!(pair.client.is_connected(), !leaves);
        if leaves {
            arrive(&mut pair, Session::default());
            assert!(pair.acks()[0].is_success());
        }
    }
}

#[test]
fn posts_stay_with_a_node_that_is_slow_or_distant_and_while_the_program_is_paused() {
    let mut pair = Pair::unconnected(two_nodes(), holding());
    while pair.broker.output.is_empty() {
        pair.step();
    }
    pair.now += milliseconds(100);
    pair.run();
    let queue = pair.open(URI, QueueOptions::writer());
    pair.client.post(queue, "x").unwrap();
    pair.pass(seconds(10));
    pair.mute = true;
    pair.now += seconds(600);
    pair.pass(milliseconds(250));
    assert!(pair.client.is_connected());
    pair.pass(milliseconds(200));
    assert!(!pair.client.is_connected());
}

#[test]
fn a_node_that_does_not_greet_gets_a_second_at_first_and_the_full_time_later() {
    let mut pair = Pair::unconnected(two_nodes(), Session::default());
    let mut ends = Vec::new();
    while let Some(deadline) = pair.client.deadline() {
        while let Some(action) = pair.client.poll_action() {
            match action {
                Action::Connect(_) => pair.client.handle_connected(pair.now),
                Action::Close => ends.push(pair.now.as_secs()),
            }
        }
        pair.now = deadline;
        pair.client.handle_time(deadline);
    }
    assert_eq!((ends, pair.now), (vec![1, 2, 7], seconds(12)));
    assert!(matches!(pair.client.outcome(), Some(Err(Error::Connect(_)))));
}

#[test]
fn an_exclusive_reader_that_has_moved_asks_again_until_its_old_connection_is_gone() {
    let mut pair = Pair::with(two_nodes(), Session::default());
    let queue = pair.open(URI, QueueOptions::reader().exclusive());
    say_no_leader(&mut pair);
    let refusal = Status::new(StatusCategory::NotReady, -1, "the app has another reader");
    arrive(&mut pair, session(|session| session.refusal = Some(refusal)));
    pair.pass(seconds(30));
    pair.broker.refusal = None;
    pair.pass(milliseconds(200));
    assert_eq!(pair.events()[1..], [Event::Reconnected, Event::QueueReopened(queue), Event::StateRestored]);
}
