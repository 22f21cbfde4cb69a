//! A consumer that Python's threads and tasks take turns to use, and that any of them can close.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future;
use tokio::sync::{Mutex, OwnedMappedMutexGuard, OwnedMutexGuard, watch};

use crate::errors::{ClosedError, Raised, Result, Timeout};
use crate::process::Local;

/// A call ends only when it is polled, and the event loop of one may have stopped for good.
const TURN_WAIT_MAX: Duration = Duration::from_secs(10);

pub(crate) type Turn<T> = OwnedMappedMutexGuard<Option<T>, T>;

/// Empty once a close has taken the value.
type Slot<T> = Arc<Mutex<Option<T>>>;

pub(crate) struct Exclusive<T>(Local<(Slot<T>, watch::Sender<bool>)>);

impl<T: Send + 'static> Exclusive<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Local::new((Arc::new(Mutex::new(Some(value))), watch::Sender::new(false))))
    }

    /// Runs `work` when its turn comes. A close cancels it.
    pub(crate) fn with<R, F: Future<Output = Result<R>> + Send, W: FnOnce(Turn<T>) -> F + Send>(
        &self,
        work: W,
    ) -> Result<impl Future<Output = Result<R>> + Send + use<T, R, F, W>> {
        let (value, closing) = self.0.get()?;
        let (value, mut closing) = (Arc::clone(value), closing.subscribe());
        let cancelled = async move {
            let _ = closing.wait_for(|&is_closing| is_closing).await;
            Err(closed())
        };
        let worked = async move {
            work(OwnedMutexGuard::try_map(value.lock_owned().await, Option::as_mut).map_err(|_| closed())?).await
        };
        Ok(future::or(cancelled, worked))
    }

    /// Runs `work` now, unless another call has the turn or it is closed.
    pub(crate) fn try_with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Result<Option<R>> {
        Ok(self.0.get()?.0.try_lock().ok().and_then(|mut value| value.as_mut().map(work)))
    }

    /// Ends the calls that wait, and drops the value unless one of them still has it.
    pub(crate) fn discard(&self) -> Result<()> {
        let (value, closing) = self.0.get()?;
        closing.send_replace(true);
        drop(value.try_lock().ok().and_then(|mut value| value.take()));
        Ok(())
    }

    /// Ends the calls that wait, and gives the value unless an earlier close has taken it.
    pub(crate) fn take(&self) -> Result<impl Future<Output = Result<Option<T>>> + Send + use<T>> {
        let (value, closing) = self.0.get()?;
        closing.send_replace(true);
        let value = Arc::clone(value);
        Ok(async move {
            let turn = tokio::time::timeout(TURN_WAIT_MAX, value.lock()).await;
            Ok(turn
                .map_err(|_| Timeout::new_err("cannot close the consumer, since another call is still using it"))?
                .take())
        })
    }
}

fn closed() -> Raised {
    ClosedError::new_err("the consumer is closed").into()
}
