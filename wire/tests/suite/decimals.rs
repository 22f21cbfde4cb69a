//! The decimal property: its bytes, its text, and who may send it.

use tickspool_wire::*;

use crate::GUID;

fn with_price(price: Value<'_>, style: PropertyStyle) -> Vec<u8> {
    let mut data = Vec::new();
    write_properties(&mut data, style, [("px", price)]).unwrap();
    [&data[..], b"payload"].concat()
}

#[test]
fn a_decimal_is_its_text_as_a_string_with_one_more_bit() {
    for style in [PropertyStyle::Old, PropertyStyle::New] {
        let mut data = with_price(Decimal::new(-9950, 2).into(), style);
        assert_eq!(data[10..20], *b"\x10\x02px-99.50");
        let price = Properties::parse(&data, style).unwrap().get("px").unwrap();
        assert!(matches!(price, Value::Decimal(price) if price.to_string() == "-99.50"));
        turn_decimals_into_strings(&mut data);
        assert_eq!(data, with_price("-99.50".into(), style));
    }
}

#[test]
fn a_mark_needs_the_extension_and_a_decimal_under_it() {
    let format = Format { style: PropertyStyle::New, ..Format::PLAIN };
    let marked = |value: Value<'_>, client: &Features| {
        let mut data = with_price(value, format.style);
        data[10] |= 0x10;
        Put::new(0, GUID, format, &data).validate_from(client)
    };
    assert_eq!(marked("1.5".into(), &Features::ALL), Ok(()));
    assert_eq!(marked("1.5".into(), &Features::ALL.standard()), Err(MessageError::DecimalNotNegotiated));
    let texts = ["", "-", "-0", "-0.0", "01", "+1", "1.", ".5", "1.2.3", "1e3", "1_0", "79228162514264337593543950336"];
    for value in texts.map(Value::from).into_iter().chain([Value::Binary(b"1"), Value::Int32(1)]) {
        assert_eq!(marked(value, &Features::ALL), Err(PropertyError::Decimal(0).into()), "{value:?}");
    }
}

#[test]
fn text_is_read_exactly_or_not_at_all() {
    let read = |text: &str| parse_decimal(text.as_bytes()).map(|decimal| DecimalText::new(decimal).as_str().to_owned());
    let (least, most) = ("-0.0000000000000000000000000001", "-7.9228162514264337593543950335");
    for (text, exact) in [
        ("99.50", "99.50"),
        ("+007.5", "7.5"),
        (".5", "0.5"),
        ("5.", "5"),
        ("-0.0", "0.0"),
        ("1.5E+3", "1500"),
        ("1e-05", "0.00001"),
        ("-10e-29", least),
        (least, least),
        (most, most),
        (&format!("1.{}", "0".repeat(99)), &format!("1.{}", "0".repeat(28))),
    ] {
        assert_eq!(read(text).as_deref(), Some(exact), "{text}");
        assert_eq!(DecimalText::parse(exact.as_bytes()), parse_decimal(text.as_bytes()));
    }
    for text in ["", "-", ".", "e5", "1e", "--1", "1,5", "1_000", " 1", "NaN", "inf", "1e-29", "1e29", "1e99999"] {
        assert_eq!(read(text), None, "{text}");
    }
    assert_eq!([read(&"9".repeat(99)), read("0.12345678901234567890123456789")], [None, None]);
}
