//! Receiving, where confirming is up to Python.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};

use pyo3::prelude::*;
use tickspool_client::{AsyncClient, Config, Error, Extent, FeedEvent, Producer, Reader, ReceivedUpdate};

use crate::call::{Call, within};
use crate::config::Settings;
use crate::errors::Result;
use crate::exclusive::Exclusive;
use crate::message::{Debt, Message};
use crate::process::Local;
use crate::reading::Reading;

/// The fields of the Python part's `Extent`.
type ExtentFields = (u64, Option<(u64, u64)>, u64, u64, bool);

fn fields_of(extent: Option<Extent>) -> ExtentFields {
    let Extent { end, after, pending, newest_pending, was_kept, .. } = extent.unwrap_or_default();
    (end, after.map(|after| (after.epoch, after.sequence)), pending, newest_pending, was_kept)
}

/// One queue on a connection of its own, so that a slow consumer holds up no other.
#[pyclass(module = "tickspool._native", frozen)]
pub(crate) struct Consumer {
    source: Exclusive<Source>,
    /// It can close the connection even after the reader is gone.
    connection: Local<Producer>,
    is_open: Arc<AtomicBool>,
    #[pyo3(get)]
    extent: ExtentFields,
}

struct Source {
    reader: Reader,
    is_open: Arc<AtomicBool>,
    /// An error that a batch has met, and that is raised after it.
    fault: Option<Error>,
}

#[derive(IntoPyObject)]
enum Item {
    Message(Message),
    /// The fields of the Python part's `Event`.
    Event((&'static str, u64, u64)),
    /// It is `False` in Python.
    End(bool),
}

impl Source {
    fn poll_item(&mut self, cx: &mut Context<'_>, wants_events: bool) -> Poll<std::result::Result<Item, Error>> {
        if let Some(error) = self.fault.take() {
            return Poll::Ready(Err(error));
        }
        Poll::Ready(loop {
            match std::task::ready!(self.reader.poll_update(cx)) {
                Some(Ok(ReceivedUpdate::Message(received))) => {
                    let (message, confirmer) = received.split();
                    break Ok(Item::Message(Message::owed(message, Debt::new(confirmer, Arc::clone(&self.is_open)))));
                }
                Some(Ok(ReceivedUpdate::Event(_, event))) if wants_events => break Ok(Item::Event(describe(event))),
                Some(Ok(ReceivedUpdate::Event(..))) => {}
                Some(Err(error)) => {
                    if let Error::Unreadable { delivery, .. } = error {
                        self.reader.confirmer(delivery).reject();
                    }
                    break Err(error);
                }
                None => break Ok(Item::End(false)),
            }
        })
    }

    fn item_at_hand(&mut self, wants_events: bool) -> Poll<std::result::Result<Item, Error>> {
        self.poll_item(&mut Context::from_waker(Waker::noop()), wants_events)
    }
}

fn describe(event: FeedEvent) -> (&'static str, u64, u64) {
    match event {
        FeedEvent::SnapshotBegin => ("snapshot-begin", 0, 0),
        FeedEvent::SnapshotEnd(position) => ("snapshot-end", position.sequence, 0),
        FeedEvent::CaughtUp => ("caught-up", 0, 0),
        FeedEvent::Lost { first, last } => ("lost", first, last.saturating_sub(first) + 1),
        FeedEvent::Rewound(position) => ("rewound", position.sequence, 0),
        _ => ("end", 0, 0),
    }
}

#[pymethods]
impl Consumer {
    #[staticmethod]
    fn open(settings: &Settings, reading: Reading) -> Call {
        let config = settings.config.clone();
        Call::new(async move {
            let mut client = AsyncClient::connect(config).await?;
            let queue = client.open(&reading.uri, reading.options()).await?;
            let (extent, is_open) = (fields_of(client.extent(queue)), Arc::new(AtomicBool::new(true)));
            let (connection, reader) = client.split();
            let source = Exclusive::new(Source { reader, is_open: Arc::clone(&is_open), fault: None });
            Ok(Self { source, connection: Local::new(connection), is_open, extent })
        })
    }

    /// The next item, if that needs no wait.
    fn poll(&self, wants_events: bool) -> Result<Option<Item>> {
        match self.source.try_with(|source| source.item_at_hand(wants_events))? {
            Some(Poll::Ready(item)) => Ok(Some(item?)),
            _ => Ok(None),
        }
    }

    fn next(&self, wants_events: bool, timeout: Option<f64>) -> Result<Call> {
        let item = self.source.with(move |mut source| async move {
            Ok(std::future::poll_fn(|cx| source.poll_item(cx, wants_events)).await?)
        })?;
        Ok(Call::new(within(timeout, item)))
    }

    /// The messages that are at hand, up to `count`.
    fn drain(&self, count: usize) -> Result<Vec<Message>> {
        let mut messages = Vec::new();
        self.source.try_with(|source| {
            while messages.len() < count {
                match source.item_at_hand(false) {
                    Poll::Ready(Ok(Item::Message(message))) => messages.push(message),
                    Poll::Ready(Err(error)) => return source.fault = Some(error),
                    _ => return,
                }
            }
        })?;
        Ok(messages)
    }

    /// Whether any message that it gave is neither confirmed, rejected nor collected.
    fn has_debts(&self) -> Result<bool> {
        let own_shares = 1 + usize::from(self.source.try_with(|_| ())?.is_some());
        Ok(Arc::strong_count(&self.is_open) > own_shares)
    }

    /// Drops the reader. The queue closes once no message is owed a confirm.
    fn abandon(&self) {
        // In a child of its process there is nothing to drop.
        let _ = self.source.discard();
    }

    fn close(&self) -> Result<Call> {
        let connection = self.connection.get()?.clone();
        self.source.discard()?;
        self.is_open.store(false, Ordering::Relaxed);
        Ok(Call::unit(async move {
            let closed = connection.close().await;
            // Without a connection, the broker takes back what was not confirmed, just as it does at a close.
            Ok(closed.or_else(|error| if matches!(error, Error::ConnectionLost(_)) { Ok(()) } else { Err(error) })?)
        }))
    }
}

/// Asks where feeds begin and end, on a connection that it keeps for that.
#[pyclass(module = "tickspool._native", frozen)]
pub(crate) struct Surveyor {
    config: Config,
    /// A question has the client to itself, so one that is cancelled leaves no queue open.
    client: Exclusive<Option<AsyncClient>>,
}

#[pymethods]
impl Surveyor {
    #[new]
    fn new(settings: &Settings) -> Self {
        Self { config: settings.config.clone(), client: Exclusive::new(None) }
    }

    fn extent(&self, reading: Reading) -> Result<Call> {
        let config = self.config.clone();
        Ok(Call::new(self.client.with(move |mut idle| async move {
            let mut client = match idle.take() {
                Some(client) => client,
                None => AsyncClient::connect(config).await?,
            };
            let queue = client.open(&reading.uri, reading.options()).await?;
            let extent = fields_of(client.extent(queue));
            client.close_queue(queue).await?;
            *idle = Some(client);
            Ok(extent)
        })?))
    }

    fn close(&self) -> Result<Call> {
        let client = self.client.take()?;
        Ok(Call::unit(async move {
            if let Some(client) = client.await?.flatten() {
                // It holds nothing, so a close that fails loses nothing.
                let _ = client.close().await;
            }
            Ok(())
        }))
    }
}
