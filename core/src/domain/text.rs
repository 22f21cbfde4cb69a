//! Turns the bytes of a settings file into text.

/// A file that is neither UTF-8 nor UTF-16 with a byte-order mark.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line} is neither UTF-8 nor UTF-16 with a byte-order mark; save the file as UTF-8")]
pub struct NotText {
    line: usize,
}

/// Decodes UTF-8, or what a byte-order mark names.
///
/// # Errors
/// The bytes are in some other encoding. UTF-16 without a mark shows as NUL characters, which no settings hold.
pub fn decode_text(bytes: &[u8]) -> Result<String, NotText> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    match text.find(|letter| letter == '\0' || (is_malformed && letter == char::REPLACEMENT_CHARACTER)) {
        Some(position) => Err(NotText { line: text[..position].split('\n').count() }),
        None => Ok(text.into_owned()),
    }
}
