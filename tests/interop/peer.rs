//! The Rust client's side of the interop tests.
//!
//! `interop-peer BROKER URI post none|zlib|lz4` posts each message on standard input, and
//! `interop-peer BROKER URI consume COUNT` prints and confirms that many. A message is one line of JSON:
//! `{"payload": [bytes], "properties": {name: [type, value]}}`. Both print each message with its `guid`, and then
//! the number of bytes that the messages took on the wire.

use std::error::Error;

use serde_json::{Value as Json, json};
use tickspool_client::{Client, Compression, Config, Post, Queue, QueueOptions, Value};
use tickspool_tests::PATIENCE;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

fn main() -> Outcome {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [broker, uri, action, argument] = &arguments[..] else {
        return Err("usage: interop-peer BROKER URI (post COMPRESSION | consume COUNT)".into());
    };
    let mut client = Client::connect(Config::new(broker).reconnect(false))?;
    let queue = client.open(uri, if action == "post" { QueueOptions::writer() } else { QueueOptions::reader() })?;
    match (action.as_str(), argument.as_str()) {
        ("post", "none") => post(&mut client, queue, Compression::None)?,
        ("post", "zlib") => post(&mut client, queue, Compression::Zlib)?,
        ("post", "lz4") => post(&mut client, queue, Compression::Lz4)?,
        ("consume", count) => consume(&mut client, count.parse()?)?,
        _ => return Err(format!("cannot {action} {argument}").into()),
    }
    let total = client.stats(queue).ok_or("the queue is closed")?.total;
    println!("{}", total.bytes_in + total.bytes_out);
    Ok(client.close()?)
}

fn post(client: &mut Client, queue: Queue, compression: Compression) -> Outcome {
    for line in std::io::stdin().lines() {
        let mut message: Json = serde_json::from_str(&line?)?;
        let payload: Vec<u8> = serde_json::from_value(message["payload"].clone())?;
        let described = message["properties"].as_object().ok_or("no properties")?;
        let binaries: Vec<Vec<u8>> =
            described.values().map(|it| serde_json::from_value(it[1].clone()).unwrap_or_default()).collect();
        let mut properties = Vec::new();
        for ((name, described), binary) in described.iter().zip(&binaries) {
            properties.push((name.as_str(), to_value(described, binary).ok_or("a bad property")?));
        }
        let guid = client.send(queue, Post::new(&payload).properties(&properties).compression(compression))?;
        message["guid"] = json!(guid.0);
        println!("{message}");
    }
    Ok(())
}

fn consume(client: &mut Client, count: usize) -> Outcome {
    for _ in 0..count {
        let message = client.receive_timeout(PATIENCE)?.ok_or("gave up waiting for a message")?;
        let describe = |(name, value)| (String::from_utf8_lossy(name).into_owned(), to_json(value));
        let properties: serde_json::Map<_, _> = message.properties().iter().map(describe).collect();
        println!("{}", json!({ "payload": message.payload(), "properties": properties, "guid": message.guid().0 }));
        client.confirm(&message)?;
    }
    Ok(())
}

/// `bytes` is the value, if that is an array.
fn to_value<'a>(described: &'a Json, bytes: &'a [u8]) -> Option<Value<'a>> {
    let value = &described[1];
    Some(match described[0].as_str()? {
        "BOOL" => Value::Bool(value.as_bool()?),
        "CHAR" => Value::Char(bytes.first()?.cast_signed()),
        "SHORT" => Value::Short(value.as_i64()?.try_into().ok()?),
        "INT32" => Value::Int32(value.as_i64()?.try_into().ok()?),
        "INT64" => Value::Int64(value.as_i64()?),
        "STRING" => Value::String(value.as_str()?.as_bytes()),
        "DECIMAL" => Value::Decimal(value.as_str()?.parse().ok()?),
        "BINARY" => Value::Binary(bytes),
        _ => return None,
    })
}

fn to_json(value: Value<'_>) -> Json {
    match value {
        Value::Bool(value) => json!(["BOOL", value]),
        Value::Char(value) => json!(["CHAR", [value.cast_unsigned()]]),
        Value::Short(value) => json!(["SHORT", value]),
        Value::Int32(value) => json!(["INT32", value]),
        Value::Int64(value) => json!(["INT64", value]),
        Value::String(value) => json!(["STRING", String::from_utf8_lossy(value)]),
        Value::Binary(value) => json!(["BINARY", value]),
        Value::Decimal(value) => json!(["DECIMAL", value.to_string()]),
    }
}
