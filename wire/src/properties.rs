//! The properties area at the front of a message's data: read in place, and written.
//!
//! ```text
//! | area header | N property headers | name, value, name, value ... | padding |
//!
//! area header      | header sizes u8 | words in the area u24 | reserved u8 | N u8 |
//! property header  | type (6 bits) | X (26 bits) | reserved (3 bits) | D (1) | name length (12) |
//! ```
//!
//! X is the value's length in the old style, and the name's offset from the first name in the new. D marks a string
//! as a decimal. Clients without the DECIMAL extension skip that bit, so the same bytes serve every reader.

use rust_decimal::Decimal;

use crate::decimal::DecimalText;
use crate::event::unpad;
use crate::{DATA_BYTES_MAX, PropertyStyle, padding};

/// The most properties in one message.
pub const PROPERTIES_MAX: usize = 255;
/// The longest property name.
const PROPERTY_NAME_BYTES_MAX: usize = 4095;

const HEADER_BYTES: usize = 6;
/// Both header sizes, in units of two bytes.
const HEADER_SIZES: u8 = 3 << 3 | 3;
const X_MASK: u32 = (1 << 26) - 1;
/// D, in the fifth byte of a property header.
const DECIMAL_MARK: u8 = 0x10;
const AREA_BYTES_MAX: usize = DATA_BYTES_MAX - 8;

/// A property's value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Value<'a> {
    /// True or false.
    Bool(bool),
    /// One signed byte.
    Char(i8),
    /// A 16-bit integer.
    Short(i16),
    /// A 32-bit integer.
    Int32(i32),
    /// A 64-bit integer.
    Int64(i64),
    /// Text. The protocol does not promise UTF-8; see [`as_str`](Self::as_str).
    String(&'a [u8]),
    /// Bytes, which subscriptions cannot read.
    Binary(&'a [u8]),
    /// An exact decimal, such as a price. A client or broker without the DECIMAL extension sees its text as a string.
    Decimal(Decimal),
}

impl<'a> Value<'a> {
    /// The value of a `Bool`.
    #[inline]
    pub fn as_bool(self) -> Option<bool> {
        if let Self::Bool(value) = self { Some(value) } else { None }
    }

    /// The value of a `Char`, `Short`, `Int32` or `Int64`.
    #[inline]
    pub fn as_i64(self) -> Option<i64> {
        match self {
            Self::Char(value) => Some(value.into()),
            Self::Short(value) => Some(value.into()),
            Self::Int32(value) => Some(value.into()),
            Self::Int64(value) => Some(value),
            _ => None,
        }
    }

    /// The value of a `Decimal`, or of an integer of any width.
    #[inline]
    pub fn as_decimal(self) -> Option<Decimal> {
        if let Self::Decimal(value) = self { Some(value) } else { self.as_i64().map(Decimal::from) }
    }

    /// The text of a `String` that is UTF-8.
    #[inline]
    pub fn as_str(self) -> Option<&'a str> {
        if let Self::String(bytes) = self { str::from_utf8(bytes).ok() } else { None }
    }

    /// The bytes of a `String` or `Binary`.
    #[inline]
    pub fn as_bytes(self) -> Option<&'a [u8]> {
        if let Self::String(bytes) | Self::Binary(bytes) = self { Some(bytes) } else { None }
    }

    #[inline]
    fn read(type_code: u8, bytes: &'a [u8]) -> Option<Self> {
        Some(match type_code {
            1 => Self::Bool(u8::from_be_bytes(bytes.try_into().ok()?) != 0),
            2 => Self::Char(i8::from_be_bytes(bytes.try_into().ok()?)),
            3 => Self::Short(i16::from_be_bytes(bytes.try_into().ok()?)),
            4 => Self::Int32(i32::from_be_bytes(bytes.try_into().ok()?)),
            5 => Self::Int64(i64::from_be_bytes(bytes.try_into().ok()?)),
            6 => Self::String(bytes),
            7 => Self::Binary(bytes),
            _ => return None,
        })
    }

    /// The decimal that a value with the decimal mark stands for, if it is a string that spells one.
    fn marked(self) -> Option<Self> {
        if let Self::String(text) = self { DecimalText::parse(text).map(Self::Decimal) } else { None }
    }

    /// Appends the value and returns its type code.
    #[inline]
    fn write(self, out: &mut Vec<u8>) -> u8 {
        let (type_code, bytes): (u8, &[u8]) = match self {
            Self::Bool(value) => (1, &[value.into()]),
            Self::Char(value) => (2, &value.to_be_bytes()),
            Self::Short(value) => (3, &value.to_be_bytes()),
            Self::Int32(value) => (4, &value.to_be_bytes()),
            Self::Int64(value) => (5, &value.to_be_bytes()),
            Self::String(bytes) => (6, bytes),
            Self::Binary(bytes) => (7, bytes),
            Self::Decimal(value) => (6, &DecimalText::new(value)),
        };
        out.extend_from_slice(bytes);
        type_code
    }
}

