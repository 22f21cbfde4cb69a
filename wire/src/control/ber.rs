//! The part of X.690 BER that the control schema uses: implicit context tags, and both forms of length.

use super::DecodeError;

pub(super) const SEQUENCE: u8 = 0x30;
pub(super) const NO_CHOICE: DecodeError = DecodeError::Ber("a choice is empty or unknown");

const CONTEXT: u8 = 0x80;
const CONSTRUCTED: u8 = 0x20;
const LONG_TAG: u8 = 0x1f;
const INDEFINITE: u8 = 0x80;
/// The schema nests 9 deep. Finding the end of an indefinite value rereads it at each level, so this bounds time too.
const DEPTH_MAX: usize = 32;
const TRUNCATED: DecodeError = DecodeError::Ber("a value runs past its container");

/// A type that can be a field of a sequence.
pub(super) trait Field: Sized {
    fn write(&self, tag: u8, out: &mut Vec<u8>);

    fn read(element: Element<'_>) -> Result<Self, DecodeError>;

    /// Whether JSON leaves the key out.
    fn is_omitted(&self) -> bool {
        false
    }
}

/// A sequence, which can be an element of an array as well as a field.
pub(super) trait Sequence: Field {
    fn write_fields(&self, out: &mut Vec<u8>);
}

/// One identifier and its contents.
#[derive(Clone, Copy)]
pub(super) struct Element<'a> {
    identifier: u8,
    contents: &'a [u8],
}

impl<'a> Element<'a> {
    /// The outermost sequence. The padding after it is not looked at.
    pub(super) fn root(mut bytes: &'a [u8]) -> Result<Self, DecodeError> {
        let root = Self::take(&mut bytes, 0)?;
        if root.identifier == SEQUENCE { Ok(root) } else { Err(DecodeError::Ber("the root is not a sequence")) }
    }

    /// The context tag, if it has one that the schema could know.
    pub(super) fn tag(&self) -> Option<u8> {
        (self.identifier & 0xc0 == CONTEXT).then_some(self.identifier & LONG_TAG)
    }

    pub(super) fn for_each_child(
        self,
        mut visit: impl FnMut(Self) -> Result<(), DecodeError>,
    ) -> Result<(), DecodeError> {
        if self.identifier & CONSTRUCTED == 0 {
            return Err(DecodeError::Ber("a primitive value stands where a constructed one belongs"));
        }
        let mut rest = self.contents;
        while !rest.is_empty() {
            visit(Self::take(&mut rest, 0)?)?;
        }
        Ok(())
    }

    pub(super) fn child(self, tag: u8) -> Result<Option<Self>, DecodeError> {
        let mut found = None;
        self.for_each_child(|child| {
            if child.tag() == Some(tag) {
                found = Some(child);
            }
            Ok(())
        })?;
        Ok(found)
    }

    pub(super) fn primitive(self) -> Result<&'a [u8], DecodeError> {
        if self.identifier & CONSTRUCTED != 0 {
            return Err(DecodeError::Ber("a constructed value stands where a primitive one belongs"));
        }
        Ok(self.contents)
    }

    fn take(rest: &mut &'a [u8], depth: usize) -> Result<Self, DecodeError> {
        let mut byte = || rest.split_off_first().copied().ok_or(TRUNCATED);
        let identifier = byte()?;
        if identifier & LONG_TAG == LONG_TAG {
            while byte()? & 0x80 != 0 {}
        }
        let length = match byte()? {
            INDEFINITE => return Self::take_indefinite(identifier, rest, depth),
            short @ ..INDEFINITE => usize::from(short),
            long => (0..long & 0x7f)
                .try_fold(0usize, |length, _| Ok(length.checked_mul(256).ok_or(TRUNCATED)? | usize::from(byte()?)))?,
        };
        Ok(Self { identifier, contents: rest.split_off(..length).ok_or(TRUNCATED)? })
    }

    fn take_indefinite(identifier: u8, rest: &mut &'a [u8], depth: usize) -> Result<Self, DecodeError> {
        if identifier & CONSTRUCTED == 0 {
            return Err(DecodeError::Ber("a primitive value has no length"));
        }
        if depth == DEPTH_MAX {
            return Err(DecodeError::Ber("values are nested too deeply"));
        }
        let start = *rest;
        while !rest.starts_with(&[0, 0]) {
            Self::take(rest, depth + 1)?;
        }
        let contents = &start[..start.len() - rest.len()];
        *rest = &rest[2..];
        Ok(Self { identifier, contents })
    }
}

