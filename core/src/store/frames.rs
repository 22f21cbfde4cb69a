//! The steps in which a checkpoint is written, and the frames that each writes.

use bytes::{BufMut, BytesMut};

use crate::record::codec::framed;

pub(super) const ITEMS_PER_FRAME: usize = 1024;

/// Writes some frames when its turn comes.
pub(super) type Step = Box<dyn FnOnce(&mut BytesMut)>;

pub(super) fn step(write: impl FnOnce(&mut BytesMut) + 'static) -> Step {
    Box::new(write)
}

/// Writes `items` as frames of one kind that each begin with `head`.
pub(super) fn put_list<T>(
    out: &mut BytesMut,
    (kind, head): (u32, &[u8]),
    items: impl IntoIterator<Item = T>,
    put: impl Fn(&mut BytesMut, T),
) {
    let mut items = items.into_iter().peekable();
    while items.peek().is_some() {
        framed(out, kind, |out| {
            out.put_slice(head);
            items.by_ref().take(ITEMS_PER_FRAME).for_each(|item| put(out, item));
        });
    }
}
