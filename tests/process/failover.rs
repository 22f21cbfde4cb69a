//! Our client leaves a node that cannot serve it.

use std::time::{Duration, Instant};

use tickspool_client::modes::{ExactlyOnce, FileLog};
use tickspool_client::{Client, Event, Queue, QueueOptions};
use tickspool_tests::{Cluster, Domain, PATIENCE, QUEUE, drain, let_pass, run, tickspool, wait_until};

/// Node 1 leads the only partition.
const LEADER: u16 = 1;
const FOLLOWER: u16 = 2;
/// A client that did not move by itself would wait for 30 s at a frozen node, and for 300 s at one that is cut off.
const MOVE_TIME_MAX: Duration = Duration::from_secs(15);

fn cluster() -> Cluster {
    Cluster::start_with_proxies(3, 1, Domain::priority())
}

/// Posts a message and waits for its ACK.
#[track_caller]
fn post_promptly(client: &mut Client, queue: Queue, text: &str) {
    let began = Instant::now();
    client.post(queue, text).unwrap();
    let mut causes = Vec::new();
    loop {
        assert!(began.elapsed() < MOVE_TIME_MAX, "no ACK for {text:?}, after losing {causes:?}");
        client.wait(Duration::from_millis(100)).unwrap();
        causes.extend(losses(client));
        if let Some(ack) = client.next_ack() {
            ack.result().unwrap();
            println!("{text:?} took {:?}, after losing {causes:?}", began.elapsed());
            return;
        }
    }
}

fn losses(client: &mut Client) -> Vec<String> {
    let cause = |event| if let Event::ConnectionLost { cause } = event { Some(cause) } else { None };
    std::iter::from_fn(|| client.next_event()).filter_map(cause).collect()
}

/// A producer and a consumer that holds a message are attached to `node` when `fault` strikes it.
fn clients_move_on(node: u16, fault: impl FnOnce(&Cluster)) {
    let cluster = cluster();
    let [mut producer, mut consumer] = [(); 2].map(|()| Client::connect(cluster.config(node)).unwrap());
    let queue = producer.open(QUEUE, QueueOptions::writer()).unwrap();
    consumer.open(QUEUE, QueueOptions::reader()).unwrap();
    producer.send(queue, "before").unwrap();
    consumer.receive_timeout(PATIENCE).unwrap().unwrap();

    fault(&cluster);
    post_promptly(&mut producer, queue, "after");
    let mut received = Vec::new();
    wait_until("both messages", || {
        if let Some(message) = consumer.receive_timeout(Duration::from_millis(100)).unwrap() {
            assert_eq!(message.failed_attempts(), Some(0), "leaving a bad node is no failure of the message");
            received.push(String::from_utf8(message.payload().into()).unwrap());
        }
        ["before", "after"].iter().all(|text| received.iter().any(|it| it == text))
    });
}

#[test]
fn clients_leave_a_leader_that_is_cut_off() {
    clients_move_on(LEADER, |cluster| cluster.isolate(LEADER));
}

#[test]
fn clients_leave_a_follower_that_is_cut_off_from_its_leader() {
    clients_move_on(FOLLOWER, |cluster| cluster.link(FOLLOWER, LEADER).cut());
}

#[test]
fn clients_leave_a_frozen_leader() {
    clients_move_on(LEADER, |cluster| cluster[LEADER].freeze());
}

#[test]
fn clients_leave_a_frozen_follower() {
    clients_move_on(FOLLOWER, |cluster| cluster[FOLLOWER].freeze());
}

#[test]
fn post_passes_over_a_node_that_is_frozen_and_one_that_has_no_leader() {
    let cluster = cluster();
    let post = |line: &str| {
        let mut command = tickspool();
        command.args(["post", QUEUE]);
        for node in [FOLLOWER, 3] {
            command.args(["--broker", &cluster[node].address().to_string()]);
        }
        let output = run(&mut command, line.as_bytes());
        assert!(output.status.success(), "{output:?}");
    };
    cluster[FOLLOWER].freeze();
    post("a\n");
    cluster[FOLLOWER].thaw();
    cluster.isolate(FOLLOWER);
    post("b\n");
    assert_eq!(drain(&cluster[3], QUEUE), [b"a", b"b"]);
}

#[test]
fn posts_outlast_a_time_in_which_no_node_has_a_leader() {
    let cluster = cluster();
    let mut client = Client::connect(cluster.config(LEADER)).unwrap();
    let queue = client.open(QUEUE, QueueOptions::writer()).unwrap();
    [LEADER, FOLLOWER].into_iter().for_each(|node| cluster.isolate(node));
    let (mut posted, mut moves) = (0, 0);
    wait_until("a round of the nodes", || {
        client.post(queue, &posted.to_string()).unwrap();
        posted += 1;
        client.wait(Duration::from_millis(50)).unwrap();
        moves += losses(&mut client).len();
        moves >= 3
    });
    assert_eq!((client.next_ack(), client.unacked()), (None, posted));
    cluster.mend_links();
    client.close().unwrap();
    assert_eq!(drain(&cluster[3], QUEUE), Vec::from_iter((0..posted).map(|number| number.to_string().into_bytes())));
}

#[test]
fn back_pressure_and_a_busy_program_are_not_taken_for_a_frozen_node() {
    let cluster = cluster();
    let mut client = Client::connect(cluster.config(FOLLOWER)).unwrap();
    let queue = client.open(QUEUE, QueueOptions::writer()).unwrap();
    // The follower stops reading whenever 4 MiB of posts await their ACKs.
    cluster.link(FOLLOWER, LEADER).slow_down(4 << 20);
    for _ in 0..200 {
        client.post(queue, &[7; 50_000]).unwrap();
    }
    client.wait_for_acks().unwrap();
    let_pass(Duration::from_millis(1500));
    client.send(queue, "after a pause").unwrap();
    assert_eq!(losses(&mut client), [""; 0]);
}

#[test]
fn an_exclusive_reader_that_leaves_a_frozen_node_waits_for_its_own_place() {
    let cluster = cluster();
    let log = FileLog::open(cluster[LEADER].path("progress")).unwrap();
    let mut consumer = ExactlyOnce::open(cluster.config(FOLLOWER), QUEUE, log).unwrap();
    let mut producer = cluster[LEADER].producer(QUEUE);
    for text in ["a", "b"] {
        producer.post(text);
        let batch = consumer.receive(10, PATIENCE).unwrap().expect("a message");
        assert_eq!(Vec::from_iter(batch.messages.iter().map(|it| it.payload())), [text.as_bytes()]);
        batch.acknowledge().unwrap();
        if text == "a" {
            cluster[FOLLOWER].freeze();
        }
    }
}
