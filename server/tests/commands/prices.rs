//! Prices and watch lists on the command line.

use tickspool_client::Value;

use crate::harness::{Broker, QUEUE, folder};

fn consume(broker: &Broker, subscription: &str) -> String {
    broker.command(&["consume", QUEUE, "--count", "1", "--subscription", subscription]).end().success()
}

#[test]
fn a_price_given_as_a_property_is_compared_as_a_number_whether_or_not_the_bound_is_quoted() {
    for filter in ["px > 100", r#"px > "100""#] {
        let broker = Broker::start();
        for price in ["99.5", "101.25"] {
            broker.command(&["post", QUEUE, "--property", &format!("px={price}")]).feed(price).success();
        }
        assert_eq!(consume(&broker, filter), "101.25\n");
        assert_eq!(consume(&broker, "px == 99.50"), "99.5\n");
    }
}

#[test]
fn json_keeps_every_digit_of_a_decimal_in_and_out() {
    let broker = Broker::start();
    let given = r#"{"a": 0.1234567890123456789012345670, "b": 100.00, "c": 300.0, "d": -1.5e-3, "e": {"decimal": "7"},
        "f": {"decimal": 300.0}, "g": "1.5", "h": 18446744073709551615}"#;
    let line = format!(r#"{{"payload": "x", "properties": {}}}"#, given.replace('\n', ""));
    broker.command(&["post", QUEUE, "--json"]).feed(line.clone() + "\n" + &line).success();
    let printed = broker.command(&["consume", QUEUE, "--json", "--count", "1"]).end().success();
    let exact = r#""a":0.1234567890123456789012345670,"b":100.00,"c":300,"d":-0.0015,"e":7,"f":300.0,"g":"1.5","#;
    assert!(printed.contains(exact) && printed.contains(r#""h":18446744073709551615}"#), "{printed}");
    let message = broker.drain().remove(0);
    let decimals = message.properties().iter().filter(|(_, value)| matches!(value, Value::Decimal(_)));
    assert_eq!(Vec::from_iter(decimals.map(|(name, _)| name[0])), b"abdefh");
}

#[test]
fn a_watch_list_that_is_too_long_for_an_argument_is_read_from_a_file_however_it_was_saved() {
    let (broker, folder) = (Broker::start(), folder());
    let symbols = String::from_iter((0..5000).map(|number| format!("  \"SPX   261218C{number:08}\",\r\n")));
    let text = format!("\u{feff}sym in (\r\n{symbols})\r\n");
    let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let path = folder.path().join("watch list");
    let argument = format!("@{}", path.display());
    for bytes in [text.into_bytes(), utf16] {
        for number in ["00005000", "00004999"] {
            broker
                .command(&["post", QUEUE, "--property", &format!("sym=SPX   261218C{number}")])
                .feed(number)
                .success();
        }
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(consume(&broker, &argument), "00004999\n");
    }
    for (text, cause) in [("\n", "the file is empty"), ("sym in (VOD.L)", "double quotes")] {
        std::fs::write(&path, text).unwrap();
        let errors = broker.command(&["consume", QUEUE, "--subscription", &argument]).end().errors;
        assert!(errors.contains(cause), "{errors}");
    }
}

#[test]
fn a_delete_can_be_posted() {
    let broker = Broker::start();
    broker.command(&["post", QUEUE, "--property", "tickspool.delete=true"]).feed("gone").success();
    let line = r#"{"payload": "gone", "properties": {"tickspool.delete": true}}"#;
    broker.command(&["post", QUEUE, "--json"]).feed(line).success();
    let messages = broker.drain();
    assert_eq!(
        Vec::from_iter(messages.iter().map(|it| it.properties().get("tickspool.delete"))),
        [Some(true.into()); 2]
    );
}
