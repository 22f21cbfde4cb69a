//! Joins the feed at any time, keeps its books up to date, and prints them once the market has closed.
//!
//! ```sh
//! cargo run --release -p tickspool-client --example book_builder
//! cargo run --release -p tickspool-client --example book_builder -- 'sym in ("S001", "S002")'
//! ```

mod books;
mod feed;

use tickspool_client::{Client, Config, FeedEvent, QueueOptions, Start, Subscription, Update};

use crate::books::Books;
use crate::feed::{CLOSE, Error, QUEUE};

fn main() -> Result<(), Error> {
    let mut options = QueueOptions::reader().start(Start::LastValues);
    if let Some(filter) = std::env::args().nth(1) {
        let close = Subscription::matching(format!("order == {CLOSE}"));
        options = options.subscribe(Subscription::matching(filter)).subscribe(close);
    }
    let mut client = Client::connect(Config::from_env())?;
    client.open(QUEUE, options)?;

    // A lost connection or a failover needs no code here, since the client resumes with no gap and no repeat.
    let (mut books, mut is_whole) = (Books::default(), false);
    while !(is_whole && books.is_closed) {
        match client.receive_update()? {
            Update::Message(message) => drop(books.apply(&message)?),
            // This can come again, as when the reader has fallen further behind than the queue keeps messages.
            Update::Event(_, FeedEvent::SnapshotBegin) => (books, is_whole) = (Books::default(), false),
            Update::Event(_, FeedEvent::SnapshotEnd(position)) => {
                eprintln!("joined after message {}", position.sequence);
                is_whole = true;
            }
            Update::Event(..) => {}
        }
    }
    print!("{books}");
    Ok(client.close()?)
}
