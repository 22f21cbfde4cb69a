//! Writes the `released-*.tar.gz` archives. It is compiled only by `make-released.sh`, against the released sources.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use tickspool_client::modes::{Checkpointed, ExactlyOnce, FileLog, Job, Log, LogError, OutputFile};
use tickspool_client::{Client, Error, Post, QueueOptions};
use tickspool_tests::{Broker, Cluster, Dialect, Domain, Draft, PATIENCE, Setup, Want, run, tickspool, wait_until};
use tickspool_wire::Guid;

/// A log whose program dies between a commit and the confirms that follow it.
struct Dying<L>(L);

impl<L: Log> Log for Dying<L> {
    type Transaction<'a>
        = L::Transaction<'a>
    where
        L: 'a;

    fn name(&self) -> String {
        self.0.name()
    }

    fn load(&mut self) -> Result<Option<Vec<u8>>, LogError> {
        self.0.load()
    }

    fn begin(&mut self) -> Result<Self::Transaction<'_>, LogError> {
        self.0.begin()
    }

    fn commit(transaction: Self::Transaction<'_>, record: &[u8]) -> Result<(), LogError> {
        L::commit(transaction, record).and(Err("the program dies here".into()))
    }
}

fn write_domains(broker: &Broker) {
    let lasting = |it: Domain| it.set("messageTtl", 100 * 365 * 86_400u64).set("deduplicationTimeMs", i32::MAX);
    broker.write_domain("test", lasting(Domain::priority()).set("maxDeliveryAttempts", 9).queue_messages(5000));
    broker.write_domain("feed", lasting(Domain::fanout(&["a", "b"])).subscriptions(&[("b", "number > 10")]));
    broker.write_domain("fragile", lasting(Domain::priority()).set("maxDeliveryAttempts", 1));
}

/// Posts the numbers 1 to 20, or 21 to 40, to every queue, and consumes some of them.
fn play_half(broker: &Broker, half: i64) {
    let numbers = 20 * half + 1..=20 * half + 20;
    for uri in ["bmq://test/orders", "bmq://feed/q", "bmq://test/once", "bmq://test/folded"] {
        broker.producer(uri).post_all(numbers.clone().map(|number| Draft::with(number.to_string(), "number", number)));
    }
    for (uri, every) in [("bmq://test/orders", 3), ("bmq://feed/q?id=a", 2), ("bmq://feed/q?id=b", 5)] {
        let mut consumer = broker.native_consumer(uri);
        let mut deliveries = vec![consumer.receive()];
        while deliveries.last().unwrap().text() != numbers.end().to_string() {
            deliveries.push(consumer.receive());
        }
        deliveries.retain(|delivery| delivery.stamp.unwrap().sequence % every == 0);
        consumer.confirm(&deliveries);
        consumer.close();
    }
    broker.producer("bmq://fragile/q").post(format!("poison {half}"));
    for uri in ["bmq://test/orders", "bmq://fragile/q"] {
        let mut consumer = broker.session(Dialect::Native).into_consumer(uri, &[Want::all().window(1)]);
        let first = consumer.receive();
        consumer.reject(&first);
        consumer.close();
    }
    wait_until("the dead letter's file", || {
        let list = broker.admin("ENCODING JSON_COMPACT QUEUES LIST fragile");
        serde_json::from_str::<serde_json::Value>(&list).unwrap()[0]["stored"]["messages"] == 0
    });

    let mut client = Client::connect(broker.config().producer("gateway")).unwrap();
    let [keyed, numbered] =
        ["keyed", "numbered"].map(|name| client.open(format!("bmq://test/{name}"), QueueOptions::writer()).unwrap());
    let mut sdk = broker.producer("bmq://test/sdk");
    for number in numbers.clone() {
        client.send(keyed, Post::new(&number.to_string()).key(format!("order-{number}"))).unwrap();
        client.send(numbered, Post::new(&number.to_string()).number(number as u64)).unwrap();
        sdk.post(Draft::from(number as u32).guid(Guid::from_parts(number as u32, number as u64, *b"client")));
    }
    client.close().unwrap();
    for name in ["keyed", "numbered", "sdk"] {
        broker.consumer(&format!("bmq://test/{name}")).consume(numbers.clone());
    }
}

