//! Subscription expressions, compiled and then evaluated on a property of each type and at each extreme.

#![no_main]

use std::sync::LazyLock;

use tickspool_core::{Expression, ExpressionError};
use tickspool_wire::{Decimal, Properties, PropertyStyle, Value, write_properties};

static AREA: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let properties = [
        ("t", Value::Bool(true)),
        ("f", Value::Bool(false)),
        ("c", Value::Char(-1)),
        ("z", Value::Short(0)),
        ("n", Value::Int32(1000)),
        ("min", Value::Int64(i64::MIN)),
        ("max", Value::Int64(i64::MAX)),
        ("s", Value::String(b"VOD.L")),
        ("d", Value::Decimal(Decimal::new(-9950, 2))),
        ("huge", Value::Decimal(Decimal::MAX)),
        ("tiny", Value::Decimal(Decimal::new(1, 28))),
        ("px", Value::String(b"1.5e-3")),
        ("b", Value::Binary(b"\xff")),
    ];
    let mut area = Vec::new();
    write_properties(&mut area, PropertyStyle::New, properties).unwrap();
    area
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let expression = match Expression::compile(&text) {
        Ok(expression) => expression,
        Err(ExpressionError::Syntax { position, .. } | ExpressionError::TooDeep(position)) => {
            return assert!(text.is_char_boundary(position - 1), "position {position} is not in the text");
        }
        Err(_) => return,
    };
    assert_eq!(expression.text(), text);
    let all = [Properties::parse(&AREA, PropertyStyle::New).unwrap(), Properties::default()];
    let verdicts = all.map(|properties| expression.matches(&properties));

    // Each of these may be over a limit that the text alone was within.
    let verdicts_of = |text: String| match Expression::compile(&text) {
        Ok(expression) => Some(all.map(|properties| expression.matches(&properties))),
        Err(ExpressionError::Syntax { .. }) if !expression.matches_everything() => panic!("{text:?} should parse"),
        Err(_) => None,
    };
    for same in [format!("({text})"), format!("!!({text})"), format!("({text}) == true && ({text})")] {
        assert!(verdicts_of(same).is_none_or(|same| same == verdicts));
    }
    // An error is no match either way, so both may be false.
    let opposites = verdicts_of(format!("!({text})")).unwrap_or_default();
    assert!(verdicts.into_iter().zip(opposites).all(|(verdict, opposite)| !(verdict && opposite)));
});