macro_rules! value_from {
    ($($type:ty => $make:expr),*) => {$(
        impl<'a> From<$type> for Value<'a> {
            #[inline]
            fn from(value: $type) -> Self {
                $make(value)
            }
        }
    )*};
}

value_from!(
    bool => Value::Bool, i8 => Value::Char, i16 => Value::Short, i32 => Value::Int32, i64 => Value::Int64,
    Decimal => Value::Decimal,
    &'a str => |text: &'a str| Value::String(text.as_bytes()), &'a [u8] => Value::Binary
);

/// A fault in a properties area. Positions count from 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PropertyError {
    /// The area's own header does not fit the data.
    #[error("the properties area has a malformed header or padding")]
    Area,
    /// There are none, or over [`PROPERTIES_MAX`].
    #[error("a properties area holds 1 to {PROPERTIES_MAX} properties")]
    Count,
    /// The area would not fit a message.
    #[error("the properties take more than {AREA_BYTES_MAX} bytes")]
    TooLarge,
    /// The name at this position is empty or too long.
    #[error("the name of property {0} must have 1 to {PROPERTY_NAME_BYTES_MAX} bytes")]
    Name(u8),
    /// The property at this position overlaps another, leaves a gap or runs past the area.
    #[error("the offset or length of property {0} does not fit the area")]
    Bounds(u8),
    /// The property at this position has an unknown type, or the wrong size for its type.
    #[error("property {0} has an unknown type, or the wrong size for its type")]
    Value(u8),
    /// The property at this position is marked as a decimal, and is not one.
    #[error("property {0} is marked as a decimal, but is not a string such as -101.25 with up to 28 digits")]
    Decimal(u8),
    /// Two properties have one name.
    #[error("two properties have the same name")]
    Duplicate,
}

/// A view of a properties area. The default has no properties.
///
/// On an area that [`validate`](Self::validate) would refuse, reading stops at the first fault.
#[derive(Debug, Clone, Copy, Default)]
pub struct Properties<'a> {
    headers: &'a [u8],
    header_bytes: usize,
    body: &'a [u8],
    count: u8,
    new_style: bool,
    area_len: usize,
}

impl<'a> Properties<'a> {
    /// Finds the area at the front of `data`, looking at its header only. With no style it is empty.
    #[inline]
    pub fn parse(data: &'a [u8], style: PropertyStyle) -> Result<Self, PropertyError> {
        if style == PropertyStyle::None {
            return Ok(Self::default());
        }
        let &[sizes, a, b, c, _, count] = data.first_chunk().ok_or(PropertyError::Area)?;
        let (area_header_bytes, header_bytes) = (usize::from(sizes & 7) * 2, usize::from(sizes >> 3 & 7) * 2);
        let area_len = u32::from_be_bytes([0, a, b, c]) as usize * 4;
        if area_header_bytes < HEADER_BYTES || header_bytes < HEADER_BYTES {
            return Err(PropertyError::Area);
        }
        if count == 0 {
            return Err(PropertyError::Count);
        }
        let (headers, body) = data
            .get(area_header_bytes..area_len)
            .and_then(unpad)
            .and_then(|content| content.split_at_checked(usize::from(count) * header_bytes))
            .ok_or(PropertyError::Area)?;
        Ok(Self { headers, header_bytes, body, count, new_style: style == PropertyStyle::New, area_len })
    }