/// Both consumers end with 1 to 35 done, and the checkpoint holds 36 to 40 as its unfinished batch.
fn consume_with_logs(broker: &Broker, folder: &Path, is_killed: bool) {
    let (output, count) = (folder.join("once.txt"), if is_killed { "34" } else { "35" });
    let mut command = tickspool();
    command.args(["consume", "bmq://test/once", "--exactly-once", "--count", count, "--output"]).arg(&output);
    assert!(run(command.args(["--broker", &broker.address().to_string()]), b"").status.success());
    if is_killed {
        let log = Dying(OutputFile::open(&output).unwrap());
        let mut consumer = ExactlyOnce::open(broker.config(), "bmq://test/once", log).unwrap();
        let mut batch = consumer.receive(1, PATIENCE).unwrap().unwrap();
        batch.transaction.append(&[batch.messages[0].payload(), b"\n"].concat());
        batch.acknowledge().unwrap_err();
        // Its destructor would record that no commit is under way.
        std::mem::forget(consumer);
        std::fs::File::options().append(true).open(&output).unwrap().write_all(b"36\n3").unwrap();
    }

    fn fold<L: Log>(broker: &Broker, log: L) -> Result<(), Error> {
        let hour = Duration::from_secs(3600);
        let job = Job::new("collect/1").batch_interval(hour).checkpoint_interval(hour).batch_messages_max(7);
        let mut stream = Checkpointed::<Vec<String>, L>::open(broker.config(), "bmq://test/folded", job, log)?;
        while stream.process(Duration::from_secs(1), |state, batch| {
            state.extend(batch.messages.iter().map(|it| String::from_utf8_lossy(it.payload()).into_owned()));
            Ok::<_, Error>(())
        })? {}
        assert_eq!(stream.state().len(), 35);
        stream.close()
    }
    let log = FileLog::open(folder.join("folded.checkpoint")).unwrap();
    assert_eq!(if is_killed { fold(broker, Dying(log)) } else { fold(broker, log) }.is_err(), is_killed);
    broker.producer("bmq://test/orders").arrived();
}

fn pack(name: &str, folder: &Path) {
    let mut tar = Command::new("tar");
    let archive = Path::new(&std::env::var_os("GOLDEN_FOLDER").unwrap()).join(format!("released-{name}.tar.gz"));
    tar.args(["--owner=0", "--group=0", "--numeric-owner", "--sort=name", "-I", "gzip -9", "-cf"]).arg(archive);
    assert!(run(tar.arg("-C").arg(folder).arg("."), b"").status.success());
}

#[test]
fn make() {
    for (ending, end) in [("stopped", Broker::stop as fn(&mut Broker)), ("killed", Broker::kill)] {
        let folder = tempfile::tempdir().unwrap();
        let mut broker = Setup::with(Domain::priority()).flag("--journal-bytes", "96MiB").stopped();
        write_domains(&broker);
        broker.start();
        play_half(&broker, 0);
        broker.stop();
        broker.start();
        play_half(&broker, 1);
        consume_with_logs(&broker, folder.path(), ending == "killed");
        end(&mut broker);
        broker.data().copy_to(&folder.path().join("node-1"));
        tickspool_tests::Data(broker.path("domains")).copy_to(&folder.path().join("domains"));
        pack(&format!("lone-{ending}"), folder.path());

        let folder = tempfile::tempdir().unwrap();
        let mut cluster = Cluster::stopped(3, 2, Domain::priority());
        cluster.ids().for_each(|node| write_domains(&cluster[node]));
        cluster.found();
        play_half(&cluster[3], 0);
        cluster.ids().for_each(|node| cluster[node].stop());
        cluster.found();
        play_half(&cluster[3], 1);
        consume_with_logs(&cluster[3], folder.path(), ending == "killed");
        for node in cluster.ids() {
            end(&mut cluster[node]);
        }
        cluster.ids().for_each(|node| cluster[node].data().copy_to(&folder.path().join(format!("node-{node}"))));
        tickspool_tests::Data(cluster[1].path("domains")).copy_to(&folder.path().join("domains"));
        pack(&format!("cluster-{ending}"), folder.path());
    }
}
