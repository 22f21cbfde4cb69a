//! Replays the feed from the time at which a session opened, and prints the books that it comes to. Unlike a late
//! joiner, it sees every trade on the way.
//!
//! ```sh
//! cargo run --release -p tickspool-client --example back_test -- 2026-03-02T08:00:00Z
//! ```

mod books;
mod feed;

use tickspool_client::{Client, Config, FeedEvent, QueueOptions, Start, Until, Update};

use crate::books::Books;
use crate::feed::{Error, QUEUE};

fn main() -> Result<(), Error> {
    let open: jiff::Timestamp = std::env::args().nth(1).ok_or("give the time that feed_handler printed")?.parse()?;
    let mut client = Client::connect(Config::from_env())?;
    client.open(QUEUE, QueueOptions::reader().start(Start::Time(open.try_into()?)).until(Until::Now))?;

    let (mut books, mut messages, mut volume) = (Books::default(), 0u64, 0u64);
    loop {
        match client.receive_update()? {
            Update::Message(message) => {
                // A strategy would look at the books here, and take `message.arrival()` for the time.
                volume += u64::from(books.apply(&message)?);
                messages += 1;
            }
            Update::Event(_, FeedEvent::End) => break,
            Update::Event(_, gap @ (FeedEvent::Lost { .. } | FeedEvent::Rewound(_))) => {
                return Err(format!("the replay is not complete: {gap:?}").into());
            }
            Update::Event(..) => {}
        }
    }
    let state = if books.is_closed { "has closed" } else { "is still open" };
    eprintln!("replayed {messages} messages, in which {volume} shares traded; the market {state}");
    print!("{books}");
    Ok(client.close()?)
}
