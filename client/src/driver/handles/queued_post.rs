//! A post on its way from a producer to the task, with a copy of all that it borrowed.

use std::cell::RefCell;

use bytes::{Bytes, BytesMut};
use smallvec::SmallVec;
use tickspool_wire::{PropertyStyle, write_properties};

use super::acks::{PendingAck, Promise};
use crate::post::Name;
use crate::protocol::Protocol;
use crate::{Compression, Error, MessageError, Post, Properties, Queue, Token};

/// The posts on their way to one task take at most this much, or are a single larger one.
pub(super) const QUEUED_BYTES_MAX: u32 = 4 << 20;
/// There are at most this many, since each counts as at least its share of those bytes.
pub(super) const QUEUED_POSTS_MAX: usize = 8192;
/// Each thread cuts its copies from buffers of this size. A post of over a quarter of it gets one of its own.
const ARENA_BYTES: usize = 128 << 10;

#[derive(Debug)]
pub(super) struct QueuedPost {
    queue: Queue,
    /// Its properties, as they travel, and then its payload.
    data: Bytes,
    style: PropertyStyle,
    compression: Compression,
    name: Name,
    is_delete: bool,
    pub(super) promise: Promise,
}

impl QueuedPost {
    #[inline(always)]
    pub(super) fn new(queue: Queue, post: &Post<'_>) -> Result<(Self, PendingAck), Error> {
        let (style, data) = match post.properties {
            [] => (PropertyStyle::None, joined(&[], post.payload)),
            _ => (PropertyStyle::New, with_properties(post)?),
        };
        let (&Post { compression, name, is_delete, .. }, (promise, ack)) = (post, Promise::new(queue));
        Ok((Self { queue, data, style, compression, name, is_delete, promise }, ack))
    }

    /// What it takes of [`QUEUED_BYTES_MAX`].
    #[inline]
    pub(super) fn room(&self) -> u32 {
        self.data.len().clamp(QUEUED_BYTES_MAX as usize / QUEUED_POSTS_MAX, QUEUED_BYTES_MAX as usize) as u32
    }

    #[inline(always)]
    pub(super) fn post_to(&self, protocol: &mut Protocol) -> Result<Token, Error> {
        let &Self { queue, ref data, style, compression, name, is_delete, .. } = self;
        let post = Post { payload: data, properties: &[], compression, name, wants_ack: true, is_delete };
        if style == PropertyStyle::None {
            return protocol.post(queue, post);
        }
        let area = Properties::parse(data, style).map_err(MessageError::from)?;
        let pairs = area.iter().map(|(name, value)| (str::from_utf8(name).expect("it was given as text"), value));
        let properties = SmallVec::<[_; 16]>::from_iter(pairs);
        protocol.post(queue, Post { payload: &data[area.area_len()..], properties: &properties, ..post })
    }
}

fn with_properties(post: &Post<'_>) -> Result<Bytes, MessageError> {
    thread_local!(static AREA: RefCell<Vec<u8>> = RefCell::default());
    AREA.with_borrow_mut(|area| {
        area.clear();
        area.shrink_to(ARENA_BYTES);
        write_properties(area, PropertyStyle::New, post.properties.iter().copied())?;
        Ok(joined(area, post.payload))
    })
}

#[inline(always)]
fn joined(area: &[u8], payload: &[u8]) -> Bytes {
    let length = area.len() + payload.len();
    if length > ARENA_BYTES / 4 {
        return [area, payload].concat().into();
    }
    thread_local!(static ARENA: RefCell<BytesMut> = RefCell::default());
    ARENA.with_borrow_mut(|arena| {
        if arena.capacity() < length {
            arena.reserve(ARENA_BYTES);
        }
        arena.extend_from_slice(area);
        arena.extend_from_slice(payload);
        arena.split().freeze()
    })
}
