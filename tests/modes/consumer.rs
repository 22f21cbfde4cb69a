//! A consumer in one of the delivery modes that takes each step only when it is told to.
//!
//! `stepping-consumer MODE BROKER URI FOLDER` prints the name of a step after taking it, and then waits for a line. Its
//! effect is to add each payload to `FOLDER/effects`. At the end of its input it closes cleanly.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tickspool_client::modes::{
    AtLeastOnce, AtMostOnce, Checkpointed, ExactlyOnce, FileLog, Job, Log, LogError, OutputFile, Source,
};
use tickspool_client::{Config, Error, Message};

const TIMEOUT: Duration = Duration::from_millis(10);
const BATCH_MESSAGES_MAX: usize = 5;

/// Returns false once the input has ended.
fn pause(step: &str) -> bool {
    println!("{step}");
    io::stdin().lines().next().is_some()
}

fn line(message: &Message) -> Vec<u8> {
    [message.payload(), b"\n"].concat()
}

/// A log that pauses on both sides of a commit.
struct Pausing<L>(L);

impl<L: Log> Log for Pausing<L> {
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
        pause("recorded");
        L::commit(transaction, record)?;
        pause("committed");
        Ok(())
    }
}

fn process(effects: &Path, message: &Message) -> Result<(), Error> {
    pause("received");
    File::options().append(true).create(true).open(effects).unwrap().write_all(&line(message)).unwrap();
    pause("processed");
    Ok(())
}

fn at_most_once(mut consumer: AtMostOnce, effects: &Path) -> Result<(), Error> {
    while pause("waiting") {
        consumer.receive(TIMEOUT)?.map(|message| process(effects, &message)).transpose()?;
    }
    consumer.close()
}

fn at_least_once(mut consumer: AtLeastOnce, effects: &Path) -> Result<(), Error> {
    while pause("waiting") {
        consumer.handle(TIMEOUT, |message| process(effects, message))?;
    }
    consumer.close()
}

fn exactly_once(config: Config, source: Source, effects: &Path) -> Result<(), Error> {
    let mut consumer = ExactlyOnce::open(config, source, Pausing(OutputFile::open(effects)?))?;
    while pause("waiting") {
        let Some(mut batch) = consumer.receive(BATCH_MESSAGES_MAX, TIMEOUT)? else { continue };
        pause("received");
        batch.messages.iter().for_each(|message| batch.transaction.append(&line(message)));
        batch.acknowledge()?;
    }
    consumer.close()
}

/// Here the effects are the state, and the file only shows it.
fn checkpointed(config: Config, source: Source, effects: &Path) -> Result<(), Error> {
    let job = Job::new("lines").batch_interval(3 * TIMEOUT).checkpoint_interval(TIMEOUT).batch_messages_max(7);
    let log = Pausing(FileLog::open(effects.with_file_name("checkpoint"))?);
    let mut stream: Checkpointed<Vec<u8>, _> = Checkpointed::open(config, source, job, log)?;
    while pause("waiting") {
        stream.process(TIMEOUT, |state, batch| {
            pause("received");
            state.extend(batch.messages.iter().flat_map(line));
            pause("processed");
            Ok::<_, Error>(())
        })?;
        fs::write(effects, stream.state()).unwrap();
    }
    stream.close()
}

fn main() -> Result<(), Error> {
    let [mode, broker, uri, folder] = Vec::from_iter(std::env::args().skip(1)).try_into().unwrap();
    let (config, source, effects) = (Config::new(broker), Source::new(uri), &PathBuf::from(folder).join("effects"));
    match mode.as_str() {
        "at-most-once" => at_most_once(AtMostOnce::open(config, source)?, effects),
        "at-least-once" => at_least_once(AtLeastOnce::open(config, source)?, effects),
        "duplicates-allowed" => {
            at_least_once(AtLeastOnce::with_duplicates_allowed(config, source, 8, TIMEOUT)?, effects)
        }
        "exactly-once" => exactly_once(config, source, effects),
        "checkpointed" => checkpointed(config, source, effects),
        _ => Err(Error::Invalid("no such mode")),
    }
}
