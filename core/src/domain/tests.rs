//! Domain files, good and bad.

use proptest::prelude::*;

use super::*;

const FILE: &str = r#"{ "definition": { "location": "ldn1", "parameters": {
  "mode": { "fanout": { "appIDs": ["risk", "audit"], "publishAppIdMetrics": true } },
  "storage": {
    "config": { "fileBacked": {} },
    "domainLimits": { "messages": 5000000, "bytes": 8589934592, "messagesWatermarkRatio": 0.5 },
    "queueLimits": { "messages": 1000000, "bytes": 1073741824 } },
  "consistency": { "strong": {} },
  "messageTtl": 28800, "maxDeliveryAttempts": 5,
  "maxProducers": 2, "msgGroupIdConfig": { "rebalance": true },
  "subscriptions": [
    { "appId": "risk", "expression": { "version": "E_VERSION_1", "text": "qty >= 1000" } } ] } } }"#;

fn parse(bytes: impl AsRef<[u8]>) -> (Settings, Vec<String>) {
    match parse_domain_file(bytes.as_ref()).unwrap() {
        (DomainFile::Definition(settings), warnings) => (*settings, warnings),
        (redirect, _) => panic!("{redirect:?}"),
    }
}

fn edited(from: &str, to: &str) -> String {
    assert!(FILE.contains(from));
    FILE.replacen(from, to, 1)
}

#[test]
fn a_blazingmq_file_loads_unchanged_and_absent_keys_have_their_defaults() {
    let app = |name: &str, texts: &[&str]| App {
        name: name.to_owned(),
        subscriptions: texts.iter().map(|text| Expression::compile(text).unwrap()).collect(),
    };
    let expected = Settings {
        retention: None,
        key: None,
        keeps_last_values: false,
        orders_by_key: false,
        mode: Mode::Fanout,
        apps: vec![app("risk", &["qty >= 1000"]), app("audit", &[])],
        durability: Some(Durability::Quorum),
        queue_limits: Limits { messages: 1_000_000, bytes: 1 << 30, messages_watermark: 0.8, bytes_watermark: 0.8 },
        domain_limits: Limits { messages: 5_000_000, bytes: 8 << 30, messages_watermark: 0.5, bytes_watermark: 0.8 },
        ttl_seconds: 28_800,
        attempts_max: 5,
        deduplication_ms: 300_000,
        producers_max: 2,
        consumers_max: 0,
        queues_max: 0,
        idle_seconds_max: 0,
        confirm_timeout_ms: 0,
        redelivery_delay_ms: 1000,
        dead_letter_queue: None,
        expose_sequence: false,
    };
    assert_eq!(parse(FILE), (expected, Vec::new()));
}

#[test]
fn the_way_that_an_editor_saved_a_file_makes_no_difference() {
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    let marked = format!("\u{feff}{}\r\n", FILE.replace('\n', "\r\n"));
    assert_eq!(parse(&marked), parse(FILE));
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_eq!(parse(utf16(&marked, unit)), parse(FILE));
        let refusal = parse_domain_file(&utf16(FILE, unit)).unwrap_err().to_string();
        assert!(refusal.contains("byte-order mark"), "{refusal}");
    }
    assert_eq!(parse(edited("1000000", "1e6")), parse(FILE));
}

