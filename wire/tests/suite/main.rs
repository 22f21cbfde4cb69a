//! The codec against recorded BlazingMQ traffic, fixed bytes and seeded random input.

mod decimals;
mod faults;
mod golden;
mod random;
mod recordings;

use tickspool_wire::{EventWriter, Format, Guid, PropertyStyle, Put, Value, frame, write_properties};

const GUID: Guid = Guid(*b"0123456789abcdef");

fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<u8> = text.chars().filter_map(|c| c.to_digit(16)).map(|digit| digit as u8).collect();
    digits.chunks(2).map(|pair| pair[0] << 4 | pair[1]).collect()
}

fn written(write: impl FnOnce(&mut EventWriter)) -> Vec<u8> {
    let mut writer = EventWriter::new();
    write(&mut writer);
    writer.take().into()
}

/// The body of `event`, which must be exactly one event.
fn body(event: &[u8]) -> &[u8] {
    let header = frame(event).unwrap().unwrap();
    assert_eq!(header.length, event.len());
    header.body(event)
}

/// One PUT message, without its event header.
fn raw_put(format: Format, data: &[u8]) -> Vec<u8> {
    body(&written(|writer| writer.put(&Put::new(7, GUID, format, data)))).to_vec()
}

fn data_with(style: PropertyStyle, properties: &[(&str, Value<'_>)], payload: &[u8]) -> Vec<u8> {
    let mut data = Vec::new();
    write_properties(&mut data, style, properties.iter().copied()).unwrap();
    data.extend_from_slice(payload);
    data
}
