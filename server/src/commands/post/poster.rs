//! Turns the lines of standard input into posts, and collects their ACKs.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, anyhow};
use tickspool_client::{Error, MessageError, PollClient, Post, Queue, Value};

use super::Args;
use super::json::Record;
use super::lines::Lines;
use super::resume::{self, Line, Past, Resume};
use super::tally::{Failure, Tally};
use crate::commands::property::Property;
use crate::terminal::{self, SIGNAL_CHECK_INTERVAL, warn};

const READ_BYTES: usize = 256 << 10;

pub(super) struct Poster<'a> {
    args: &'a Args,
    pub(super) client: PollClient,
    queue: Queue,
    /// The properties that `--property` gives, and their hash.
    properties: (Vec<(&'a str, Value<'a>)>, u64),
    pub(super) resume: Option<Resume>,
    pub(super) tally: Tally,
}

/// What became of one line.
enum Outcome {
    Posted,
    PassedOver,
    /// The line cannot be posted until more ACKs have come.
    Blocked,
    Failed(Failure),
}

impl<'a> Poster<'a> {
    pub(super) fn new(args: &'a Args, client: PollClient, queue: Queue) -> Self {
        let properties: Vec<_> = args.properties.iter().map(Property::as_pair).collect();
        let hash = resume::hash_properties(&properties);
        let recorded = client.progress(queue).filter(|_| !args.restart).unwrap_or_default();
        let resume = args.producer.as_deref().map(|name| Resume::new(name, recorded));
        Self { args, client, queue, properties: (properties, hash), tally: Tally::new(resume.is_some()), resume }
    }

    /// Waits on the input and the socket together, so that a line leaves at once however slowly the next one comes.
    pub(super) fn pump(&mut self, lines: &mut Lines) -> anyhow::Result<()> {
        let (stop, mut watch) = (terminal::stop_flag()?, self.args.connection.watch());
        let mut input = File::from(io::stdin().as_fd().try_clone_to_owned().context("cannot read standard input")?);
        let mut chunk = vec![0; READ_BYTES];
        // Why the rest of the input stays unposted. The ACKs that are due are still awaited.
        let mut halt = None;
        loop {
            if stop.load(Relaxed) && !lines.is_exhausted() {
                halt.get_or_insert_with(|| anyhow!("interrupted"));
            }
            let mut is_blocked = false;
            if halt.is_none() {
                match self.post_lines(lines) {
                    Ok(blocked) => is_blocked = blocked,
                    Err(error) => halt = Some(error),
                }
            }
            let polled = self.client.poll();
            let mut answered = false;
            while let Some(ack) = self.client.next_ack() {
                self.tally.answered(ack);
                answered = true;
            }
            self.tally.report_if_due();
            let moved = polled? || answered;
            watch.follow(|| self.client.next_event())?;

            let wants_input = halt.is_none() && !lines.is_exhausted() && self.tally.stopped_at().is_none();
            if !wants_input && self.client.unacked() == 0 {
                return halt.map_or(Ok(()), Err);
            }
            let socket_events = libc::POLLIN | if self.client.wants_write() { libc::POLLOUT } else { 0 };
            let timeout = if moved { Default::default() } else { self.client.timeout().min(SIGNAL_CHECK_INTERVAL) };
            let watched_input = (wants_input && !is_blocked).then(|| input.as_fd());
            let watched = [(watched_input, libc::POLLIN), (self.client.descriptor(), socket_events)];
            if let [true, _] = terminal::wait(watched, timeout).context("cannot wait for input")? {
                halt = read(&mut input, &mut chunk, lines).context("cannot read standard input").err();
            }
        }
    }

    /// Posts the whole lines that have been read. Returns whether it had to stop and wait for ACKs.
    fn post_lines(&mut self, lines: &mut Lines) -> anyhow::Result<bool> {
        while self.tally.stopped_at().is_none() {
            // A line of JSON that was cut short does not parse.
            let is_unterminated = lines.is_at_unterminated_end() && !self.args.json;
            let Some((number, text)) = lines.peek() else { break };
            let outcome = match text {
                Ok(text) if self.args.json => self.post_json(number, text)?,
                Ok(payload) => {
                    self.post(number, Line { payload, properties_hash: self.properties.1, is_unterminated }, None)?
                }
                Err(failure) => Outcome::Failed(failure),
            };
            match outcome {
                Outcome::Posted => self.tally.posted(number),
                Outcome::PassedOver => {}
                Outcome::Blocked => return Ok(true),
                Outcome::Failed(failure) => self.tally.skipped(number, failure),
            }
            lines.advance();
        }
        Ok(false)
    }

    fn post_json(&mut self, number: u64, text: &[u8]) -> anyhow::Result<Outcome> {
        if text.trim_ascii().is_empty() {
            return Ok(Outcome::PassedOver);
        }
        let record = match Record::parse(text) {
            Ok(Some(record)) => record,
            Ok(None) => return Ok(Outcome::PassedOver),
            Err(cause) => return Ok(Outcome::Failed(Failure::Invalid(cause))),
        };
        let own = Vec::from_iter(record.properties.iter().map(Property::as_pair));
        let shared = self.properties.0.iter().filter(|(name, _)| own.iter().all(|(taken, _)| taken != name));
        let properties = Vec::from_iter(own.iter().chain(shared).copied());
        let properties_hash = resume::hash_properties(&properties);
        self.post(number, Line { payload: &record.payload, properties_hash, is_unterminated: false }, Some(&properties))
    }

    /// Posts a line with `properties`, or else with those of `--property`.
    fn post(
        &mut self,
        number: u64,
        line: Line<'_>,
        properties: Option<&[(&str, Value<'_>)]>,
    ) -> anyhow::Result<Outcome> {
        if let Some(resume) = self.resume.as_mut().filter(|resume| resume.is_catching_up()) {
            let past = resume.pass_over(line)?;
            if !resume.is_catching_up() {
                warn(resume.summary());
            }
            if past == Past::Posted {
                return Ok(Outcome::PassedOver);
            }
            warn(format_args!("line {number} was cut short in the last run, so the queue has its beginning too"));
        }
        // If the first line of a restart were refused, a later one could still follow on from the old progress.
        if self.args.restart && !self.tally.has_stored() && self.client.unacked() > 0 {
            return Ok(Outcome::Blocked);
        }
        let progress = self.resume.as_ref().map(|resume| resume.progress(line));
        let post = Post::new(line.payload).properties(properties.unwrap_or(&self.properties.0));
        let post = progress.into_iter().fold(post.compression(self.args.compression.into()), Post::reaching);
        match self.client.post(self.queue, post) {
            Ok(_) => {
                if let (Some(resume), Some(progress)) = (&mut self.resume, progress) {
                    resume.note_posted(progress);
                }
                Ok(Outcome::Posted)
            }
            Err(Error::Full) => Ok(Outcome::Blocked),
            Err(Error::BadPost(MessageError::TooLarge(_))) => Ok(Outcome::Failed(Failure::TooLong)),
            // Otherwise the fault is in the flags, and every line would have it.
            Err(Error::BadPost(fault)) if self.args.json || self.args.raw => {
                Ok(Outcome::Failed(Failure::Invalid(fault.to_string())))
            }
            Err(error) => Err(error.into()),
        }
    }
}

fn read(input: &mut File, chunk: &mut [u8], lines: &mut Lines) -> anyhow::Result<()> {
    match input.read(chunk) {
        Ok(0) => lines.end(),
        Ok(count) => lines.feed(&chunk[..count])?,
        Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(())
}