#[test]
fn an_unknown_key_draws_a_warning_with_the_nearest_known_one() {
    let (settings, warnings) = parse(edited("maxProducers", "maxProducer"));
    assert_eq!(settings.producers_max, 0);
    let expected =
        r#"the unknown key "definition.parameters.maxProducer" is ignored; the nearest known key is "maxProducers""#;
    assert_eq!(warnings, [expected]);
    assert!(parse(edited("appIDs", "appIds")).1[0].ends_with(r#"the nearest known key is "appIDs""#));
}

#[test]
fn a_ttl_that_is_left_out_or_zero_means_never_and_no_built_in_domain_has_one() {
    for ttl in ["", "\"messageTtl\": 0,"] {
        let (file, _) = parse_domain_file(edited("\"messageTtl\": 28800,", ttl).as_bytes()).unwrap();
        assert!(matches!(file, DomainFile::Definition(settings) if settings.lifetime().is_none()));
    }
    assert!(BUILT_IN_DOMAINS.iter().all(|name| built_in_domain(name).unwrap().lifetime().is_none()));
}

#[test]
fn a_refusal_names_the_line_and_the_key() {
    for (from, to, line, words) in [
        ("\"consistency\": { \"strong\": {} },", "", 11, "missing key `consistency`"),
        ("\"config\": { \"fileBacked\": {} },", "", 6, "storage: missing key `config`"),
        ("\"bytes\": 1073741824", "\"bytes\": -1", 6, "queueLimits.bytes: -1 is not a whole number"),
        ("\"maxDeliveryAttempts\": 5", "\"maxDeliveryAttempts\": 64", 8, "maxDeliveryAttempts: 64 is not a whole"),
        ("0.5", "1.5", 5, "messagesWatermarkRatio: 1.5 is not between 0 and 1"),
        ("E_VERSION_1", "E_VERSION_2", 11, "version: unknown variant `E_VERSION_2`"),
        ("qty >= 1000", "qty => 1000", 11, "text: syntax error at position 5"),
        ("\"audit\"", "\"risk\"", 2, "appIDs: the app \"risk\" is listed twice"),
        ("\"maxProducers\": 2", "\"deadLetterQueue\": \"dlq\"", 9, "deadLetterQueue: "),
        ("28800,", "28800", 8, "expected `,`"),
        ("28800,", "\u{a0}28800,", 8, r"not JSON: expected value, before `\u{a0}28800,"),
        ("28800,", "28800, // eight hours", 8, "before `// eight hours"),
    ] {
        let message = parse_domain_file(edited(from, to).as_bytes()).unwrap_err().to_string();
        assert!(message.starts_with(&format!("line {line}, at ")) && message.contains(words), "{message}");
    }
}

#[test]
fn durability_follows_from_storage_and_consistency_unless_it_is_named() {
    let durability = |from, to| parse(edited(from, to)).0.durability;
    assert_eq!(durability("strong", "eventual"), Some(Durability::Disk));
    assert_eq!(durability("\"maxProducers\": 2", "\"durability\": \"memory\""), Some(Durability::Memory));
    assert_eq!(durability("fileBacked", "inMemory"), None);
    let fanout = r#""fanout": { "appIDs": ["risk", "audit"], "publishAppIdMetrics": true }"#;
    let (broadcast, warnings) = parse(edited(fanout, r#""broadcast": {}"#));
    assert_eq!(broadcast.durability, None);
    assert!(warnings[0].contains("`strong` runs as `eventual`"));
}

#[test]
fn a_redirect_names_a_domain_and_never_a_path() {
    assert_eq!(parse_domain_file(br#"{"redirect": "a.b"}"#).unwrap().0, DomainFile::Redirect("a.b".to_owned()));
    assert!(parse_domain_file(br#"{"redirect": "../a"}"#).is_err());
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_damaged_file_is_refused_or_gives_settings_that_survive_the_journal(at in 0..FILE.len(), byte: u8) {
        let mut bytes = FILE.as_bytes().to_vec();
        bytes[at] = byte;
        match parse_domain_file(&bytes) {
            Ok((DomainFile::Definition(settings), _)) => {
                prop_assert_eq!(serde_json::from_str::<Settings>(&serde_json::to_string(&settings)?)?, *settings);
            }
            Ok((redirect, _)) => prop_assert!(false, "{redirect:?}"),
            Err(error) => prop_assert!(error.to_string().starts_with("line ")),
        }
    }
}

#[test]
fn an_exported_file_parses_to_the_same_settings_without_a_warning() {
    let extras = r#""durability": "memory", "deadLetterQueue": "bmq://d/q", "confirmTimeoutMs": 9, "exposeSequence": true, "maxQueues""#;
    let edits = [
        ("\"maxProducers\"", extras),
        ("\"strong\"", "\"eventual\""),
        ("\"fileBacked\"", "\"inMemory\""),
        ("\"fanout\"", "\"priority\""),
        ("\"fanout\"", "\"broadcast\""),
        ("0.5", "0.1"),
        ("qty >= 1000", "sym == \\\"é\\\""),
    ];
    let files = edits
        .map(|(from, to)| parse(edited(from, to)).0)
        .into_iter()
        .chain(BUILT_IN_DOMAINS.map(|it| built_in_domain(it).unwrap()));
    for file in
        files.map(|settings| DomainFile::Definition(Box::new(settings))).chain([DomainFile::Redirect("a.b".to_owned())])
    {
        assert_eq!(parse_domain_file(file.export().as_bytes()).unwrap(), (file, Vec::new()));
    }
}

#[test]
fn only_a_change_that_can_lose_messages_is_a_risk() {
    use tickspool_wire::admin::Risk;
    let file = |text: &str| parse_domain_file(text.as_bytes()).unwrap().0;
    let risks =
        |from: &str, to: &str| (file(FILE).risks(&file(&edited(from, to))), file(&edited(from, to)).risks(&file(FILE)));
    assert_eq!(risks("28800", "0"), (vec![], vec![Risk::ShorterTtl]));
    assert_eq!(risks("28800", "28799"), (vec![Risk::ShorterTtl], vec![]));
    assert_eq!(risks("\"audit\"]", "\"audit\", \"new\"]"), (vec![], vec![Risk::AppRemoved("new".to_owned())]));
    assert_eq!(risks("\"risk\", \"audit\"", "\"audit\", \"risk\""), (vec![], vec![]));
    assert_eq!(risks("\"subscriptions\"", "\"unused\""), (vec![], vec![Risk::SubscriptionNarrowed("risk".to_owned())]));
    assert_eq!(risks("\"strong\"", "\"eventual\""), (vec![Risk::WeakerDurability], vec![]));
    assert_eq!(risks("1000000", "1"), (vec![], vec![]));
}

const FANOUT: &str = r#""fanout": { "appIDs": ["risk", "audit"], "publishAppIdMetrics": true }"#;
const BROADCAST: &str = r#""broadcast": {}"#;

/// The file with these parameters, on its ninth line.
fn with(parameters: &str) -> String {
    edited("\"maxProducers\": 2", parameters)
}

#[test]
fn the_keys_for_feeds_are_read_and_exported() {
    let retention = |seconds, bytes| Some(Retention { seconds, bytes });
    let sym = || Some("sym".to_owned());
    for (parameters, expected) in [
        (r#""retention": {}"#, (retention(None, None), None, false, false)),
        (r#""retention": {"seconds": 60}"#, (retention(Some(60), None), None, false, false)),
        (r#""retention": {"bytes": 1e9, "seconds": 1}"#, (retention(Some(1), Some(1_000_000_000)), None, false, false)),
        (r#""retention": null, "key": "sym""#, (None, sym(), false, false)),
        (r#""key": "sym", "lastValue": true"#, (None, sym(), true, false)),
        (r#""key": "sym", "orderByKey": true"#, (None, sym(), false, true)),
    ] {
        let (settings, warnings) = parse(with(parameters));
        let found = (settings.retention, settings.key.clone(), settings.keeps_last_values, settings.orders_by_key);
        assert_eq!((found, warnings), (expected, Vec::new()), "{parameters}");
        assert_eq!(parse(DomainFile::Definition(settings.clone().into()).export()), (settings, Vec::new()));
    }
}

#[test]
fn a_broadcast_domain_is_stored_only_to_retain_or_to_keep_last_values() {
    let broadcast = |parameters: &str, storage: &str| {
        parse(with(parameters).replace(FANOUT, BROADCAST).replace("fileBacked", storage))
    };
    let last_values = r#""key": "sym", "lastValue": true"#;
    assert_eq!(broadcast(r#""retention": {}"#, "fileBacked").0.durability, Some(Durability::Quorum));
    assert_eq!(broadcast(last_values, "fileBacked").0.durability, Some(Durability::Quorum));
    assert_eq!(broadcast(last_values, "inMemory").0.durability, None);
    assert_eq!(broadcast(r#""key": "sym""#, "fileBacked").0.durability, None);
    let (settings, warnings) = broadcast(r#""retention": {}"#, "inMemory");
    assert!(settings.is_journaled() && warnings[0].ends_with("`inMemory` is ignored"), "{warnings:?}");
}

#[test]
fn keys_for_feeds_that_cannot_work_are_refused_with_the_cause() {
    for (file, words) in [
        (with(r#""lastValue": true"#), "`lastValue` needs `key`"),
        (with(r#""orderByKey": true"#), "`orderByKey` needs `key`"),
        (with(r#""key": "sym", "orderByKey": true"#).replace(FANOUT, BROADCAST), "is for priority and fanout"),
        (with(r#""retention": {}"#).replace("fileBacked", "inMemory"), "needs the storage `fileBacked`"),
        (with(r#""retention": {"seconds": 0}"#), "retention.seconds: 0 is ambiguous"),
        (with(r#""retention": {"bytes": -1}"#), "retention.bytes: -1 is not a whole number"),
        (with(r#""retention": {"secs": 60}"#), "`secs`"),
        (with(r#""retention": 3600"#), "an object with `seconds`, `bytes`, both or neither"),
        (with(r#""key": """#), "key: give a property's name of 1 to 255 bytes"),
        (with(r#""key": "sym ""#), "with no space around it"),
        (with(&format!(r#""key": "{}""#, "k".repeat(256))), "1 to 255 bytes"),
        (with(r#""key": "sym", "orderByKey": "true""#), "orderByKey: "),
    ] {
        let message = parse_domain_file(file.as_bytes()).unwrap_err().to_string();
        assert!(message.starts_with("line ") && message.contains(words), "{message}");
    }
    assert!(parse(with(r#""key": "sym", "orderbykey": true"#)).1[0].ends_with(r#"known key is "orderByKey""#));
}

#[test]
fn retaining_less_or_dropping_last_values_is_a_risk_and_a_change_of_order_is_none() {
    use tickspool_wire::admin::Risk::{LastValuesDropped, ShorterRetention};
    let file = |parameters| parse_domain_file(with(parameters).as_bytes()).unwrap().0;
    let (key, last_values) = (r#""key": "sym""#, r#""key": "sym", "lastValue": true"#);
    for (from, to, there, back) in [
        (r#""retention": {}"#, key, Some(ShorterRetention), None),
        (r#""retention": {}"#, r#""retention": {"bytes": 9}"#, Some(ShorterRetention), None),
        (r#""retention": {"seconds": 9}"#, r#""retention": {"seconds": 8}"#, Some(ShorterRetention), None),
        (
            r#""retention": {"seconds": 9}"#,
            r#""retention": {"bytes": 9}"#,
            Some(ShorterRetention),
            Some(ShorterRetention),
        ),
        (last_values, key, Some(LastValuesDropped), None),
        (last_values, r#""key": "id", "lastValue": true"#, Some(LastValuesDropped), Some(LastValuesDropped)),
        (r#""key": "id", "orderByKey": true"#, key, None, None),
    ] {
        let risks = (file(from).risks(&file(to)), file(to).risks(&file(from)));
        assert_eq!(risks, (Vec::from_iter(there), Vec::from_iter(back)), "{from} to {to}");
    }
}
