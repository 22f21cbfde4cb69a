//! Cuts an expression's text into tokens.

use tickspool_wire::{Decimal, parse_decimal};

use super::syntax::{ExpressionError, Operator};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Token<'a> {
    Integer(i64),
    Decimal(Decimal),
    String(&'a str),
    Name(&'a str),
    Operator(Operator),
    Not,
    Open,
    Close,
    Comma,
    End,
}

/// Longer spellings come first, since the longest token wins.
const SYMBOLS: [(&str, Token<'static>); 18] = [
    ("||", Token::Operator(Operator::Or)),
    ("&&", Token::Operator(Operator::And)),
    ("==", Token::Operator(Operator::Equal)),
    ("!=", Token::Operator(Operator::NotEqual)),
    ("<=", Token::Operator(Operator::LessOrEqual)),
    (">=", Token::Operator(Operator::GreaterOrEqual)),
    ("<", Token::Operator(Operator::Less)),
    (">", Token::Operator(Operator::Greater)),
    ("+", Token::Operator(Operator::Add)),
    ("-", Token::Operator(Operator::Subtract)),
    ("*", Token::Operator(Operator::Multiply)),
    ("/", Token::Operator(Operator::Divide)),
    ("%", Token::Operator(Operator::Remainder)),
    ("!", Token::Not),
    ("~", Token::Not),
    ("(", Token::Open),
    (")", Token::Close),
    (",", Token::Comma),
];

/// Every token with its position, ending in [`Token::End`].
pub(super) fn tokens(text: &str) -> Result<Vec<(usize, Token<'_>)>, ExpressionError> {
    let mut tokens = Vec::new();
    let mut rest = text;
    loop {
        rest = rest.trim_start_matches([' ', '\t', '\n', '\r']);
        let position = text.len() - rest.len() + 1;
        let (token, length) = first_token(rest).map_err(|cause| ExpressionError::Syntax { position, cause })?;
        tokens.push((position, token));
        if token == Token::End {
            return Ok(tokens);
        }
        rest = &rest[length..];
    }
}

fn first_token(text: &str) -> Result<(Token<'_>, usize), &'static str> {
    let length_while = |belongs: fn(&u8) -> bool| 1 + text.bytes().skip(1).take_while(belongs).count();
    match text.as_bytes() {
        [] => Ok((Token::End, 0)),
        [b'0'..=b'9', ..] | [b'-', b'0'..=b'9', ..] => {
            let length = length_while(u8::is_ascii_digit);
            if let [b'.', fraction @ ..] = &text.as_bytes()[length..]
                && let places @ 1.. = fraction.iter().take_while(|byte| byte.is_ascii_digit()).count()
            {
                let length = length + 1 + places;
                let decimal = parse_decimal(&text.as_bytes()[..length]).ok_or("a decimal has up to 28 digits")?;
                return Ok((Token::Decimal(decimal), length));
            }
            let integer = text[..length].parse().map_err(|_| "the number does not fit in 64 signed bits")?;
            Ok((Token::Integer(integer), length))
        }
        [first, ..] if first.is_ascii_alphabetic() => {
            let length = length_while(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'.'));
            Ok((Token::Name(&text[..length]), length))
        }
        [b'"', rest @ ..] => {
            let mut is_shielded = false;
            let closing = rest.iter().position(|&byte| {
                let closes = byte == b'"' && !is_shielded;
                is_shielded = byte == b'\\' && !is_shielded;
                closes
            });
            let length = closing.ok_or("the string has no closing quote")?;
            Ok((Token::String(&text[1..=length]), length + 2))
        }
        [first, ..] => match SYMBOLS.iter().find(|(spelling, _)| text.starts_with(spelling)) {
            Some(&(spelling, token)) => Ok((token, spelling.len())),
            None => Err(match first {
                b'=' => "compare with `==`",
                b'\'' => "strings take double quotes",
                b'.' => "a decimal has digits on both sides of its point, and a name starts with a letter",
                _ => "this character cannot start a name, a number or an operator",
            }),
        },
    }
}
