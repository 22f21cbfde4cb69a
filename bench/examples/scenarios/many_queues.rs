//! What very many queues cost a broker that is otherwise idle, and the operator who looks at them.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tickspool_bench::LocalBroker;
use tickspool_bench::units::{grouped, table, time};
use tickspool_client::{Error, Event, PollClient, QueueOptions, Subscription};

use crate::backlog_clients::{PAYLOAD_BYTES, spin, uri};
use crate::brokers::{Journal, MIB, at_most, median_of};
use crate::idle::await_quiet_disk;
use crate::rig::Rig;

/// A broker that has written nothing for this long has finished with the posts.
const QUIET_TIME: Duration = Duration::from_millis(500);
/// A connection may have 65,536 queues at most.
const QUEUES_PER_CLIENT: usize = 50_000;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

struct Figures {
    idle_percent: f64,
    list_ns: f64,
    purge_ns: f64,
    metrics_mib: f64,
}

impl Figures {
    fn medians(rounds: &[[Self; 2]], index: usize) -> Self {
        Self {
            idle_percent: median_of(rounds, |it| it[index].idle_percent),
            list_ns: median_of(rounds, |it| it[index].list_ns),
            purge_ns: median_of(rounds, |it| it[index].purge_ns),
            metrics_mib: median_of(rounds, |it| it[index].metrics_mib),
        }
    }

    fn row(&self, label: String) -> [String; 5] {
        let Self { idle_percent, list_ns, purge_ns, metrics_mib } = *self;
        [label, format!("{idle_percent:.2}%"), time(list_ns), time(purge_ns), format!("{metrics_mib:.2} MiB")]
    }
}

pub(crate) fn measure(rig: &Rig, queues: usize, rounds: u32, idle_time: Duration) -> Result<()> {
    let counts = [queues / 10, queues];
    let round = |_| Ok([measure_one(rig, counts[0], idle_time)?, measure_one(rig, counts[1], idle_time)?]);
    let all = (0..rounds).map(round).collect::<Result<Vec<_>>>()?;
    let medians = [0, 1].map(|index| Figures::medians(&all, index));
    let rows = medians.iter().zip(counts).map(|(figures, count)| figures.row(grouped(count as u64)));
    println!("{}\n", table(["queues", "idle CPU", "queue list", "domain purge", "/metrics"], rows));
    at_most("percent of one core while idle", medians[1].idle_percent, 1.0);
    at_most("queue list, many over few", median_of(&all, |[few, many]| many.list_ns / few.list_ns), 12.0);
    at_most("domain purge, many over few", median_of(&all, |[few, many]| many.purge_ns / few.purge_ns), 12.0);
    at_most("MiB of /metrics", medians[1].metrics_mib, 10.0);
    Ok(())
}

fn measure_one(rig: &Rig, queues: usize, idle_time: Duration) -> Result<Figures> {
    let folder = rig.folder()?;
    let broker = rig.start(folder.path(), Journal::DEFAULT)?;
    let (filled, arrivals) = mpsc::channel::<PollClient>();
    std::thread::scope(|scope| {
        // The broker would drop a client that sent no heartbeats, and its queues would then have no reader.
        let heartbeats = scope.spawn(move || {
            let mut clients = Vec::new();
            loop {
                match arrivals.recv_timeout(POLL_INTERVAL) {
                    Ok(client) => clients.push(client),
                    Err(RecvTimeoutError::Timeout) => clients.iter_mut().try_for_each(|it| it.poll().map(drop))?,
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
            }
        });
        let figures = rig.generate(|| {
            for first in (0..queues).step_by(QUEUES_PER_CLIENT) {
                let client = fill(rig, &broker, first..queues.min(first + QUEUES_PER_CLIENT))?;
                filled.send(client).ok().context("a client has lost its connection")?;
            }
            let idle_percent = idle_percent(rig, &broker, idle_time)?;
            let metrics_mib = metrics_bytes(&broker)? as f64 / MIB as f64;
            let (list_ns, list) = time_command(rig, &broker, &["queue", "list"])?;
            ensure!(list.matches("backlog-").count() == queues, "the list does not have each queue once");
            let (purge_ns, _) = time_command(rig, &broker, &["domain", "purge", LocalBroker::DOMAIN, "--yes"])?;
            Ok(Figures { idle_percent, list_ns, purge_ns, metrics_mib })
        });
        drop(filled);
        heartbeats.join().expect("polling does not panic").and(figures)
    })
}

/// Returns a client that holds one message of each queue while another waits, so every timer has something to watch.
fn fill(rig: &Rig, broker: &LocalBroker, numbers: Range<usize>) -> Result<PollClient> {
    let count = numbers.len();
    let mut client =
        PollClient::connect(broker.client_config().reconnect(false).request_timeout(Duration::from_secs(600)))?;
    let options = QueueOptions::read_write().subscribe(Subscription::all().max_unconfirmed_messages(1));
    let open = |queue| client.start_open(uri(LocalBroker::DOMAIN, queue), options.clone());
    let queues = numbers.map(open).collect::<Result<Vec<_>, _>>()?;
    let (mut opened, mut posted, mut acked, mut held) = (0, 0, 0, 0);
    spin(&rig.control, || {
        while opened == count && posted < 2 * count {
            match client.post(queues[posted / 2], &[b'.'; PAYLOAD_BYTES]) {
                Err(Error::Full) => break,
                result => posted += result.map(|_| 1)?,
            }
        }
        let has_moved = client.poll()?;
        while let Some(event) = client.next_event() {
            if let Event::Completed { result, .. } = event {
                opened += result.map(|_| 1)?;
            }
        }
        while let Some(ack) = client.next_ack() {
            acked += ack.result().map(|_| 1)?;
        }
        while client.next_message().transpose()?.is_some() {
            held += 1;
        }
        Ok((acked < 2 * count || held < count).then_some(has_moved))
    })?;
    Ok(client)
}

fn idle_percent(rig: &Rig, broker: &LocalBroker, duration: Duration) -> Result<f64> {
    await_quiet_disk(broker, QUIET_TIME, |time| rig.rest(time))?;
    let cpu_time = || broker.cpu_time().context("the broker has no CPU clock");
    let (began, before) = (Instant::now(), cpu_time()?);
    rig.rest(duration)?;
    Ok(100.0 * (cpu_time()? - before).as_secs_f64() / began.elapsed().as_secs_f64())
}

/// The size of the page, without the HTTP header.
fn metrics_bytes(broker: &LocalBroker) -> Result<u64> {
    let mut socket = TcpStream::connect(broker.http_address()?)?;
    socket.write_all(b"GET /metrics HTTP/1.1\r\nHost: broker\r\nConnection: close\r\n\r\n")?;
    let mut answer = BufReader::new(socket);
    let header = (&mut answer).lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let header = header.collect::<io::Result<Vec<_>>>()?;
    ensure!(header.first().is_some_and(|status| status.contains(" 200 ")), "/metrics answered {header:?}");
    Ok(io::copy(&mut answer, &mut io::sink())?)
}

/// Runs a command as an operator would, and returns its time in nanoseconds and its output.
fn time_command(rig: &Rig, broker: &LocalBroker, words: &[&str]) -> Result<(f64, String)> {
    let began = Instant::now();
    let output =
        Command::new(&rig.options.program).args(words).args(["--broker", &broker.address().to_string()]).output()?;
    let time_ns = began.elapsed().as_nanos() as f64;
    ensure!(
        output.status.success(),
        "`{}` failed: {}",
        words.join(" "),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok((time_ns, String::from_utf8(output.stdout)?))
}
