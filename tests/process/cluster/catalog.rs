//! Settings and users belong to the cluster, whatever files its nodes have and whichever of them leads.

use tickspool_client::{Client, QueueOptions};
use tickspool_tests::{Cluster, Domain, QUEUE, Role, wait_until};

use crate::assert_mentions;

fn three_with_app_a() -> Cluster {
    Cluster::start(3, 2, Domain::fanout(&["a"]))
}

#[test]
fn a_reload_through_the_leader_outlasts_that_leader() {
    let mut cluster = three_with_app_a();
    cluster[1].write_domain("test", Domain::fanout(&["a", "b"]));
    cluster[1].command("domain reload test").success();
    cluster[2].producer(QUEUE).post_all(0..10);
    for node in 1..=3 {
        cluster[node].stop();
        cluster[node % 3 + 1].consumer("bmq://test/q?id=b").expect(0..10);
        cluster[node].start();
        cluster.wait_for_health();
    }
    assert_mentions(&cluster[3].wait_for_log("DOMAIN_FILE_DIFFERS"), &["mode.fanout.appIDs"]);
    cluster[3].consumer("bmq://test/q?id=b").expect(0..10);
}

#[test]
fn a_reload_through_a_follower_takes_that_followers_file() {
    let cluster = three_with_app_a();
    cluster[3].write_domain("test", Domain::fanout(&["a", "b"]));
    assert_eq!(cluster[3].admin("DOMAINS RECONFIGURE test"), "SUCCESS");
    cluster[1].producer(QUEUE).post("hello");
    cluster[2].consumer("bmq://test/q?id=b").expect(["hello"]);
    cluster[2].write_domain("later", Domain::priority());
    cluster[2].producer("bmq://later/q").post("new");
    cluster[3].consumer("bmq://later/q").expect(["new"]);
}

#[test]
fn a_removed_domain_stays_shut_through_a_failover_and_a_wiped_node_with_its_old_file() {
    let mut cluster = three_with_app_a();
    cluster[2].command("domain remove test").success();
    cluster[1].kill();
    assert_mentions(&cluster[3].refusal(QUEUE, Role::Writer).message, &["was removed"]);
    std::fs::remove_dir_all(cluster[1].path("data")).unwrap();
    cluster[1].start();
    assert_mentions(&cluster[1].wait_for_log("DOMAIN_FILE_DIFFERS"), &["removed domain"]);
    assert_mentions(&cluster[1].refusal(QUEUE, Role::Writer).message, &["was removed"]);
}

#[test]
fn a_replica_that_cannot_keep_up_shows_its_lag() {
    let mut cluster = Cluster::start(3, 1, Domain::priority());
    let lag = |cluster: &Cluster, node| {
        cluster[1].metrics().sum(&format!("tickspool_replica_lag_entries{{partition=\"0\",node=\"{node}\"}}"))
    };
    let (mut producer, ballast) = (cluster[1].producer(QUEUE), " ".repeat(1_000_000));
    (0..20).for_each(|_| producer.post_all([ballast.as_str()]));
    // After that much, a clean stop writes a checkpoint, so a blank node needs a snapshot, which at this rate takes hours.
    cluster.ids().rev().for_each(|node| cluster[node].stop());
    cluster[3].data().remove("");
    cluster.ids().for_each(|node| cluster[node].set_flags("--repair-rate", ["1KiB"]));
    cluster.ids().for_each(|node| cluster[node].start());
    wait_until("the third node to be heard", || cluster.leader(0) == 1 && cluster[1].status().last_entry(3).is_some());
    wait_until("its lag to show", || lag(&cluster, 3) >= 20.0 && lag(&cluster, 2) == 0.0);
}

#[test]
fn a_user_and_a_client_are_managed_through_any_node() {
    let mut cluster = Cluster::start(3, 1, Domain::priority());
    cluster.wait_for_health();
    cluster[2].command_with_input("user add trader --write test", "secret").success();
    let connect = |node| Client::connect(cluster[node].config().credentials("trader", "secret")).unwrap();
    let mut clients =
        [1, 2, 3].map(connect).map(|mut client| (client.open(QUEUE, QueueOptions::writer()).unwrap(), client));
    let listed = cluster[3].command("client list --json").json();
    assert_eq!(Vec::from_iter(listed["clients"].as_array().unwrap().iter().map(|it| it["node"].clone())), [1, 2, 3]);

    assert_eq!(cluster[3].command("user revoke trader --write test --json").json()["unreached"], serde_json::json!([]));
    for (queue, client) in &mut clients {
        assert!(client.send(*queue, "too late").is_err());
    }
    cluster[1].consumer(QUEUE).expect_nothing();

    cluster[3].kill();
    assert_mentions(&cluster[1].command("user remove trader").success(), &["node 3 has not answered"]);
    cluster[3].start();
    wait_until("node 3 to have a leader", || cluster[3].status().leaders() == [Some(1)]);
    assert!(Client::connect(cluster[3].config().credentials("trader", "secret")).is_err());
}
