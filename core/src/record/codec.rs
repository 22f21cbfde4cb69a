//! The little-endian fields that records and checkpoints are made of.
//!
//! ```text
//! frame:  | kind u32 | length u32, these 8 bytes included | body |
//! text:   | length u32 | UTF-8 |
//! ```

use std::ops::Range;
use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::domain::Domain;
use crate::id::{DomainId, PartitionId, QueueAddress, QueueId, Sequence};

pub(crate) const FRAME_HEADER_BYTES: usize = 8;

/// Stored bytes that this build cannot make sense of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the data holds {0}")]
pub struct Malformed(pub(crate) &'static str);

const CUT_SHORT: Malformed = Malformed("a record that is cut short");

/// Appends a frame whose body `write` supplies.
pub(crate) fn framed(out: &mut BytesMut, kind: u32, write: impl FnOnce(&mut BytesMut)) {
    let start = out.len();
    out.put_u32_le(kind);
    out.put_u32_le(0);
    write(out);
    let length = (out.len() - start) as u32;
    out[start + 4..start + FRAME_HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
}

/// The span, kind and body of each frame in `bytes`. An error is the last item.
pub(crate) fn frames(bytes: &[u8]) -> impl Iterator<Item = Result<(Range<usize>, u32, Decoder<'_>), Malformed>> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let start = std::mem::replace(&mut offset, bytes.len());
        let mut rest = Decoder(bytes.get(start..).filter(|rest| !rest.is_empty())?);
        Some((|| {
            let (kind, length) = (rest.u32()?, rest.u32()? as usize);
            let body = rest.bytes(length.checked_sub(FRAME_HEADER_BYTES).ok_or(CUT_SHORT)?)?;
            offset = start + length;
            Ok((start..offset, kind, Decoder(body)))
        })())
    })
}

pub(crate) trait Encode: BufMut {
    fn put_text(&mut self, text: &str) {
        self.put_u32_le(text.len() as u32);
        self.put_slice(text.as_bytes());
    }

    fn put_range(&mut self, range: &Range<Sequence>) {
        self.put_u64_le(range.start.0);
        self.put_u64_le(range.end.0);
    }

    fn put_address(&mut self, address: QueueAddress) {
        self.put_u16_le(address.partition.0);
        self.put_u64_le(address.queue.0);
    }

    fn put_domain(&mut self, domain: &Domain) {
        self.put_u32_le(domain.id.0);
        self.put_u64_le(domain.revision);
        self.put_text(&domain.name);
        self.put_json(&domain.settings);
    }

    fn put_json(&mut self, settings: &impl Serialize) {
        self.put_text(&serde_json::to_string(settings).expect("settings are plain data"));
    }
}

impl Encode for BytesMut {}

pub(crate) struct Decoder<'a>(&'a [u8]);

impl<'a> Decoder<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub(crate) fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    pub(crate) fn bytes(&mut self, length: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..length).ok_or(CUT_SHORT)
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (array, rest) = self.0.split_first_chunk().ok_or(CUT_SHORT)?;
        self.0 = rest;
        Ok(*array)
    }

    pub(crate) fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_le_bytes)
    }

    pub(crate) fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_le_bytes)
    }

    pub(crate) fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_le_bytes)
    }

    pub(crate) fn text(&mut self) -> Result<String, Malformed> {
        let length = self.u32()? as usize;
        String::from_utf8(self.bytes(length)?.to_vec()).map_err(|_| Malformed("a name that is not UTF-8"))
    }

    pub(crate) fn range(&mut self) -> Result<Range<Sequence>, Malformed> {
        let range = Sequence(self.u64()?)..Sequence(self.u64()?);
        if range.is_empty() { Err(Malformed("an empty range")) } else { Ok(range) }
    }

    pub(crate) fn address(&mut self) -> Result<QueueAddress, Malformed> {
        Ok(QueueAddress { partition: PartitionId(self.u16()?), queue: QueueId(self.u64()?) })
    }

    pub(crate) fn domain(&mut self) -> Result<Arc<Domain>, Malformed> {
        let (id, revision, name) = (DomainId(self.u32()?), self.u64()?, self.text()?);
        Ok(Arc::new(Domain { id, revision, name, settings: self.json()? }))
    }

    pub(crate) fn json<T: DeserializeOwned>(&mut self) -> Result<T, Malformed> {
        serde_json::from_str(&self.text()?).map_err(|_| Malformed("unreadable settings"))
    }

    pub(crate) fn until_end<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<Vec<T>, Malformed> {
        std::iter::from_fn(|| (!self.0.is_empty()).then(|| item(self))).collect()
    }
}
