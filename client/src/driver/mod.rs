//! The drivers: they give the protocol a socket and a clock, and differ only in how they wait.

#[cfg(feature = "tokio")]
mod asynchronous;
mod blocking;
mod engine;
mod keeper;
mod outlet;
mod polling;
mod sender;
mod steps;

#[cfg(feature = "tokio")]
pub use asynchronous::AsyncClient;
pub use blocking::Client;
pub use polling::PollClient;

/// The methods that never wait or touch the socket, and so are the same in every driver.
macro_rules! shared_methods {
    () => {
        /// The next result of a post, if one has arrived. Those of one queue come in the broker's order.
        #[inline]
        pub fn next_ack(&mut self) -> Option<$crate::Ack> {
            self.engine.protocol.next_ack()
        }

        /// The next message of any queue, if one has arrived. An `Err` concerns that message alone.
        #[inline]
        pub fn next_message(&mut self) -> Option<Result<$crate::Message, $crate::Error>> {
            self.engine.protocol.next_message()
        }

        /// The next change of state, if there has been one.
        #[inline]
        pub fn next_event(&mut self) -> Option<$crate::Event> {
            self.engine.protocol.next_event()
        }

        /// The posts that still await their ACK.
        #[inline]
        pub fn unacked(&self) -> usize {
            self.engine.protocol.unacked()
        }

        /// Whether the client had a connection, with all its queues open, when it last looked.
        #[inline]
        pub fn is_connected(&self) -> bool {
            self.engine.protocol.is_connected()
        }

        /// The URI of a queue, unless its handle is dead.
        pub fn uri(&self, queue: $crate::Queue) -> Option<&$crate::Uri> {
            self.engine.protocol.uri(queue)
        }

        /// Whether a queue broadcasts, once it is open.
        pub fn is_broadcast(&self, queue: $crate::Queue) -> Option<bool> {
            self.engine.protocol.is_broadcast(queue)
        }

        /// Where a [resumable](crate::QueueOptions::resumable) writer stands: what the broker had on record when the
        /// queue was opened, or else what the latest post [reaches](crate::Post::reaching). Other queues give `None`.
        pub fn progress(&self, queue: $crate::Queue) -> Option<$crate::Progress> {
            self.engine.protocol.progress(queue)
        }

        /// The statistics of a queue, unless its handle is dead.
        pub fn stats(&self, queue: $crate::Queue) -> Option<$crate::QueueStats> {
            self.engine.protocol.stats(queue)
        }
    };
}

use shared_methods;