    /// The bytes in the area, padding included. The payload starts there.
    #[inline]
    pub fn area_len(&self) -> usize {
        self.area_len
    }

    /// The number of properties.
    #[inline]
    pub fn len(&self) -> usize {
        self.count.into()
    }

    /// Whether there are no properties.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The value of the property with this name.
    #[inline]
    pub fn get(&self, name: impl AsRef<[u8]>) -> Option<Value<'a>> {
        let mut iter = self.iter();
        std::iter::from_fn(|| iter.next_entry()).find(|entry| entry.name == name.as_ref()).map(Entry::value)
    }

    /// Names and values, in the order written.
    #[inline]
    pub fn iter(&self) -> PropertyIter<'a> {
        PropertyIter { area: *self, index: 0, offset: 0 }
    }

    /// Checks every offset, type and size, and that names are unique, without allocating.
    pub fn validate(&self) -> Result<(), PropertyError> {
        self.check().map(drop)
    }

    /// Does what [`validate`](Self::validate) does, and returns whether any property is a decimal.
    pub(crate) fn check(&self) -> Result<bool, PropertyError> {
        let (mut iter, mut has_decimal) = (self.iter(), false);
        // An empty slice must not stand in for `None`. Its pointer dangles, and glibc's AVX-512 `memcmp` then takes a
        // microcode assist that costs more than all the rest of a message's checks.
        let (mut previous, mut ascending) = (None, true);
        while iter.index < self.count {
            let Entry { name, unmarked, is_marked } = iter.read()?;
            if is_marked {
                unmarked.marked().ok_or(PropertyError::Decimal(iter.index - 1))?;
                has_decimal = true;
            }
            ascending &= previous.replace(name).is_none_or(|previous| previous < name);
        }
        if iter.offset != self.body.len() {
            return Err(PropertyError::Bounds(self.count - 1));
        }
        // The C++ SDK sorts names, which proves them unique.
        if !ascending && self.has_duplicate() { Err(PropertyError::Duplicate) } else { Ok(has_decimal) }
    }

    fn has_duplicate(&self) -> bool {
        fn check<const N: usize>(properties: &Properties<'_>) -> bool {
            let mut names: [&[u8]; N] = [&[]; N];
            let names = &mut names[..properties.len()];
            let mut iter = properties.iter();
            names.fill_with(|| iter.next_entry().map_or(&[], |entry| entry.name));
            names.sort_unstable();
            names.windows(2).any(|pair| pair[0] == pair[1])
        }
        // The usual handful should not pay for clearing 4 KiB of stack.
        if self.count <= 16 { check::<16>(self) } else { check::<PROPERTIES_MAX>(self) }
    }

    /// The type code, X, name length and decimal mark of a property.
    #[inline]
    fn header(&self, index: u8) -> Option<(u8, usize, usize, bool)> {
        let &[a, b, c, d, e, f] = self.headers.get(usize::from(index) * self.header_bytes..)?.first_chunk()?;
        let x = u32::from_be_bytes([a, b, c, d]) & X_MASK;
        Some((a >> 2 & 0x1f, x as usize, usize::from(u16::from_be_bytes([e, f]) & 0xfff), e & DECIMAL_MARK != 0))
    }
}

impl<'a> IntoIterator for Properties<'a> {
    type Item = (&'a [u8], Value<'a>);
    type IntoIter = PropertyIter<'a>;

    fn into_iter(self) -> PropertyIter<'a> {
        self.iter()
    }
}

/// The names and values of [`Properties`].
#[derive(Debug, Clone)]
pub struct PropertyIter<'a> {
    area: Properties<'a>,
    index: u8,
    offset: usize,
}

/// A property whose decimal, if it is one, has not been parsed yet. A search by name parses only the one that it finds.
struct Entry<'a> {
    name: &'a [u8],
    unmarked: Value<'a>,
    is_marked: bool,
}

impl<'a> Entry<'a> {
    #[inline]
    fn value(self) -> Value<'a> {
        if self.is_marked { self.unmarked.marked().unwrap_or(self.unmarked) } else { self.unmarked }
    }
}

