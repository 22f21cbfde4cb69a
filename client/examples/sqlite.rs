//! Books each trade once in a SQLite database, however often this or the broker is killed.
//!
//! ```sh
//! echo 'VOD.L 300 @ 101.25' | tickspool post bmq://local.priority/bookings
//! cargo run -p tickspool-client --example sqlite -- 127.0.0.1:30114 book.db 1
//! ```
//!
//! It prints the positions once the database has had that many trades. Without a number it runs for ever.

use std::time::Duration;

use rusqlite::{Connection, OptionalExtension, Transaction};
use tickspool_client::modes::{ExactlyOnce, Log, LogError};

/// The consumer's log is one row, so it commits with whatever else the transaction does.
struct Book {
    database: Connection,
    path: String,
}

impl Book {
    fn open(path: String) -> Result<Self, LogError> {
        let open = || -> rusqlite::Result<Connection> {
            let database = Connection::open(&path)?;
            // The first write takes a lock that keeps a second consumer out. FULL makes a commit outlast a power cut.
            database.execute_batch(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
                 BEGIN IMMEDIATE;
                 CREATE TABLE IF NOT EXISTS positions (symbol TEXT PRIMARY KEY, shares INTEGER NOT NULL);
                 CREATE TABLE IF NOT EXISTS consumer_log (id INTEGER PRIMARY KEY CHECK (id = 1), record BLOB NOT NULL);
                 COMMIT;
                 -- The last process may have died between writing a commit and syncing it.
                 PRAGMA wal_checkpoint;",
            )?;
            Ok(database)
        };
        let database = open().map_err(|error| format!("cannot use {path}: {error}"))?;
        Ok(Self { database, path })
    }
}

impl Log for Book {
    type Transaction<'a> = Transaction<'a>;

    fn name(&self) -> String {
        self.path.clone()
    }

    fn load(&mut self) -> Result<Option<Vec<u8>>, LogError> {
        Ok(self.database.query_row("SELECT record FROM consumer_log", [], |row| row.get(0)).optional()?)
    }

    fn begin(&mut self) -> Result<Transaction<'_>, LogError> {
        Ok(self.database.transaction()?)
    }

    fn commit(transaction: Transaction<'_>, record: &[u8]) -> Result<(), LogError> {
        transaction.execute("REPLACE INTO consumer_log VALUES (1, ?)", [record])?;
        Ok(transaction.commit()?)
    }
}

/// The symbol and the shares of `VOD.L 300 @ 101.25`.
fn parse(payload: &[u8]) -> Option<(&str, i32)> {
    let mut words = str::from_utf8(payload).ok()?.split_whitespace();
    Some((words.next()?, words.next()?.parse().ok()?))
}

fn main() -> Result<(), LogError> {
    let mut arguments = std::env::args().skip(1);
    let (broker, path) = arguments.next().zip(arguments.next()).ok_or("usage: sqlite BROKER DATABASE [TRADES]")?;
    let trades = arguments.next().map_or(Ok(u64::MAX), |number| number.parse())?;

    let mut consumer = ExactlyOnce::open(broker, "bmq://local.priority/bookings", Book::open(path)?)?;
    while consumer.total() < trades {
        let Some(batch) = consumer.receive(1000, Duration::MAX)? else { continue };
        for message in batch.messages {
            let Some(trade) = parse(message.payload()) else {
                eprintln!("message {} is not a trade", message.guid());
                continue;
            };
            let add = "INSERT INTO positions VALUES (?1, ?2) ON CONFLICT DO UPDATE SET shares = shares + ?2";
            batch.transaction.execute(add, trade)?;
        }
        batch.acknowledge()?;
        eprintln!("{} trades are booked", consumer.total());
    }

    let list = "SELECT coalesce(group_concat(symbol || ' ' || shares, char(10) ORDER BY symbol), '') FROM positions";
    println!("{}", consumer.log().database.query_row(list, [], |row| row.get::<_, String>(0))?);
    Ok(consumer.close()?)
}
