//! Tells from outside when a broker writes anything but its log, by watching which segment files change.
//!
//! The log goes to one file at a time. So writes that move on to another file are a segment change, and writes that
//! go back and forth are a checkpoint, a compaction or the preparing of a segment.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Result, ensure};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    LogOnly,
    SegmentChange,
    Background,
}

pub(crate) struct Watcher {
    events: OwnedFd,
    last_file: CString,
}

impl Watcher {
    /// Watches the one partition of the broker in `folder`.
    pub(crate) fn new(folder: &Path) -> Result<Self> {
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        inotify::add_watch(&events, folder.join("data/partition-0"), WatchFlags::MODIFY)?;
        Ok(Self { events, last_file: CString::default() })
    }

    /// What was written since the last call. The kernel merges a file's consecutive events, so this reads few.
    pub(crate) fn take(&mut self) -> Result<Activity> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut reader, mut switches) = (inotify::Reader::new(&self.events, &mut buffer), 0);
        loop {
            let event = match reader.next() {
                Err(Errno::AGAIN) => break,
                event => event?,
            };
            ensure!(!event.events().contains(ReadFlags::QUEUE_OVERFLOW), "lost track of the broker's writes");
            let segment = event.file_name().filter(|name| name.to_bytes().starts_with(b"segment-"));
            if let Some(name) = segment.filter(|&name| name != self.last_file.as_c_str()) {
                switches += u32::from(!self.last_file.is_empty());
                name.clone_into(&mut self.last_file);
            }
        }
        Ok(match switches {
            0 => Activity::LogOnly,
            1 => Activity::SegmentChange,
            _ => Activity::Background,
        })
    }
}
