//! A properties area in either style. One that validates must read in full, and be the same when written in any style.

#![no_main]

use tickspool_wire::{
    Compression, Features, Format, PROPERTIES_MAX, Properties, PropertyStyle, Transcoder, Value, padding,
    write_properties,
};

const STYLES: [PropertyStyle; 2] = [PropertyStyle::Old, PropertyStyle::New];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    for style in STYLES {
        check(data, style);
        check(&sealed(data), style);
    }
});

/// The bytes as a whole area, with the padding and the length that they need.
fn sealed(content: &[u8]) -> Vec<u8> {
    let mut area = [content, padding(content.len())].concat();
    let words = (area.len() as u32 / 4).to_be_bytes();
    area[1..4].copy_from_slice(&words[1..]);
    area
}

fn check(data: &[u8], style: PropertyStyle) {
    let Ok(area) = Properties::parse(data, style) else { return };
    let read = Vec::from_iter(area);
    assert!(read.len() <= area.len() && area.area_len() <= data.len());
    if area.validate().is_err() {
        return;
    }
    assert_eq!(read.len(), area.len());
    assert!(read.iter().all(|&(name, value)| area.get(name) == Some(value)));
    for style in STYLES {
        let mut written = Vec::new();
        assert_eq!(write_properties(&mut written, style, area), Ok(style));
        assert_eq!(Vec::from_iter(Properties::parse(&written, style).unwrap()), read);
    }

    // As the broker does for a dead letter.
    let (message, added) = ([&data[..area.area_len()], b"payload"].concat(), ("a", Value::Int64(5)));
    let (format, mut transcoder) = (Format { style, compression: Compression::None }, Transcoder::new());
    let count = read.len() + usize::from(area.get(added.0).is_none());
    match transcoder.rewrite(format, &message, &Features::ALL, &[added]) {
        Ok((format, data)) => {
            let area = Properties::parse(data, format.style).unwrap();
            assert_eq!((area.len(), area.get(added.0)), (count, Some(added.1)));
            assert_eq!(&data[area.area_len()..], b"payload");
        }
        Err(_) => assert!(count > PROPERTIES_MAX),
    }
}
