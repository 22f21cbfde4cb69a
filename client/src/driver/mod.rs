//! The drivers: they give the protocol a socket and a clock, and differ only in how they wait.

#[cfg(feature = "tokio")]
mod asynchronous;
mod blocking;
mod dialler;
mod engine;
mod flusher;
#[cfg(feature = "tokio")]
mod handles;
mod pending;
mod polling;
mod send_buffer;
mod sender;
mod socket;
mod steps;

#[cfg(feature = "tokio")]
pub use asynchronous::AsyncClient;
pub use blocking::Client;
#[cfg(feature = "tokio")]
pub use handles::{Confirmer, PendingAck, Producer, Reader, Received, ReceivedUpdate};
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
        #[inline(always)]
        pub fn next_message(&mut self) -> Option<Result<$crate::Message, $crate::Error>> {
            self.engine.protocol.next_message()
        }

        /// The next message or [feed event](crate::FeedEvent) of any queue, if one has arrived, in the broker's order.
        #[inline]
        pub fn next_update(&mut self) -> Option<Result<$crate::Update, $crate::Error>> {
            self.engine.protocol.next_update()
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

        /// The URI of a queue, while its handle is valid.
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

        /// What a queue held for this reader when it was last opened. Only a Tickspool broker reports it.
        pub fn extent(&self, queue: $crate::Queue) -> Option<$crate::Extent> {
            self.engine.protocol.extent(queue)
        }

        /// The statistics of a queue, while its handle is valid.
        pub fn stats(&self, queue: $crate::Queue) -> Option<$crate::QueueStats> {
            self.engine.protocol.stats(queue)
        }
    };
}

/// The calls that block the thread, which [`Client`] and [`PollClient`] share.
macro_rules! blocking_methods {
    () => {
        /// Opens a queue, creating it if need be, and waits for the broker's answer.
        pub fn open(&mut self, uri: impl AsRef<str>, options: QueueOptions) -> Result<Queue, Error> {
            let queue = self.engine.protocol.open(self.engine.now(), uri, options)?;
            self.engine.block_on(steps::completed(queue)).map(|()| queue)
        }

        /// Sends what is buffered, and waits until a message, an ACK or an event can be taken. False after `timeout`.
        pub fn wait(&mut self, timeout: Duration) -> Result<bool, Error> {
            self.engine.resolving_turn();
            Ok(self.engine.block_until(self.engine.deadline_after(timeout), steps::anything_to_take)?.is_some())
        }

        /// Replaces a reader's subscriptions; none pauses it. If the broker refuses, the old ones stay.
        pub fn configure(
            &mut self,
            queue: Queue,
            subscriptions: impl IntoIterator<Item = Subscription>,
        ) -> Result<(), Error> {
            self.engine.start_configure(queue, subscriptions)?;
            self.engine.block_on(steps::completed(queue))
        }

        /// Closes a queue, once its posts are acknowledged. Its unconfirmed messages go back to the broker.
        pub fn close_queue(&mut self, queue: Queue) -> Result<(), Error> {
            self.engine.start_close_queue(queue)?;
            self.engine.block_on(steps::completed(queue))
        }

        /// Sends what is buffered, waits for the ACKs still due, and disconnects.
        ///
        /// A failed post whose ACK was never taken is reported here. Without a connection it ends at once, and open
        /// posts fail as unknown.
        pub fn close(mut self) -> Result<(), Error> {
            self.engine.protocol.stop(self.engine.now());
            self.engine.block_on(steps::stopped)
        }
    };
}

use {blocking_methods, shared_methods};
