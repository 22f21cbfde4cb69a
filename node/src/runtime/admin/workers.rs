//! A few threads and a bounded queue of work for them.

use std::io;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};

type Work = Box<dyn FnOnce() + Send>;

pub(crate) struct Workers(SyncSender<Work>);

impl Workers {
    pub(crate) fn start(name: &str, threads: usize, waiting_max: usize) -> io::Result<Self> {
        let (sender, receiver) = mpsc::sync_channel::<Work>(waiting_max);
        let receiver = Arc::new(Mutex::new(receiver));
        for _ in 0..threads {
            let receiver = Arc::clone(&receiver);
            let next = move || receiver.lock().ok()?.recv().ok();
            std::thread::Builder::new()
                .name(name.to_owned())
                .spawn(move || std::iter::from_fn(next).for_each(|work| work()))?;
        }
        Ok(Self(sender))
    }

    /// Returns false if too much is waiting already.
    pub(crate) fn offer(&self, work: impl FnOnce() + Send + 'static) -> bool {
        self.0.try_send(Box::new(work)).is_ok()
    }
}
