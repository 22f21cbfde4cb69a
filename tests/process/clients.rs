//! Listing and disconnecting clients.

use tickspool_client::QueueOptions;
use tickspool_tests::{Broker, Domain, QUEUE};

use crate::assert_mentions;

#[test]
fn a_client_is_listed_by_its_process_and_a_disconnection_frees_its_messages_without_a_failed_attempt() {
    let broker = Broker::with(Domain::priority().set("maxDeliveryAttempts", 1));
    let mut stuck = tickspool_client::Client::connect(broker.config().reconnect(false)).unwrap();
    let queue = stuck.open(QUEUE, QueueOptions::read_write()).unwrap();
    stuck.send(queue, "held").unwrap();
    stuck.receive().unwrap();

    let listed = broker.command("client list --json").json()["clients"][0].take();
    let program = std::env::current_exe().unwrap().file_name().unwrap().to_str().unwrap().to_owned();
    assert_eq!(
        (&listed["process"], &listed["pid"], &listed["queues"][0]),
        (&program.as_str().into(), &std::process::id().into(), &QUEUE.into())
    );
    let (address, mut other) = (listed["address"].as_str().unwrap(), broker.consumer(QUEUE));
    assert_mentions(&broker.command("client list").success(), &["PROCESS", &program, address]);
    assert_mentions(&broker.command(&format!("client disconnect {address}")).success(), &["Disconnected 1 client(s)"]);
    other.consume(["held"]);
    assert!(stuck.receive().is_err());
    assert_mentions(&broker.command(&format!("client disconnect {address}")).cause(), &["no such client"]);

    let _both = [broker.client(), broker.client()];
    assert_mentions(&broker.command(&format!("client disconnect {program}")).success(), &["Disconnected 2 client(s)"]);
}

tickspool_tests::repeat_over_ipc!(
    a_client_is_listed_by_its_process_and_a_disconnection_frees_its_messages_without_a_failed_attempt,
);
