//! Cuts input into numbered lines, however it is encoded and wherever its reads end.

use std::io::BufRead;

use anyhow::bail;
use encoding_rs::{Decoder, DecoderResult, UTF_8};

use super::tally::Failure;

/// The largest message, and a carriage return. The rest of a longer line is dropped as it arrives.
const LINE_BYTES_MAX: usize = (64 << 20) + 1;
/// Stands for bad UTF-16 in decoded text, where it cannot otherwise occur.
const UNDECODABLE: u8 = 0xff;

/// The encoding is judged once this much has come, or a whole line.
const START_BYTES: usize = 4;

#[derive(Default)]
enum Encoding {
    #[default]
    Undecided,
    /// UTF-8, or lines of binary data, which are posted as they are.
    Bytes,
    Utf16(Decoder),
}

#[derive(Default)]
pub(super) struct Lines {
    encoding: Encoding,
    /// The first bytes, until there are enough to show the encoding.
    first_bytes: Vec<u8>,
    text: Vec<u8>,
    /// Where the next line starts in `text`, and how far it is known to have no line feed.
    start: usize,
    scanned: usize,
    /// Whether bytes of the next line were dropped.
    overflowed: bool,
    taken: u64,
    ended: bool,
    /// Whether the input ended in the middle of a line.
    lacks_line_feed: bool,
    /// Whether all of the input is one line, whatever it holds.
    is_whole: bool,
    /// Whether the input had no line feed, and yet may be several lines, as old Macintosh programs wrote them.
    has_bare_returns: bool,
}

impl Lines {
    pub(super) fn whole() -> Self {
        Self { encoding: Encoding::Bytes, is_whole: true, ..Self::default() }
    }

    /// Adds input. Take the whole lines before adding more, and memory stays bounded.
    pub(super) fn feed(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        self.text.drain(..self.start);
        self.scanned -= std::mem::take(&mut self.start);
        if self.scanned > LINE_BYTES_MAX {
            self.text.drain(..std::mem::take(&mut self.scanned));
            self.overflowed = true;
        }
        self.decode(bytes)
    }

    /// Notes the end of the input, which also ends its last line.
    pub(super) fn end(&mut self) {
        self.ended = true;
        // An input that was too short to be judged before is too short to be refused.
        let _ = self.decode(&[]);
        let inner = self.text.strip_suffix(b"\r").unwrap_or(&self.text);
        self.has_bare_returns = !self.is_whole && self.taken == 0 && !inner.contains(&b'\n') && inner.contains(&b'\r');
        if self.is_whole || self.text[self.start..].last().map_or(self.overflowed, |&last| last != b'\n') {
            self.lacks_line_feed = !self.is_whole;
            self.text.push(b'\n');
        }
    }

    /// The next line that is not empty, with its number. It stays the next until [`advance`](Self::advance).
    pub(super) fn peek(&mut self) -> Option<(u64, Result<&[u8], Failure>)> {
        let line = loop {
            if self.is_whole {
                // The last byte will be the line feed that the end adds.
                self.scanned = self.text.len().saturating_sub(1).max(self.start);
                break (self.ended && !self.is_exhausted()).then(|| &self.text[self.start..self.scanned])?;
            }
            let mut unscanned = &self.text[self.scanned..];
            let length = unscanned.skip_until(b'\n').ok().filter(|&length| length > 0)?;
            self.scanned += length;
            if self.text[self.scanned - 1] != b'\n' {
                return None;
            }
            self.scanned -= 1;
            let has_return = self.text[self.start..self.scanned].ends_with(b"\r");
            let line = self.start..self.scanned - usize::from(has_return);
            if self.overflowed || !line.is_empty() {
                break &self.text[line];
            }
            self.advance();
        };
        let line = match self.encoding {
            _ if self.overflowed => Err(Failure::TooLong),
            _ if self.has_bare_returns => Err(Failure::BareReturns),
            Encoding::Utf16(_) if line.contains(&UNDECODABLE) => Err(Failure::BadUtf16),
            _ => Ok(line),
        };
        Some((self.taken + 1, line))
    }

    /// Moves past the line that [`peek`](Self::peek) gave.
    pub(super) fn advance(&mut self) {
        self.scanned += 1;
        self.start = self.scanned;
        self.overflowed = false;
        self.taken += 1;
    }

    /// The number of the last line that was passed.
    pub(super) fn taken(&self) -> u64 {
        self.taken
    }

    /// Whether all that is left is a last line that had no line feed.
    pub(super) fn is_at_unterminated_end(&self) -> bool {
        self.lacks_line_feed && self.text[self.start..].split_last().is_some_and(|(_, line)| !line.contains(&b'\n'))
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.ended && self.start == self.text.len()
    }

