//! How other threads reach the node.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use tickspool_core::Notice;
use tickspool_shard::runtime::{Doorbells, Socket};
use tickspool_wire::admin::{Answer, Command, CommandError};

use crate::node::Node;

/// Takes the lines of the broker's log, from any thread. It must not block.
pub type LogSink = Arc<dyn Fn(Notice) + Send + Sync>;

type Call = Box<dyn FnOnce(&mut Node<Socket>) + Send>;

/// Something for the node thread to do.
pub(super) enum Request {
    Call(Call),
    Command(Command, Sender<Result<Answer, CommandError>>),
}

#[derive(Clone)]
pub(super) struct NodeHandle {
    requests: Sender<Request>,
    pub(super) doorbells: Arc<Doorbells>,
}

/// Stops a broker from another thread.
#[derive(Clone)]
pub struct Stopper(pub(super) NodeHandle);

impl Stopper {
    /// Has [`Broker::run`](super::Broker::run) stop in good order and return. A second call ends its wait for consumers.
    pub fn stop(&self) {
        self.0.tell(Node::stop);
    }
}

impl NodeHandle {
    pub(super) fn new(doorbells: Arc<Doorbells>) -> (Self, Receiver<Request>) {
        let (requests, receiver) = mpsc::channel();
        (Self { requests, doorbells }, receiver)
    }

    /// Has the node thread do something, without waiting for it.
    pub(super) fn tell(&self, call: impl FnOnce(&mut Node<Socket>) + Send + 'static) {
        self.send(Request::Call(Box::new(call)));
    }

    /// Has the node thread do something, and waits for the result.
    pub(super) fn ask<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Node<Socket>) -> T + Send + 'static,
    ) -> Result<T, CommandError> {
        let (sender, receiver) = mpsc::channel();
        self.tell(move |node| drop(sender.send(call(node))));
        receiver.recv().map_err(|_| CommandError::Stopping)
    }

    /// Runs a command with every right, and waits for its outcome.
    pub(super) fn run(&self, command: Command) -> Result<Answer, CommandError> {
        let (sender, receiver) = mpsc::channel();
        self.send(Request::Command(command, sender));
        receiver.recv().unwrap_or(Err(CommandError::Stopping))
    }

    fn send(&self, request: Request) {
        if self.requests.send(request).is_ok() {
            self.doorbells.node.ring_anyway();
        }
    }
}
