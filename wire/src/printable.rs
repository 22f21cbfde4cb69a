//! Shows text from outside as it was typed, except for what a terminal or a log would act on or hide.

use std::fmt::Write;

/// Escapes whatever could end a line, steer a terminal, reorder what it shows or pass for a space, and bytes that are
/// not UTF-8. Quotes, backslashes and all other characters stay as they are.
pub fn printable(text: impl AsRef<[u8]>) -> String {
    let mut shown = String::with_capacity(text.as_ref().len());
    for chunk in text.as_ref().utf8_chunks() {
        for character in chunk.valid().chars() {
            let is_hidden = character.is_control()
                || (character.is_whitespace() && character != ' ')
                || matches!(character, '\u{200b}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}');
            if is_hidden { shown.extend(character.escape_default()) } else { shown.push(character) }
        }
        let _ = write!(shown, "{}", chunk.invalid().escape_ascii());
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_stay_and_whatever_a_terminal_would_act_on_is_escaped() {
        assert_eq!(printable(r#"sym == "é\B" or broker's"#), r#"sym == "é\B" or broker's"#);
        assert_eq!(printable("a\n\u{1b}[2J\u{a0}\u{202e}"), r"a\n\u{1b}[2J\u{a0}\u{202e}");
        assert_eq!(printable(b"a\xffb"), r"a\xffb");
    }
}
