//! `tickspool top`: a live view of rates, backlogs, latency and shards.

mod figures;
mod screen;
#[cfg(test)]
mod tests;

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use tickspool_client::admin::{AdminClient, Answer, Command};

use self::figures::Sample;
use self::screen::Screen;
use crate::broker_address::BrokerAddress;
use crate::terminal::{SIGNAL_CHECK_INTERVAL, stop_flag};

const INTERVAL_MIN: Duration = Duration::from_millis(100);

/// Watch rates, backlogs, latency and shards
///
/// The queues are the whole cluster's. The shards and the latencies are those of the node that answers. Press `s` to
/// sort, the arrows to scroll, and `q` to leave.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tickspool top --broker 10.0.0.1:30114 --interval 500ms")]
pub(crate) struct Args {
    #[command(flatten)]
    broker: BrokerAddress,
    /// How often to ask the broker
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = humantime::parse_duration)]
    interval: Duration,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    ensure!(args.interval >= INTERVAL_MIN, "give an --interval of at least {INTERVAL_MIN:?}");
    ensure!(std::io::stdout().is_terminal(), "this needs a terminal; a script can use `tickspool queue list --json`");
    let mut session = args.broker.connect_admin()?;
    let mut screen = Screen::default();
    screen.update(Ok(sample(&mut session)?));

    // The broker is asked from another thread, so that the keys work while it does not answer.
    let (sender, samples) = mpsc::sync_channel(1);
    std::thread::Builder::new().spawn(move || watch(&args, session, &sender)).context("cannot start a thread")?;
    let stop = stop_flag()?;
    let shown = ratatui::try_init().and_then(|mut terminal| {
        let shown = show(&mut terminal, screen, &samples, &stop);
        // Its destructor would try this again, and panic as it reported the failure to a terminal that has closed.
        if terminal.show_cursor().is_err() {
            std::mem::forget(terminal);
        }
        shown
    });
    let _ = ratatui::try_restore();
    shown.context("cannot use the terminal")
}

fn show(
    terminal: &mut DefaultTerminal,
    mut screen: Screen,
    samples: &Receiver<anyhow::Result<Sample>>,
    stop: &AtomicBool,
) -> std::io::Result<()> {
    // Keys are read on another thread, since that read never returns once the terminal has closed.
    let (sender, events) = mpsc::sync_channel(1);
    std::thread::Builder::new().spawn(move || while sender.send(event::read()).is_ok() {})?;
    while !stop.load(Relaxed) {
        samples.try_iter().for_each(|sample| screen.update(sample));
        terminal.draw(|frame| screen.draw(frame, Instant::now()))?;
        if let Ok(event) = events.recv_timeout(SIGNAL_CHECK_INTERVAL)
            && let Some(key) = event?.as_key_press_event()
        {
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => break,
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => break,
                other => screen.press(other),
            }
        }
    }
    Ok(())
}

fn watch(args: &Args, session: AdminClient, sender: &SyncSender<anyhow::Result<Sample>>) {
    let mut session = Some(session);
    loop {
        std::thread::sleep(args.interval);
        let connected = session.take().map_or_else(|| args.broker.connect_admin(), Ok);
        let sampled = connected.and_then(|mut it| sample(&mut it).inspect(|_| session = Some(it)));
        if sender.send(sampled).is_err() {
            return;
        }
    }
}

fn sample(session: &mut AdminClient) -> anyhow::Result<Sample> {
    let (shards, at) = (session.run(&Command::ShowShards)?, Instant::now());
    match (shards, session.run(&Command::ListQueues { domain: None })?) {
        (Answer::Shards(shards), Answer::Queues(queues)) => Ok(Sample { shards, at, queues }),
        _ => bail!("the broker's answers are not those to our commands"),
    }
}
