//! Runs a sequence of disk steps, written as one `async` function, behind a poll interface.
//!
//! Recovery and scans are long chains of "read, then decide". The compiler builds their state machines. There is no
//! executor and no waker: the function resumes when a completion is handed in, so a run stays deterministic.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use crate::{DiskOp, DiskReply, DiskRequest, DiskResult, FileName, JournalError, RequestId};

#[derive(Default)]
struct RequestQueue {
    next_id: u64,
    requests: VecDeque<DiskRequest>,
    /// The requests whose outcome is still wanted, with that outcome once it has come.
    wanted: BTreeMap<RequestId, Option<DiskResult>>,
    in_flight: usize,
}

/// The handle with which a task makes disk requests.
#[derive(Clone, Default)]
pub(crate) struct Io(Rc<RefCell<RequestQueue>>);

impl Io {
    /// Issues a request at once.
    pub(crate) fn submit(&self, op: DiskOp) -> PendingRequest {
        let mut queue = self.0.borrow_mut();
        let id = RequestId(queue.next_id);
        let request = PendingRequest { io: self.clone(), id, verb: op.verb(), file: op.file() };
        queue.next_id += 1;
        queue.in_flight += 1;
        queue.wanted.insert(id, None);
        queue.requests.push_back(DiskRequest { id, op });
        request
    }

    pub(crate) async fn run(&self, op: DiskOp) -> Result<DiskReply, JournalError> {
        self.submit(op).reply().await
    }

    /// Waits until nothing is in flight, and returns the first unused request id.
    pub(crate) async fn wait_until_idle(&self) -> RequestId {
        poll_fn(|_| if self.0.borrow().in_flight == 0 { Poll::Ready(()) } else { Poll::Pending }).await;
        RequestId(self.0.borrow().next_id)
    }
}

/// A request in flight. Dropping it discards the outcome.
pub(crate) struct PendingRequest {
    io: Io,
    id: RequestId,
    verb: &'static str,
    file: Option<FileName>,
}

impl PendingRequest {
    pub(crate) async fn outcome(&self) -> DiskResult {
        let take = || self.io.0.borrow_mut().wanted.get_mut(&self.id).and_then(Option::take);
        poll_fn(|_| take().map_or(Poll::Pending, Poll::Ready)).await
    }

    pub(crate) async fn reply(self) -> Result<DiskReply, JournalError> {
        self.outcome().await.map_err(|error| JournalError::Disk { verb: self.verb, file: self.file, error })
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        self.io.0.borrow_mut().wanted.remove(&self.id);
    }
}

/// The handle with which a task sends events to its caller.
pub(crate) struct EventSink<Event>(Rc<RefCell<VecDeque<Event>>>);

impl<Event> EventSink<Event> {
    pub(crate) fn emit(&self, event: Event) {
        self.0.borrow_mut().push_back(event);
    }
}

pub(crate) struct DiskTask<Event> {
    io: Io,
    events: EventSink<Event>,
    body: Option<Pin<Box<dyn Future<Output = ()>>>>,
}

impl<Event> DiskTask<Event> {
    pub(crate) fn start<Body: Future<Output = ()> + 'static>(body: impl FnOnce(Io, EventSink<Event>) -> Body) -> Self {
        let (io, events) = (Io::default(), Rc::default());
        let body = Box::pin(body(io.clone(), EventSink(Rc::clone(&events))));
        let mut task = Self { io, events: EventSink(events), body: Some(body) };
        task.resume();
        task
    }

    pub(crate) fn poll_request(&mut self) -> Option<DiskRequest> {
        self.io.0.borrow_mut().requests.pop_front()
    }

    pub(crate) fn handle_completion(&mut self, id: RequestId, result: DiskResult) {
        {
            let mut queue = self.io.0.borrow_mut();
            queue.in_flight = queue.in_flight.checked_sub(1).expect("a request is in flight");
            if let Some(outcome) = queue.wanted.get_mut(&id) {
                *outcome = Some(result);
            }
        }
        self.resume();
    }

    pub(crate) fn poll_event(&mut self) -> Option<Event> {
        self.events.0.borrow_mut().pop_front()
    }

    fn resume(&mut self) {
        let mut context = Context::from_waker(Waker::noop());
        if self.body.as_mut().is_some_and(|body| body.as_mut().poll(&mut context).is_ready()) {
            self.body = None;
        }
    }
}

impl<Event> fmt::Debug for DiskTask<Event> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DiskTask").finish_non_exhaustive()
    }
}
