//! Exact decimals as text. `rust_decimal`'s own parsers round or skip underscores, and need UTF-8 checked first.

use std::io::Write;
use std::ops::Deref;

use rust_decimal::Decimal;

/// A sign, 29 digits and a point.
const TEXT_BYTES_MAX: usize = 31;

/// The decimal that is exactly `digits` divided by ten to the power of `scale`, if there is one. It keeps as many
/// trailing zeros as fit.
pub fn exact_decimal(mut digits: i128, mut scale: u32) -> Option<Decimal> {
    loop {
        match Decimal::try_from_i128_with_scale(digits, scale) {
            Ok(decimal) => return Some(decimal),
            Err(_) if digits == 0 => scale = Decimal::MAX_SCALE,
            Err(_) if scale > 0 && digits % 10 == 0 => (digits, scale) = (digits / 10, scale - 1),
            Err(_) => return None,
        }
    }
}

/// Reads a number as programs print one, such as `101.25`, `+.5` or `1E-7`. It is `None` if it would have to be rounded.
pub fn parse_decimal(text: &[u8]) -> Option<Decimal> {
    let (text, exponent) = match text.iter().position(|byte| matches!(byte, b'e' | b'E')) {
        Some(at) => (&text[..at], str::from_utf8(&text[at + 1..]).ok()?.parse::<i16>().ok()?),
        None => (text, 0),
    };
    let unsigned = text.strip_prefix(b"-").or(text.strip_prefix(b"+")).unwrap_or(text);
    let (whole, mut fraction) = match unsigned.iter().position(|&byte| byte == b'.') {
        Some(point) => (&unsigned[..point], &unsigned[point + 1..]),
        None => (unsigned, &[][..]),
    };
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    // Zeros that no decimal could keep would only overflow the sum below.
    while whole.len() + fraction.len() > TEXT_BYTES_MAX
        && let [rest @ .., b'0'] = fraction
    {
        fraction = rest;
    }
    let digits = whole.iter().chain(fraction).try_fold(0i128, |sum, &byte| {
        (byte.is_ascii_digit() && sum < i128::MAX / 10).then(|| sum * 10 + i128::from(byte - b'0'))
    })?;
    let digits = if text[0] == b'-' { -digits } else { digits };
    let scale = i32::try_from(fraction.len()).ok()?.checked_sub(exponent.into())?;
    match u32::try_from(scale) {
        Ok(scale) => exact_decimal(digits, scale),
        Err(_) => exact_decimal(digits.checked_mul(10i128.checked_pow(scale.unsigned_abs())?)?, 0),
    }
}

/// A decimal as a property holds it, and as a client without the DECIMAL extension reads it: `-0.50` or `101`.
#[derive(Debug, Clone, Copy)]
pub struct DecimalText {
    bytes: [u8; TEXT_BYTES_MAX],
    len: u8,
}

impl DecimalText {
    /// Writes out every digit, trailing zeros too.
    pub fn new(mut decimal: Decimal) -> Self {
        decimal.set_sign_negative(decimal.is_sign_negative() && !decimal.is_zero());
        let mut bytes = [0; TEXT_BYTES_MAX];
        let mut unused = &mut bytes[..];
        write!(unused, "{decimal}").expect("every decimal fits");
        let len = (TEXT_BYTES_MAX - unused.len()) as u8;
        Self { bytes, len }
    }

    /// The decimal that is written as exactly this text, if there is one.
    pub fn parse(text: &[u8]) -> Option<Decimal> {
        let unsigned = text.strip_prefix(b"-").unwrap_or(text);
        if !matches!(unsigned, [b'0'] | [b'0', b'.', ..] | [b'1'..=b'9', ..]) || text.len() > TEXT_BYTES_MAX {
            return None;
        }
        let (mut digits, mut scale) = (0i128, 0);
        for (position, &byte) in unsigned.iter().enumerate() {
            match byte {
                b'0'..=b'9' => digits = digits.wrapping_mul(10) + i128::from(byte - b'0'),
                b'.' if scale == 0 && position + 1 < unsigned.len() => scale = unsigned.len() - position - 1,
                _ => return None,
            }
        }
        let is_negative = unsigned.len() < text.len();
        let decimal = Decimal::try_from_i128_with_scale(if is_negative { -digits } else { digits }, scale as u32);
        decimal.ok().filter(|_| digits != 0 || !is_negative)
    }

    /// The text.
    pub fn as_str(&self) -> &str {
        str::from_utf8(self).expect("digits are ASCII")
    }
}

impl Deref for DecimalText {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}
