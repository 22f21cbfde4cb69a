//! Negotiation, authentication and control messages, in BER and in JSON. What decodes must survive being written again.

#![no_main]

use tickspool_wire::control::{Authentication, Control, Message, Negotiation};
use tickspool_wire::{Encoding, Features, Uri, padding};

macro_rules! round_trip {
    ($body:expr, $($root:ident),*) => {$(
        for (encoding, other) in [(Encoding::Ber, Encoding::Json), (Encoding::Json, Encoding::Ber)] {
            if let Ok(message) = $root::decode($body, encoding) {
                assert_eq!($root::decode(&padded(&message, encoding), encoding).as_ref(), Ok(&message));
                // An answer can quote its request in the other encoding. JSON cannot keep text that is not UTF-8.
                let translated = $root::decode(&padded(&message, other), other).expect("both have one schema");
                assert!(other == Encoding::Json || translated == message);
            }
        }
    )*};
}

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    round_trip!(body, Negotiation, Authentication, Control);
    if let Ok(text) = str::from_utf8(body) {
        let features = Features::parse(text);
        assert_eq!(Features::parse(&features.to_string()), features);
        if let Ok(uri) = Uri::parse(text) {
            let query = uri.app_id().map(|app| format!("?id={app}")).unwrap_or_default();
            assert_eq!(format!("bmq://{}/{}{query}", uri.domain(), uri.queue()), text);
        }
    }
});

fn padded(message: &impl Message, encoding: Encoding) -> Vec<u8> {
    let mut body = message.encode(encoding);
    body.extend(padding(body.len()));
    body
}
