//! Reads text files in the encodings that editors save them in.

/// A file that is neither UTF-8 nor UTF-16.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line} is neither UTF-8 nor UTF-16; save the file as UTF-8")]
pub struct NotText {
    line: usize,
}

/// Decodes UTF-8 or UTF-16 of either byte order, with or without a byte-order mark.
///
/// # Errors
/// The bytes are in some other encoding.
pub fn decode_text(bytes: &[u8]) -> Result<String, NotText> {
    match bytes {
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes),
        // Every format that we read begins with an ASCII character, whose other half in UTF-16 is zero.
        [1..=0x7f, 0, ..] => decode_utf16(bytes, u16::from_le_bytes),
        [0, 1..=0x7f, ..] => decode_utf16(bytes, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => match str::from_utf8(rest) {
            Ok(text) => Ok(text.to_owned()),
            Err(error) => Err(NotText::after(&rest[..error.valid_up_to()])),
        },
    }
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, NotText> {
    let (pairs, odd_byte) = bytes.as_chunks::<2>();
    let mut text = String::with_capacity(pairs.len());
    for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(character.map_err(|_| NotText::after(text.as_bytes()))?);
    }
    if odd_byte.is_empty() { Ok(text) } else { Err(NotText::after(text.as_bytes())) }
}

impl NotText {
    fn after(good: &[u8]) -> Self {
        Self { line: good.split(|&byte| byte == b'\n').count() }
    }
}
