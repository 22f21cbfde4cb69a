//! The language, case by case.

use proptest::prelude::*;
use tickspool_wire::{Decimal, Properties, PropertyStyle, Value, write_properties};

use super::syntax::TEXT_BYTES_MAX;
use super::{Expression, ExpressionError, ExpressionIndex, arithmetic};

fn quote() -> Vec<u8> {
    let properties = [
        ("sym", Value::String(b"VOD.L")),
        ("side", Value::String(b"B")),
        ("ccy.base", Value::String(b"GBP")),
        ("note", Value::String(b"")),
        ("p", Value::String(br#"a"b"#)),
        ("q", Value::String(br#"a\"b"#)),
        ("px", Value::Int64(10125)),
        ("lo", Value::Int64(i64::MIN)),
        ("qty", Value::Int32(300)),
        ("lot", Value::Int32(100)),
        ("neg", Value::Int32(-7)),
        ("zero", Value::Int32(0)),
        ("tier", Value::Short(3)),
        ("flag", Value::Char(-1)),
        ("live", Value::Bool(true)),
        ("halt", Value::Bool(false)),
        ("raw", Value::Binary(b"x")),
    ];
    let mut area = Vec::new();
    write_properties(&mut area, PropertyStyle::New, properties).unwrap();
    area
}

/// An error differs from a plain "no" in that its negation does not match either.
fn outcome(text: &str, properties: &Properties<'_>) -> &'static str {
    match Expression::compile(text) {
        Ok(expression) if expression.matches(properties) => "match",
        Ok(_) if Expression::compile(&format!("!({text})")).unwrap().matches(properties) => "no",
        Ok(_) => "error",
        Err(ExpressionError::Syntax { .. }) => "syntax",
        Err(ExpressionError::NoProperty) => "constant",
        Err(error) => panic!("{text}: {error}"),
    }
}

const CASES: &str = r#"
    match    sym == "VOD.L"
    no       sym == "vod.l"
    match    sym != "BP.L"
    match    sym > "VOD"
    match    sym < "a"
    match    note == ""
    match    ccy.base == "GBP"
    match    px >= 10125 && px <= 10125
    no       px < 10125
    match    lot < qty
    match    tier == 003
    match    flag == -1
    match    px * qty > 3000000
    match    qty % lot == 0
    match    qty - lot * 2 == 100
    match    (qty - lot) * 2 == 400
    match    qty - 100 - 50 == 150
    match    qty / 7 / 2 == 21
    match    neg / 2 == -3
    match    neg % 2 == -1
    match    -neg == 7
    match    qty - -1 == 301
    match    400-qty == 100
    match    lo == -9223372036854775808
    match    live
    no       halt
    match    ~halt
    match    !!live
    match    halt == false
    no       true != live
    match    qty > 5 == true
    match    live || halt && halt
    no       (live || halt) && halt
    match    exists(px)
    match    !exists(gone)
    no       exists(raw)
    no       exists(gone) && gone > 1
    match    live || gone > 1
    no       halt && qty / zero == 1
    error    gone > 1 || live
    error    !(gone == 1)
    error    Sym == "VOD.L"
    error    exists == 1
    error    raw == "x"
    error    px == "10125"
    error    sym != 5
    error    live == halt
    error    live == 1
    error    !qty == 300
    error    qty + 1
    error    side + "X" == "BX"
    error    live && qty
    error    qty / zero == 1
    error    qty % 0 == 0
    error    lo / -1 > 0
    match    q == "a\"b"
    no       p == "a\"b"
    match    px > 1 && qty > 1 && lot > 1 && live
    match    px > 1 && qty > 1 && lot > 1 && tier > 1
    constant 1 < 2
    syntax   qty-1 == 299
    syntax   qty = 300
    syntax   1 < qty < 500
    syntax   live and halt
    syntax   side == 'B'
    match    px > 101.25
    syntax   _x == 1
    syntax   px < 9223372036854775808
    syntax   exists("px")
"#;

#[test]
fn every_case_of_the_language_has_its_stated_result() {
    let area = quote();
    let (quote, none) = (Properties::parse(&area, PropertyStyle::New).unwrap(), Properties::default());
    let cases: Vec<_> = CASES.trim().lines().map(|line| line.trim().split_once(' ').unwrap()).collect();
    assert_eq!(cases.len(), 69);
    for (number, (expected, text)) in (1..).zip(cases) {
        assert_eq!(outcome(text.trim(), &quote), expected, "X{number}: {text}");
    }
    assert_eq!(outcome("!exists(px)", &none), "match", "X70");
    assert_eq!(outcome("px != 1", &none), "error", "X71");
    for width in [128, 129] {
        assert_eq!(outcome(&format!("{:width$}", "live"), &quote), "match", "X72");
    }
}

fn decimal(text: &str) -> Value<'static> {
    Value::Decimal(text.parse().unwrap())
}

/// What the language has beyond BlazingMQ's.
const PRICE_CASES: &str = r#"
    match    bid < 100 && ask > 100 && ask >= 101.25
    match    bid == 99.50 && 99.500000 == bid
    no       ask > 101.25
    match    bid < ask && qty == 300.0 && qty > 299.99
    no       big == 9007199254740992.0
    match    big < max && -max < big && tiny > 0 && tiny < 0.0000000000000000000000000002
    match    max > tiny && max > 9223372036854775807
    match    ask - bid == 1.75 && bid + 0.1 + 0.2 == 99.8
    match    ask * qty == 30375 && -bid == -99.5
    match    (ask + bid) / 2 == 100.375
    match    ask % 0.05 == 0 && -ask % 0.2 == -0.05
    match    qty / 8 == 37 && decimal(qty) / 8 == 37.5
    match    max * 1.0000000000000000000000000000 == max && max - 0.0000000000000000000000000000 == max
    error    ask / 7 > 0
    error    ask / 0.0 > 0
    error    ask % 0 > 0
    error    max + 1 > 0
    error    max - 0.5 > 0
    error    max * max > 0
    error    tiny * 0.1 >= 0
    error    tiny / 2 >= 0
    error    bid && true
    error    text > 100
    error    text == 99.5
    error    text == bid
    match    text > "100"
    match    decimal(text) < 100 && decimal(text) == bid && decimal(bid) == 99.5
    match    decimal(small) == 0.0000001
    error    decimal(sym) > 0
    error    decimal(gone) > 0
    error    decimal(text) == "99.5"
    match    bid < "100" && ask > "100" && "100" > bid
    match    bid == "99.5" && bid != "99.50" && bid != "x" && bid in ("99.5") && starts_with(bid, "99.")
    match    sym in ("BP.L", "VOD.L")
    match    sym in ("VOD.L",) && !(sym in ("VOD", "vod.l"))
    match    qty in (1, 300.00) && bid in (99.50, 3) && qty % 7 in (6) && decimal(text) in (99.5)
    error    qty in ("300")
    error    text in (99.5)
    error    gone in (1)
    match    starts_with(sym, "VO") && starts_with(sym, "") && starts_with("VOD.L.X", sym)
    no       starts_with(sym, "VOD.LX")
    error    starts_with(qty, "3")
    match    in == 1 && decimal == 2 && starts_with == 3
    match    in in (1) && decimal(decimal) == 2 && exists(in)
    constant starts_with("a", "a")
    constant 1 in (1)
    syntax   sym in ()
    syntax   sym in "VOD.L"
    syntax   sym in (VOD.L)
    syntax   sym in ("a", 1)
    syntax   sym in ("a" "b")
    syntax   sym in ("a"
    syntax   sym in ("a") == true
    syntax   ask-0.5 > 0
    syntax   ask > .5
    syntax   ask > 5.
    syntax   ask > 1e3
    syntax   ask > 0.00000000000000000000000000001
    syntax   starts_with(sym)
    syntax   ends_with(sym, "L")
"#;

#[test]
fn decimals_lists_and_prefixes_have_their_stated_results() {
    let properties = [
        ("sym", "VOD.L".into()),
        ("bid", decimal("99.5")),
        ("ask", decimal("101.25")),
        ("text", "99.5".into()),
        ("small", "1E-7".into()),
        ("qty", Value::Int32(300)),
        ("big", Value::Int64((1 << 53) + 1)),
        ("max", Value::Decimal(Decimal::MAX)),
        ("tiny", Value::Decimal(Decimal::new(1, 28))),
        ("in", Value::Int32(1)),
        ("decimal", Value::Int32(2)),
        ("starts_with", Value::Int32(3)),
    ];
    let mut area = Vec::new();
    write_properties(&mut area, PropertyStyle::New, properties).unwrap();
    let properties = Properties::parse(&area, PropertyStyle::New).unwrap();
    for (expected, text) in PRICE_CASES.trim().lines().map(|line| line.trim().split_once(' ').unwrap()) {
        assert_eq!(outcome(text.trim(), &properties), expected, "{text}");
    }
}

#[test]
fn each_limit_holds_exactly() {
    let padded = |bytes: usize| format!("a{}", " ".repeat(bytes - 1));
    assert!(Expression::compile(&padded(TEXT_BYTES_MAX)).is_ok());
    assert_eq!(Expression::compile(&padded(TEXT_BYTES_MAX + 1)), Err(ExpressionError::TooLong(TEXT_BYTES_MAX + 1)));
    assert_eq!(Expression::compile(&format!("a{}", "+1".repeat(100_000))), Err(ExpressionError::TooComplex(100_001)));
    assert!(Expression::compile(&format!("a{}", " + 1".repeat(255))).is_ok());
    assert_eq!(Expression::compile(&format!("a{}", " + 1".repeat(256))), Err(ExpressionError::TooComplex(257)));
    let nested = |depth| format!("{}a{}", "(".repeat(depth), ")".repeat(depth));
    assert!(Expression::compile(&nested(64)).is_ok());
    assert!(matches!(Expression::compile(&"starts_with(a, ".repeat(1000)), Err(ExpressionError::TooDeep(_))));
    let options = Vec::from_iter((0..10_000).map(|number| format!("\"{number:021}\"")));
    assert!(Expression::compile(&format!("sym in ({})", options.join(", "))).is_ok());
    assert_eq!(Expression::compile(&nested(65)), Err(ExpressionError::TooDeep(65)));
    assert_eq!(Expression::compile(&"!".repeat(4096)), Err(ExpressionError::TooDeep(65)));
}

#[test]
fn a_refusal_gives_the_position_and_the_cause() {
    for (text, message) in [
        ("qty = 300", "syntax error at position 5: compare with `==`"),
        ("(qty > 1", "syntax error at position 9: expected `)`"),
        ("a == \"b", "syntax error at position 6: the string has no closing quote"),
        ("a &&", "syntax error at position 5: expected a name, a number, a string or `(`"),
    ] {
        assert_eq!(Expression::compile(text).unwrap_err().to_string(), message);
    }
}

#[test]
fn the_guard_is_the_most_selective_equality_that_every_match_needs() {
    for (text, guard) in [
        (r#"sym == "A""#, Some("sym")),
        (r#"live && tier == 3 && "A" == sym"#, Some("sym")),
        (r#"side == "B" && sym in ("A", "C")"#, Some("sym")),
        ("live && tier in (1, 2)", Some("tier")),
        ("!halt && px > 1", Some("halt")),
        (r#"sym == "A" && tier == 1 || tier == 2"#, Some("tier")),
        (r#"sym == "A" || tier == 2"#, None),
        (r#"!(sym == "A")"#, None),
        (r#"sym != "A""#, None),
        ("qty == lot", None),
        ("qty % 2 in (1)", None),
        ("", None),
    ] {
        assert_eq!(Expression::compile(text).unwrap().guard_property(), guard, "{text}");
    }
}

#[test]
fn an_expression_reads_only_the_properties_that_it_names() {
    for (text, is_alone) in [("", true), (r#"sym > "A" || !exists(sym)"#, true), (r#"sym > "A" && exists(px)"#, false)]
    {
        assert_eq!(Expression::compile(text).unwrap().reads_only("sym"), is_alone, "{text}");
    }
}

/// Expressions over so few names and values that many of them match.
fn condition() -> impl Strategy<Value = String> {
    let tests = &[
        " == 1",
        " == 2",
        " != 1",
        " > 1",
        r#" == "x""#,
        r#" == "1""#,
        " in (1, 2, 1)",
        r#" in ("x", "y")"#,
        "",
        " == false",
        " != false",
        " == 1.0",
        " == 1.5",
        r#" == "1.50""#,
        " in (1.50, 2)",
        r#" in ("1", "1.5")"#,
    ];
    let leaf = (prop::sample::select(&["a", "b"][..]), prop::sample::select(&tests[..]));
    leaf.prop_map(|(name, test)| format!("{name}{test}")).prop_recursive(3, 8, 2, |inner| {
        (inner.clone(), inner, 0..7).prop_map(|(left, right, shape)| match shape {
            0 | 1 => format!("({left}) && ({right})"),
            2..=4 => format!("({left}) || ({right})"),
            5 => format!("!({left})"),
            _ => format!("({left}) == true"),
        })
    })
}

fn some_values() -> Vec<Value<'static>> {
    let mut values = vec![Value::Char(1), Value::Int64(2), Value::Int32(3), Value::Binary(b"x")];
    values.extend([true.into(), false.into(), "x".into(), "y".into(), Value::from("1")]);
    values.extend(["1", "1.0", "1.5", "1.50"].map(decimal));
    values
}

proptest! {
    #![proptest_config(crate::seeded())]

    /// Fractions of whole numbers are the model, and these are small enough for it never to overflow.
    #[test]
    fn arithmetic_on_decimals_agrees_with_fractions(
        (a, b) in (-99_999..99_999i64, prop_oneof![-99_999..99_999i64, -40..40i64]),
        (a_scale, b_scale) in (0..6u32, 0..6u32),
    ) {
        let (left, right) = (Decimal::new(a, a_scale), Decimal::new(b, b_scale));
        let millionths = |digits: i64, scale: u32| i128::from(digits) * 10i128.pow(6 - scale);
        let (x, y, exactly) = (millionths(a, a_scale), millionths(b, b_scale), Decimal::from_i128_with_scale);
        prop_assert_eq!(arithmetic::add(left, right), Some(exactly(x + y, 6)));
        prop_assert_eq!(arithmetic::subtract(left, right), Some(exactly(x - y, 6)));
        prop_assert_eq!(arithmetic::multiply(left, right), Some(exactly(x * y, 12)));
        prop_assert_eq!(arithmetic::remainder(left, right), x.checked_rem(y).map(|rest| exactly(rest, 6)));
        let is_exact = |&scale: &u32| y != 0 && x * 10i128.pow(scale) % y == 0;
        let quotient = (0..=24).find(is_exact).map(|scale| exactly(x * 10i128.pow(scale) / y, scale));
        prop_assert_eq!(arithmetic::divide(left, right), quotient);
    }

    #[test]
    fn the_index_offers_every_match_once_and_nothing_that_was_removed(
        texts in prop::collection::vec((condition(), any::<bool>()), 1..12),
    ) {
        let expressions = Vec::from_iter(texts.iter().map(|(text, _)| Expression::compile(text).unwrap()));
        let mut index = ExpressionIndex::default();
        for (item, expression) in expressions.iter().enumerate() {
            prop_assert_eq!(index.insert(expression, item), expression.guard_property().is_some());
        }
        let (kept, removed): (Vec<_>, Vec<_>) = (0..texts.len()).partition(|&item| texts[item].1);
        removed.iter().for_each(|&item| index.remove(&expressions[item], item));
        for (a, b) in some_values().into_iter().flat_map(|a| some_values().into_iter().map(move |b| (a, b))) {
            let mut area = Vec::new();
            write_properties(&mut area, PropertyStyle::New, [("b", b), ("a", a)]).unwrap();
            let properties = Properties::parse(&area, PropertyStyle::New).unwrap();
            let mut offers = vec![0; texts.len()];
            index.candidates(&properties, |item| offers[item] += 1);
            prop_assert!(removed.iter().all(|&item| offers[item] == 0));
            for &item in &kept {
                let expression = &expressions[item];
                let is_due = expression.guard_property().is_some() && expression.matches(&properties);
                prop_assert!((usize::from(is_due)..=1).contains(&offers[item]), "{} on {a:?}, {b:?}", expression.text());
            }
        }
        kept.iter().for_each(|&item| index.remove(&expressions[item], item));
        prop_assert!(index.is_empty());
    }

    #[test]
    fn any_text_compiles_and_runs_or_is_refused_at_a_position_within_it(
        pieces in prop::collection::vec(prop::sample::select(&[
            "px", "lo", "live", "sym", "exists", "true", "(", ")", "!", "-", "-1", "0", "9223372036854775807", "\"", "\\",
            "==", "<", "&&", "||", "*", "/", "%", "+", " ", "é", " in ", ",", ".", "1.5", "decimal(", "starts_with(",
        ][..]), 1..12),
    ) {
        let (text, area) = (pieces.concat(), quote());
        let properties = Properties::parse(&area, PropertyStyle::New).unwrap();
        match Expression::compile(&text) {
            Ok(expression) => {
                let negation = Expression::compile(&format!("!({text})")).unwrap();
                prop_assert!(!(expression.matches(&properties) && negation.matches(&properties)));
            }
            Err(ExpressionError::Syntax { position, .. }) => prop_assert!((1..=text.len() + 1).contains(&position)),
            Err(error) => prop_assert_eq!(error, ExpressionError::NoProperty),
        }
    }
}