    fn decode(&mut self, mut bytes: &[u8]) -> anyhow::Result<()> {
        match &mut self.encoding {
            Encoding::Undecided => {
                self.first_bytes.extend_from_slice(bytes);
                if self.first_bytes.len() >= START_BYTES || self.first_bytes.contains(&b'\n') || self.ended {
                    let start = std::mem::take(&mut self.first_bytes);
                    refuse_wide_text(&start)?;
                    let (encoding, mark_length) = encoding_rs::Encoding::for_bom(&start).unwrap_or((UTF_8, 0));
                    self.encoding = if encoding == UTF_8 {
                        Encoding::Bytes
                    } else {
                        Encoding::Utf16(encoding.new_decoder_without_bom_handling())
                    };
                    return self.decode(&start[mark_length..]);
                }
            }
            Encoding::Bytes => self.text.extend_from_slice(bytes),
            Encoding::Utf16(decoder) => loop {
                let mut decoded = [0; 4096];
                let (result, read, written) =
                    decoder.decode_to_utf8_without_replacement(bytes, &mut decoded, self.ended);
                self.text.extend_from_slice(&decoded[..written]);
                bytes = &bytes[read..];
                match result {
                    DecoderResult::InputEmpty => break,
                    DecoderResult::OutputFull => {}
                    DecoderResult::Malformed(..) => self.text.push(UNDECODABLE),
                }
            },
        }
        Ok(())
    }
}

/// Such text would be cut in the middle of its characters, and posted as nonsense.
fn refuse_wide_text(start: &[u8]) -> anyhow::Result<()> {
    let name = match start {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => "UTF-32",
        [b' '..=b'~', 0, b' '..=b'~', 0, ..] => "UTF-16LE",
        [0, b' '..=b'~', 0, b' '..=b'~', ..] => "UTF-16BE",
        _ => return Ok(()),
    };
    bail!("it looks like {name}; convert it with `iconv -f {name} -t UTF-8`, or post binary data with --raw")
}

#[cfg(test)]
mod tests {
    use super::*;

    type Line = (u64, Result<Vec<u8>, Failure>);

    fn cut<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<Line> {
        let (mut lines, mut found) = (Lines::default(), Vec::new());
        for chunk in chunks.into_iter().map(Some).chain([None]) {
            match chunk {
                Some(chunk) => lines.feed(chunk).unwrap(),
                None => lines.end(),
            }
            assert!(lines.text.len() <= LINE_BYTES_MAX + chunk.map_or(4, |chunk| 2 * chunk.len() + 4));
            while let Some((number, line)) = lines.peek() {
                found.push((number, line.map(<[u8]>::to_vec)));
                lines.advance();
            }
        }
        assert!(lines.is_exhausted());
        found
    }

    fn assert_lines(input: &[u8], expected: &[Line]) {
        for size in 1..=input.len().max(1) {
            assert_eq!(cut(input.chunks(size)), expected, "{input:?} in reads of {size}");
        }
    }

    fn utf16(units: impl IntoIterator<Item = u16>, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
        [0xfeff].into_iter().chain(units).flat_map(order).collect()
    }

    #[test]
    fn every_encoding_gives_the_same_lines_wherever_reads_end() {
        const PIECES: [&str; 8] = ["\n", "\r\n", "\r", "a", " ", "é", "\u{10a}", "𝄞"];
        // Every text of four pieces.
        for choice in 0..PIECES.len().pow(4) {
            let text: String = (0..4).map(|place| PIECES[choice >> (3 * place) & 7]).collect();
            let lines = (1..).zip(text.split('\n').map(|line| line.strip_suffix('\r').unwrap_or(line)));
            let mut expected: Vec<Line> =
                lines.filter(|(_, l)| !l.is_empty()).map(|(n, l)| (n, Ok(l.into()))).collect();
            if !text.contains('\n') && text.strip_suffix('\r').unwrap_or(&text).contains('\r') {
                expected = vec![(1, Err(Failure::BareReturns))];
            }
            assert_lines(text.as_bytes(), &expected);
            assert_lines(format!("\u{feff}{text}").as_bytes(), &expected);
            assert_lines(&utf16(text.encode_utf16(), u16::to_le_bytes), &expected);
            assert_lines(&utf16(text.encode_utf16(), u16::to_be_bytes), &expected);
        }
    }

    #[test]
    fn bytes_without_a_whole_mark_pass_unchanged() {
        assert_lines(b"", &[]);
        assert_lines(b"\xff\xfe", &[]);
        assert_lines(b"\xef\xbb", &[(1, Ok(b"\xef\xbb".into()))]);
        assert_lines(b"\xff\0\x80\n\xff\xfe", &[(1, Ok(b"\xff\0\x80".into())), (2, Ok(b"\xff\xfe".into()))]);
    }

    #[test]
    fn bad_utf16_fails_its_own_line_only() {
        let mut input = utf16([0xd800, 10, 97, 10, 0xdc00, 10, 98], u16::to_le_bytes);
        input.push(0);
        let bad = |number| (number, Err(Failure::BadUtf16));
        assert_lines(&input, &[bad(1), (2, Ok(b"a".into())), bad(3), bad(4)]);
    }

    #[test]
    fn utf32_and_unmarked_utf16_are_refused_with_a_remedy() {
        for (input, name) in [(&b"\xff\xfe\0\0a\0\0\0"[..], "UTF-32"), (b"a\0b\0", "UTF-16LE"), (b"\0a\0b", "UTF-16BE")]
        {
            let mut lines = Lines::default();
            let refusal = input.chunks(1).try_for_each(|byte| lines.feed(byte)).unwrap_err();
            assert!(refusal.to_string().contains(&format!("iconv -f {name} ")));
        }
    }

    #[test]
    fn an_endless_line_is_dropped_in_bounded_memory() {
        let megabyte = vec![b'x'; 1 << 20];
        let chunks = std::iter::repeat_n(&megabyte[..], 130).chain([&b"\nnext"[..]]);
        assert_eq!(cut(chunks), [(1, Err(Failure::TooLong)), (2, Ok(b"next".into()))]);
    }
}
