//! What a mode reads.

use std::time::Duration;

use crate::{Subscription, Uri};

/// A little more than a broker takes to drop a connection that has fallen silent.
const WAIT_MAX: Duration = Duration::from_secs(45);

/// A queue, and what to read from it. A URI converts into one that reads every message.
///
/// ```
/// use tickspool_client::{Subscription, modes::Source};
///
/// let large_trades = Source::new("bmq://local.fanout/trades?id=a").subscribe(Subscription::matching("qty >= 1000"));
/// ```
#[derive(Debug, Clone)]
pub struct Source {
    pub(crate) uri: String,
    pub(crate) subscriptions: Vec<Subscription>,
    pub(crate) competes: bool,
    pub(crate) wait_max: Duration,
    pub(crate) accepts_new_queue: bool,
}

impl Source {
    /// Every message of this queue. The window is 1,000 messages, or 32,768 in a mode that keeps a log.
    pub fn new(uri: impl AsRef<str>) -> Self {
        let uri = uri.as_ref().into();
        Self { uri, subscriptions: Vec::new(), competes: false, wait_max: WAIT_MAX, accepts_new_queue: false }
    }

    /// Adds a subscription, with its own window.
    pub fn subscribe(mut self, subscription: Subscription) -> Self {
        self.subscriptions.push(subscription);
        self
    }

    /// Lets a mode that keeps a log share its app with other readers, which it otherwise
    /// [does not](crate::QueueOptions::exclusive).
    ///
    /// Messages may then come out of order, and one that this consumer has committed may reach another as well. Use it
    /// where no message matches the subscriptions of two readers.
    pub fn competing(self) -> Self {
        Self { competes: true, ..self }
    }

    /// How long a mode that keeps a log waits for the app's other readers to leave. The default of 45 s outlasts the
    /// connection of a predecessor whose machine has failed.
    pub fn wait_for_turn(self, wait_max: Duration) -> Self {
        Self { wait_max, ..self }
    }

    /// Lets a mode that keeps a log go on when its queue has been made anew, as on a broker that was wiped or replaced.
    /// By default that is an error, since messages may have been lost. Idle time alone never causes it.
    pub fn accept_new_queue(self) -> Self {
        Self { accepts_new_queue: true, ..self }
    }
}

macro_rules! source_from {
    ($($uri:ty),*) => {$(
        impl From<$uri> for Source {
            fn from(uri: $uri) -> Self {
                Self::new(uri)
            }
        }
    )*};
}

source_from!(&str, String, &String, Uri, &Uri);