/// Writes a constructed value in the indefinite form, as the official encoder does.
pub(super) fn constructed(identifier: u8, out: &mut Vec<u8>, contents: impl FnOnce(&mut Vec<u8>)) {
    out.extend_from_slice(&[identifier, INDEFINITE]);
    contents(out);
    out.extend_from_slice(&[0, 0]);
}

pub(super) fn constructed_field(tag: u8, out: &mut Vec<u8>, contents: impl FnOnce(&mut Vec<u8>)) {
    constructed(CONTEXT | CONSTRUCTED | tag, out, contents);
}

pub(super) fn primitive_field(tag: u8, out: &mut Vec<u8>, contents: &[u8]) {
    out.push(CONTEXT | tag);
    if contents.len() < usize::from(INDEFINITE) {
        out.push(contents.len() as u8);
    } else {
        let length = contents.len().to_be_bytes();
        let length = &length[contents.len().leading_zeros() as usize / 8..];
        out.push(INDEFINITE | length.len() as u8);
        out.extend_from_slice(length);
    }
    out.extend_from_slice(contents);
}

macro_rules! integer_field {
    ($($type:ty),*) => {$(
        impl Field for $type {
            fn write(&self, tag: u8, out: &mut Vec<u8>) {
                let value = i128::from(*self);
                let sign_bits = if value < 0 { value.leading_ones() } else { value.leading_zeros() };
                primitive_field(tag, out, &value.to_be_bytes()[(sign_bits as usize - 1) / 8..]);
            }

            fn read(element: Element<'_>) -> Result<Self, DecodeError> {
                const RANGE: DecodeError = DecodeError::Ber("an integer is empty or out of range");
                let bytes = element.primitive()?;
                let (&first, rest) = bytes.split_first().filter(|(_, rest)| rest.len() < 16).ok_or(RANGE)?;
                let value = rest.iter().fold(i128::from(first as i8), |value, &byte| value << 8 | i128::from(byte));
                value.try_into().map_err(|_| RANGE)
            }
        }
    )*};
}

integer_field!(i32, u32, i64, u64);

impl Field for bool {
    fn write(&self, tag: u8, out: &mut Vec<u8>) {
        primitive_field(tag, out, &[u8::from(*self)]);
    }

    fn read(element: Element<'_>) -> Result<Self, DecodeError> {
        match element.primitive()? {
            [byte] => Ok(*byte != 0),
            _ => Err(DecodeError::Ber("a boolean is not one byte")),
        }
    }
}

impl Field for String {
    fn write(&self, tag: u8, out: &mut Vec<u8>) {
        primitive_field(tag, out, self.as_bytes());
    }

    fn read(element: Element<'_>) -> Result<Self, DecodeError> {
        Ok(Self::from_utf8_lossy(element.primitive()?).into_owned())
    }
}

impl<T: Field> Field for Option<T> {
    fn write(&self, tag: u8, out: &mut Vec<u8>) {
        if let Some(value) = self {
            value.write(tag, out);
        }
    }

    fn read(element: Element<'_>) -> Result<Self, DecodeError> {
        T::read(element).map(Some)
    }

    fn is_omitted(&self) -> bool {
        self.is_none()
    }
}

impl<T: Sequence> Field for Vec<T> {
    fn write(&self, tag: u8, out: &mut Vec<u8>) {
        constructed_field(tag, out, |out| {
            for item in self {
                constructed(SEQUENCE, out, |out| item.write_fields(out));
            }
        });
    }

    fn read(element: Element<'_>) -> Result<Self, DecodeError> {
        let mut items = Self::new();
        element.for_each_child(|child| T::read(child).map(|item| items.push(item)))?;
        Ok(items)
    }

    fn is_omitted(&self) -> bool {
        self.is_empty()
    }
}