impl<'a> PropertyIter<'a> {
    #[inline]
    fn next_entry(&mut self) -> Option<Entry<'a>> {
        if self.index < self.area.count { self.read().ok() } else { None }
    }

    /// Reads the property at `index`, which is below the count.
    #[inline]
    fn read(&mut self) -> Result<Entry<'a>, PropertyError> {
        let Self { area, index, offset } = *self;
        let bounds = PropertyError::Bounds(index);
        let (type_code, x, name_len, is_marked) = area.header(index).ok_or(bounds)?;
        let end = if !area.new_style {
            offset + name_len + x
        } else if x == offset {
            area.header(index + 1).map_or(area.body.len(), |(_, next, ..)| next)
        } else {
            return Err(bounds);
        };
        let (name, bytes) =
            area.body.get(offset..end).and_then(|both| both.split_at_checked(name_len)).ok_or(bounds)?;
        if name.is_empty() {
            return Err(PropertyError::Name(index));
        }
        let unmarked = Value::read(type_code, bytes).ok_or(PropertyError::Value(index))?;
        (self.index, self.offset) = (index + 1, end);
        Ok(Entry { name, unmarked, is_marked })
    }
}

impl<'a> Iterator for PropertyIter<'a> {
    type Item = (&'a [u8], Value<'a>);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.next_entry().map(|entry| (entry.name, entry.value()))
    }
}

/// Appends a properties area to `out`, which is left as it was on an error.
///
/// Returns the style written: `style`, or [`PropertyStyle::None`] and no bytes if there are no properties.
pub fn write_properties<'a, N: AsRef<[u8]>>(
    out: &mut Vec<u8>,
    style: PropertyStyle,
    properties: impl IntoIterator<Item = (N, Value<'a>), IntoIter: Clone>,
) -> Result<PropertyStyle, PropertyError> {
    let properties = properties.into_iter();
    let count = u8::try_from(properties.clone().count()).map_err(|_| PropertyError::Count)?;
    if count == 0 || style == PropertyStyle::None {
        return Ok(PropertyStyle::None);
    }
    let start = out.len();
    write_area(out, style, count, properties).map(|()| style).inspect_err(|_| out.truncate(start))
}

fn write_area<'a, N: AsRef<[u8]>>(
    out: &mut Vec<u8>,
    style: PropertyStyle,
    count: u8,
    properties: impl Iterator<Item = (N, Value<'a>)>,
) -> Result<(), PropertyError> {
    let start = out.len();
    let body_start = start + HEADER_BYTES * (1 + usize::from(count));
    out.resize(body_start, 0);
    for (index, (name, value)) in (0..count).zip(properties) {
        let name = name.as_ref();
        if !(1..=PROPERTY_NAME_BYTES_MAX).contains(&name.len()) {
            return Err(PropertyError::Name(index));
        }
        let name_start = out.len();
        if name_start - start + name.len() + value.as_bytes().map_or(8, <[u8]>::len) > AREA_BYTES_MAX {
            return Err(PropertyError::TooLarge);
        }
        out.extend_from_slice(name);
        let type_code = value.write(out);
        let x = if style == PropertyStyle::New { name_start - body_start } else { out.len() - name_start - name.len() };
        let header = &mut out[start + HEADER_BYTES * (1 + usize::from(index))..];
        header[..4].copy_from_slice(&(u32::from(type_code) << 26 | x as u32).to_be_bytes());
        header[4..6].copy_from_slice(&(name.len() as u16).to_be_bytes());
        if matches!(value, Value::Decimal(_)) {
            header[4] |= DECIMAL_MARK;
        }
    }
    out.extend_from_slice(padding(out.len() - start));
    let [_, a, b, c] = (((out.len() - start) / 4) as u32).to_be_bytes();
    out[start..start + HEADER_BYTES].copy_from_slice(&[HEADER_SIZES, a, b, c, 0, count]);
    Properties::parse(&out[start..], style)?.validate()
}

/// Clears the decimal marks in data that starts with an area from [`write_properties`], for a broker without the DECIMAL
/// extension.
pub fn turn_decimals_into_strings(data: &mut [u8]) {
    let count = data.get(HEADER_BYTES - 1).map_or(0, |&count| count.into());
    data.chunks_exact_mut(HEADER_BYTES).skip(1).take(count).for_each(|header| header[4] &= !DECIMAL_MARK);
}
