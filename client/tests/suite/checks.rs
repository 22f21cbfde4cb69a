//! Altered messages in both directions, and what an ACK says of its post.

use tickspool_client::*;
use tickspool_wire::Features;
use tickspool_wire::control::{Body, QueueHandleParameters};

use crate::mock::Session;
use crate::pair::{BROADCAST, Pair, URI, config, session};

fn holding() -> Session {
    session(|session| session.holds_acks = true)
}

/// Answers the posts that the broker holds, each with its cause.
fn answer(pair: &mut Pair, causes: &[Option<AckCause>]) -> Vec<Ack> {
    pair.run();
    assert_eq!(pair.broker.held.len(), causes.len());
    for (ack, &cause) in std::mem::take(&mut pair.broker.held).into_iter().zip(causes) {
        let status = cause.map_or(AckStatus::Success, AckCause::status);
        pair.broker.output.ack(&tickspool_wire::Ack { status, cause, ..ack });
    }
    pair.acks()
}

#[test]
fn a_message_with_any_bit_of_its_data_flipped_ends_the_connection_and_is_never_taken() {
    const PAYLOAD: &[u8] = b"PRICE=101.25";
    let mut pair = Pair::new();
    let queue = pair.open(URI, QueueOptions::read_write());
    for bit in 0..PAYLOAD.len() * 8 {
        for payload in [PAYLOAD, b"behind it"] {
            pair.client.post(queue, payload).unwrap();
        }
        pair.broker.handle(&pair.client.poll_output(pair.now).unwrap());
        let mut bytes = pair.broker.output.take().to_vec();
        let start = bytes.windows(PAYLOAD.len()).position(|window| window == PAYLOAD).unwrap();
        bytes[start + bit / 8] ^= 1 << (bit % 8);
        pair.client.handle_input(pair.now, &bytes);

        assert!(pair.messages().is_empty());
        assert!(matches!(pair.events().last(), Some(Event::ConnectionLost { cause }) if cause.contains("altered")));
        assert!(matches!(pair.broker.requests.last(), Some(Body::Disconnect(_))), "no attempt may count as failed");
        assert_eq!(pair.client.stats(queue).unwrap().total.corrupt, bit as u64 + 1);
        pair.restart(Session::default());
        assert_eq!(pair.messages()[0].payload(), b"behind it");
    }
}

#[test]
fn a_post_that_was_altered_is_sent_once_more_unless_a_later_one_has_left() {
    const ALTERED: Option<AckCause> = Some(AckCause::Checksum);
    let mut pair = Pair::with(config(), holding());
    let queue = pair.open(URI, QueueOptions::writer());
    for second_answer in [None, ALTERED] {
        pair.client.post(queue, "alone").unwrap();
        assert_eq!(answer(&mut pair, &[ALTERED]), []);
        assert_eq!(answer(&mut pair, &[second_answer])[0].cause, second_answer);
    }
    for payload in ["overtaken", "later"] {
        pair.client.post(queue, payload).unwrap();
    }
    let refused = answer(&mut pair, &[ALTERED, None])[0];
    assert!(!refused.is_success() && !refused.is_in_doubt());
    assert!(refused.result().unwrap_err().to_string().ends_with("it was altered on its way to the broker"));
}

#[test]
fn only_a_post_with_an_identity_of_its_own_is_called_a_duplicate() {
    let mut pair = Pair::with(config(), holding());
    let queue = pair.open(URI, QueueOptions::writer());
    for post in [Post::new("resent by the client"), Post::new("repeated").key("T-1")] {
        pair.client.post(queue, post).unwrap();
    }
    let acks = answer(&mut pair, &[Some(AckCause::Duplicate); 2]);
    assert_eq!(
        Vec::from_iter(acks.iter().map(|ack| (ack.is_success(), ack.is_duplicate()))),
        [(true, false), (true, true)]
    );
}

#[test]
fn a_refusal_names_its_limit_and_is_in_doubt_only_after_a_resend() {
    let mut pair = Pair::with(config(), holding());
    let queue = pair.open(URI, QueueOptions::writer());
    pair.client.post(queue, "sent twice").unwrap();
    pair.run();
    pair.cut();
    pair.client.post(queue, "sent once").unwrap();
    pair.restart(holding());
    let acks = answer(&mut pair, &[Some(AckCause::QueueMessages(1234)); 2]);
    for (ack, is_in_doubt) in acks.into_iter().zip([true, false]) {
        let text = ack.result().unwrap_err().to_string();
        assert_eq!((ack.is_in_doubt(), text.contains("may or may not")), (is_in_doubt, is_in_doubt));
        assert!(text.contains("1234 messages"), "{text}");
    }
}

#[test]
fn a_broadcast_that_may_have_gone_out_is_never_sent_again() {
    let mut pair = Pair::with(config(), holding());
    let queue = pair.open(BROADCAST, QueueOptions::writer());
    pair.client.post(queue, "sent").unwrap();
    pair.run();
    pair.cut();
    pair.client.post(queue, "meanwhile").unwrap();
    pair.restart(Session::default());
    assert_eq!(Vec::from_iter(pair.puts().iter().map(|put| put.data)), [b"meanwhile"]);
    assert_eq!(Vec::from_iter(pair.acks().iter().map(Ack::is_in_doubt)), [true, false]);
}

#[test]
fn numbers_and_kept_queues_are_flagged_only_for_a_broker_that_knows_the_flags() {
    for resume in [true, false] {
        let broker = session(|session| session.features = Some(Features { resume, ..Features::ALL }));
        let mut pair = Pair::with(config().producer("feed"), broker);
        let queue = pair.open(URI, QueueOptions::writer().keep());
        let Body::OpenQueue(open) = &pair.broker.requests[0] else { panic!() };
        assert_eq!(open.handle_parameters.flags & QueueHandleParameters::KEEP != 0, resume);
        for post in [Post::new("numbered").number(7), Post::new("fresh")] {
            pair.client.post(queue, post).unwrap();
        }
        assert_eq!(Vec::from_iter(pair.puts().iter().map(|put| put.is_numbered)), [resume, false]);
        assert_eq!(pair.puts()[1].guid.client_id(), *b"client");
        assert_eq!(pair.broker.client_id, "636C69656E74", "fresh GUIDs must carry the id that was announced");
    }
}
