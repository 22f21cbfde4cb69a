//! Judges the keys of posted messages: whether each is too long, and what it adds to the queue's last values.

use rustc_hash::FxHashMap;
use tickspool_wire::AckCause;

use crate::key::{KEY_BYTES_MAX, Key};
use crate::record::batch::Message;
use crate::store::last_values::{LAST_VALUES_MAX, LastValues, VALUE_OVERHEAD_BYTES, is_delete};
use crate::store::queue::Usage;

pub(super) struct KeyGate<'a> {
    name: &'a str,
    /// Present only if the batch could take the last values past a limit. Otherwise no key needs looking up.
    tight: Option<Tight<'a>>,
    pub(super) keyless: u64,
    /// What the message that was last checked adds.
    checked: Growth,
}

/// The bytes that a partition's last values take, and the most that they may.
#[derive(Clone, Copy, Default)]
pub(super) struct ValueRoom {
    pub(super) used: u64,
    pub(super) limit: u64,
}

struct Tight<'a> {
    values: &'a LastValues,
    keys: u64,
    room: ValueRoom,
    /// By their hashes, the keys that this batch has set so far, each with its largest value.
    sizes: FxHashMap<u64, u64>,
}

/// What one message adds.
#[derive(Clone, Copy, Default)]
struct Growth {
    usage: Usage,
    /// The hash of its key and the size of its value, if it adds anything.
    value: Option<(u64, u64)>,
    is_keyless: bool,
}

impl ValueRoom {
    fn with(self, added: Usage) -> Self {
        Self { used: self.used + added.bytes + added.messages * VALUE_OVERHEAD_BYTES, ..self }
    }
}

impl<'a> KeyGate<'a> {
    /// `at_most` is all that the batch could add, and `fits_quota` whether the quota has room for that.
    pub(super) fn new(
        name: &'a str,
        values: Option<&'a LastValues>,
        room: ValueRoom,
        at_most: Usage,
        fits_quota: bool,
    ) -> Self {
        let is_ample = |values: &LastValues| {
            fits_quota
                && room.with(at_most).used <= room.limit
                && values.usage().messages + at_most.messages <= LAST_VALUES_MAX
        };
        let tight =
            |values: &'a LastValues| Tight { values, keys: values.usage().messages, room, sizes: FxHashMap::default() };
        Self {
            name,
            tight: values.filter(|values| !is_ample(values)).map(tight),
            keyless: 0,
            checked: Growth::default(),
        }
    }

    /// Returns what the message would add to the last values, if that could matter.
    #[inline(never)]
    pub(super) fn check(&mut self, message: &Message<'_>) -> Result<Usage, AckCause> {
        self.checked = self.growth(message)?;
        Ok(self.checked.usage)
    }

    /// A delete, or a value that is no larger than its key's last, is never refused.
    #[inline]
    fn growth(&self, message: &Message<'_>) -> Result<Growth, AckCause> {
        let properties = message.properties();
        let Some(key) = Key::of(&properties, self.name) else {
            return Ok(Growth { is_keyless: true, ..Growth::default() });
        };
        if key.len() > KEY_BYTES_MAX {
            return Err(AckCause::KeyTooLong(KEY_BYTES_MAX as u64));
        }
        match &self.tight {
            Some(tight) if !is_delete(&properties) => tight.check(&key, message.data.len() as u64),
            _ => Ok(Growth::default()),
        }
    }

    /// Counts the message that has just passed [`check`](Self::check), and is stored.
    #[inline]
    pub(super) fn take(&mut self) {
        let growth = self.checked;
        self.keyless += u64::from(growth.is_keyless);
        if let Some((tight, (hash, bytes))) = self.tight.as_mut().zip(growth.value) {
            tight.keys += growth.usage.messages;
            tight.room = tight.room.with(growth.usage);
            tight.sizes.insert(hash, bytes);
        }
    }
}

impl Tight<'_> {
    #[cold]
    fn check(&self, key: &Key<'_>, bytes: u64) -> Result<Growth, AckCause> {
        let hash = key.stable_hash();
        let old = self.sizes.get(&hash).copied().or_else(|| self.values.bytes_of(key));
        let usage = Usage { messages: old.is_none().into(), bytes: bytes.saturating_sub(old.unwrap_or(0)) };
        if usage == Usage::default() {
            Ok(Growth::default())
        } else if self.keys + usage.messages > LAST_VALUES_MAX {
            Err(AckCause::TooManyKeys(LAST_VALUES_MAX))
        } else if self.room.with(usage).used > self.room.limit {
            Err(AckCause::LastValuesFull(self.room.limit))
        } else {
            Ok(Growth { usage, value: Some((hash, bytes)), is_keyless: false })
        }
    }
}

#[cfg(test)]
mod tests {
    use tickspool_wire::{DELETE_PROPERTY, Format, Guid, PropertyStyle, Value, write_properties};

    use super::*;
    use crate::id::Sequence;

    #[test]
    fn at_the_limit_on_keys_a_new_one_is_refused_and_an_update_or_a_delete_is_not() {
        let (values, room) = (LastValues::new(Sequence::FIRST), ValueRoom { used: 0, limit: 1 << 30 });
        let mut gate =
            KeyGate::new("sym", Some(&values), room, Usage { messages: LAST_VALUES_MAX + 1, bytes: 0 }, true);
        gate.tight.as_mut().expect("so many messages could pass the limit").keys = LAST_VALUES_MAX - 1;
        let mut post = |key: &str, payload: &str, is_delete| {
            let (properties, mut data) = ([("sym", key.into()), (DELETE_PROPERTY, Value::Bool(is_delete))], Vec::new());
            let style = write_properties(&mut data, PropertyStyle::New, properties).unwrap();
            data.extend_from_slice(payload.as_bytes());
            let message = Message { guid: Guid::ZERO, format: Format { style, ..Format::PLAIN }, crc: 0, data: &data };
            gate.check(&message).map(|_| gate.take())
        };
        assert_eq!(post("BP", "1", false), Ok(()));
        assert_eq!(post("VOD", "1", false), Err(AckCause::TooManyKeys(LAST_VALUES_MAX)));
        assert_eq!(post("BP", "a longer value", false), Ok(()));
        assert_eq!(post("VOD", "1", true), Ok(()));
    }
}
