//! Cuts input into numbered lines, however it is encoded and wherever its reads end.

use std::io::BufRead;

use anyhow::bail;

use super::tally::Failure;

/// The largest message, and a carriage return. The rest of a longer line is dropped as it arrives.
const LINE_BYTES_MAX: usize = (64 << 20) + 1;
/// Stands for bad UTF-16 in decoded text, where it cannot otherwise occur.
const UNDECODABLE: u8 = 0xff;

/// Byte-order marks. That of UTF-32 begins like that of UTF-16, so it comes first.
const MARKS: [(&[u8], Encoding); 5] = [
    (b"\xff\xfe\0\0", Encoding::Foreign("UTF-32")),
    (b"\0\0\xfe\xff", Encoding::Foreign("UTF-32")),
    (b"\xff\xfe", Encoding::Utf16(u16::from_le_bytes)),
    (b"\xfe\xff", Encoding::Utf16(u16::from_be_bytes)),
    (b"\xef\xbb\xbf", Encoding::Bytes),
];

#[derive(Debug, Clone, Copy, Default)]
enum Encoding {
    #[default]
    Undecided,
    Bytes,
    Utf16(fn([u8; 2]) -> u16),
    /// One that is refused, by its name for `iconv`.
    Foreign(&'static str),
}

#[derive(Debug, Default)]
pub(super) struct Lines {
    encoding: Encoding,
    /// The start of a byte-order mark or of a UTF-16 character.
    undecoded: Vec<u8>,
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
        if let Encoding::Bytes = self.encoding {
            self.text.extend_from_slice(bytes);
        } else {
            self.undecoded.extend_from_slice(bytes);
            self.decode();
        }
        if let Encoding::Foreign(name) = self.encoding {
            bail!("it looks like {name}; convert it with `iconv -f {name} -t UTF-8`, or post binary data with --raw");
        }
        Ok(())
    }

    /// Notes the end of the input, which also ends its last line.
    pub(super) fn end(&mut self) {
        self.ended = true;
        self.decode();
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

    fn decode(&mut self) {
        if let Encoding::Undecided = self.encoding {
            let may_grow_into = |mark: &[u8]| mark.len() > self.undecoded.len() && mark.starts_with(&self.undecoded);
            let may_be_wide = self.undecoded.len() < 4 && !self.undecoded.contains(&b'\n');
            if !self.ended && (may_be_wide || MARKS.iter().any(|(mark, _)| may_grow_into(mark))) {
                return;
            }
            let found = MARKS.into_iter().find(|(mark, _)| self.undecoded.starts_with(mark));
            let (mark, encoding) = found.unwrap_or((b"", unmarked_encoding(&self.undecoded)));
            self.undecoded.drain(..mark.len());
            self.encoding = encoding;
        }
        match self.encoding {
            Encoding::Bytes => self.text.append(&mut self.undecoded),
            Encoding::Utf16(unit) => self.decode_utf16(unit),
            Encoding::Undecided | Encoding::Foreign(_) => {}
        }
    }

    fn decode_utf16(&mut self, unit: fn([u8; 2]) -> u16) {
        let (mut pairs, _) = self.undecoded.as_chunks();
        // A leading surrogate waits for its other half.
        if let Some((_, whole)) = pairs.split_last().filter(|(last, _)| (0xd800..0xdc00).contains(&unit(**last))) {
            pairs = whole;
        }
        for decoded in char::decode_utf16(pairs.iter().copied().map(unit)) {
            match decoded {
                Ok(character) => self.text.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
                Err(_) => self.text.push(UNDECODABLE),
            }
        }
        let used = pairs.len() * 2;
        self.undecoded.drain(..used);
        if self.ended && !self.undecoded.is_empty() {
            self.text.push(UNDECODABLE);
        }
    }
}

/// Two printable characters of UTF-16 could also be binary data, so without a mark it is neither decoded nor posted.
fn unmarked_encoding(start: &[u8]) -> Encoding {
    match start {
        [b' '..=b'~', 0, b' '..=b'~', 0, ..] => Encoding::Foreign("UTF-16LE"),
        [0, b' '..=b'~', 0, b' '..=b'~', ..] => Encoding::Foreign("UTF-16BE"),
        _ => Encoding::Bytes,
    }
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
