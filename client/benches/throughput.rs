//! The client's own cost per message: `cargo bench -p tickspool-client`.
//!
//! One thread posts, takes ACKs, receives and confirms through a mock broker on loopback. Only that thread's CPU time
//! is counted, system calls included, so the mock's speed plays little part.

/// The test suite's mock broker.
#[path = "../tests/suite/mock.rs"]
pub mod mock;

use std::hint::black_box;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tickspool_client::{Error, PollClient, QueueOptions};

const MESSAGES: usize = 10_000_000;
const IN_FLIGHT: usize = 4096;

fn main() -> Result<(), Error> {
    let broker = mock::Broker::start();
    let mut client = PollClient::connect(broker.address())?;
    let queue = client.open("bmq://local.priority/bench", QueueOptions::read_write())?;
    let (mut posted, mut acked, mut received) = (0, 0, 0);

    let start = clock_gettime(ClockId::ThreadCPUTime);
    while acked < MESSAGES || received < MESSAGES {
        while posted < MESSAGES.min(received + IN_FLIGHT) {
            client.post(queue, black_box(&[7; 128]))?;
            posted += 1;
        }
        client.wait(Duration::from_secs(1))?;
        while let Some(ack) = client.next_ack() {
            ack.result()?;
            acked += 1;
        }
        while let Some(message) = client.next_message() {
            client.confirm(black_box(&message?))?;
            received += 1;
        }
        while client.next_event().is_some() {}
    }
    let spent = clock_gettime(ClockId::ThreadCPUTime) - start;

    let nanoseconds = (spent.tv_sec as f64 * 1e9 + spent.tv_nsec as f64) / MESSAGES as f64;
    println!(
        "128 bytes: {nanoseconds:.0} ns of CPU a message, so {:.1} million a second on one core",
        1e3 / nanoseconds
    );
    client.close()
}
