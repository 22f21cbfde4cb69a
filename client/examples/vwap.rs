//! Keeps the volume-weighted average price of each symbol. Killing it, or the broker, does not change the result.
//!
//! ```sh
//! printf 'VOD.L 300 @ 101.25\nVOD.L 100 @ 101.45\n' | tickspool post bmq://local.priority/tape
//! cargo run -p tickspool-client --example vwap -- 127.0.0.1:30114 vwap.checkpoint 2
//! ```
//!
//! It prints the prices once its state has had that many trades. Without a number it runs for ever.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tickspool_client::modes::{Checkpointed, FileLog, Job, MicroBatch};

type Error = Box<dyn std::error::Error>;

#[derive(Default, Serialize, Deserialize)]
struct Tape {
    trades: u64,
    symbols: BTreeMap<String, Volume>,
}

#[derive(Default, Serialize, Deserialize)]
struct Volume {
    shares: u64,
    value: f64,
}

/// The symbol, shares and price of `VOD.L 300 @ 101.25`.
fn parse(payload: &[u8]) -> Option<(&str, u32, f64)> {
    let (left, price) = str::from_utf8(payload).ok()?.split_once(" @ ")?;
    let (symbol, shares) = left.split_once(' ')?;
    let price = price.parse().ok().filter(|price: &f64| price.is_finite())?;
    Some((symbol, shares.parse().ok().filter(|&shares| shares > 0)?, price))
}

fn add_batch(tape: &mut Tape, batch: MicroBatch<'_>) -> Result<(), Error> {
    for message in batch.messages {
        let Some((symbol, shares, price)) = parse(message.payload()) else {
            eprintln!("message {} is not a trade", message.guid());
            continue;
        };
        let volume = tape.symbols.entry(symbol.into()).or_default();
        volume.shares += u64::from(shares);
        volume.value += f64::from(shares) * price;
        tape.trades += 1;
    }
    // This is outside the state, so a restart may print a batch's number again.
    eprintln!("batch {} makes {} trades", batch.number, tape.trades);
    Ok(())
}

fn main() -> Result<(), Error> {
    let mut arguments = std::env::args().skip(1);
    let (broker, path) = arguments.next().zip(arguments.next()).ok_or("usage: vwap BROKER CHECKPOINT [TRADES]")?;
    let trades = arguments.next().map_or(Ok(u64::MAX), |number| number.parse())?;

    let job =
        Job::new("vwap/1").batch_interval(Duration::from_millis(20)).checkpoint_interval(Duration::from_millis(50));
    let mut stream: Checkpointed<Tape> =
        Checkpointed::open(broker, "bmq://local.priority/tape", job, FileLog::open(path)?)?;
    while stream.state().trades < trades {
        stream.process(Duration::MAX, add_batch)?;
    }

    for (symbol, Volume { shares, value }) in &stream.state().symbols {
        println!("{symbol} {shares} @ {}", value / *shares as f64);
    }
    Ok(stream.close()?)
}
