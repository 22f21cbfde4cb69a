//! A few threads and a bounded queue of work for them.

use std::io;
use std::sync::mpsc::{self, SyncSender, TrySendError};
use std::sync::{Arc, Mutex};

pub(super) struct Workers<Job>(SyncSender<Job>);

impl<Job: Send + 'static> Workers<Job> {
    pub(super) fn start(
        name: &str,
        threads: usize,
        waiting_max: usize,
        work: impl Fn(Job) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(waiting_max);
        let receiver = Arc::new(Mutex::new(receiver));
        for _ in 0..threads {
            let (receiver, work) = (Arc::clone(&receiver), work.clone());
            let next = move || receiver.lock().ok()?.recv().ok();
            std::thread::Builder::new().name(name.to_owned()).spawn(move || std::iter::from_fn(next).for_each(work))?;
        }
        Ok(Self(sender))
    }

    /// Gives the job back if too many are waiting already.
    pub(super) fn offer(&self, job: Job) -> Result<(), Job> {
        self.0.try_send(job).map_err(|(TrySendError::Full(job) | TrySendError::Disconnected(job))| job)
    }
}
