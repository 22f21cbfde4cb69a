//! The drivers, on loopback sockets.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{AddressFamily, SocketType};
use tickspool_client::*;
use tickspool_wire::control::Body;
use tickspool_wire::{ConfirmIter, EventType, PutIter};

use crate::mock::{Broker, Session};
use crate::pair::{URI, seconds, session};

/// Runs `script` against a listener on a port of its own.
fn scripted<T: Send + 'static>(script: impl FnOnce(TcpListener) -> T + Send + 'static) -> (SocketAddr, JoinHandle<T>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (listener.local_addr().unwrap(), thread::spawn(move || script(listener)))
}

/// A port that is ours for as long as the socket lives, and refuses connections.
fn refusing_port() -> (SocketAddr, OwnedFd) {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    (rustix::net::getsockname(&socket).unwrap().try_into().unwrap(), socket)
}

fn count(session: &Session, wanted: EventType) -> usize {
    session.events.iter().filter(|(event_type, _)| *event_type == wanted).count()
}

/// A broker that dies on the first post without answering it, and is then replaced.
fn restarting() -> SocketAddr {
    let script = |listener: TcpListener| {
        Session::default().serve(listener.accept().unwrap().0, |session| count(session, EventType::Put) == 0);
        Session::default().serve(listener.accept().unwrap().0, |_| true);
    };
    scripted(script).0
}

#[test]
fn a_dead_broker_is_passed_over_or_named() {
    let ((dead, _socket), broker) = (refusing_port(), Broker::start());
    Client::connect(Config::with_brokers([dead, broker.address()])).unwrap().close().unwrap();
    let error = Client::connect(dead).unwrap_err().to_string();
    assert!(error.contains(&format!("{dead} (Connection refused")), "{error}");
    assert_eq!(Client::connect("127.0.0.1").unwrap_err(), Error::BadAddress("127.0.0.1".into()));

    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = Config::new(mute.local_addr().unwrap()).connect_timeout(Duration::from_millis(20));
    assert!(Client::connect(config).unwrap_err().to_string().contains("no answer in time"));
}

#[test]
fn a_send_rides_out_a_restart() {
    let mut client = Client::connect(restarting()).unwrap();
    let queue = client.open(URI, QueueOptions::read_write()).unwrap();
    let guid = client.send(queue, "x").unwrap();
    assert_eq!(client.receive().unwrap().guid(), guid);
    assert!(client.receive_timeout(Duration::from_millis(5)).unwrap().is_none());
    assert_eq!(std::iter::from_fn(|| client.next_event()).last(), Some(Event::StateRestored));
    client.close_queue(queue).unwrap();
    assert!(matches!(client.receive(), Err(Error::Invalid(_))));
    client.close().unwrap();
}

#[test]
fn closing_reports_a_failed_post_that_nobody_looked_at() {
    let mut client = Client::connect(Config::new(restarting()).reconnect(false)).unwrap();
    let queue = client.open(URI, QueueOptions::writer()).unwrap();
    client.post(queue, "x").unwrap();
    assert!(matches!(client.close(), Err(Error::PostFailed(ack)) if ack.status == AckStatus::Unknown));
}

/// The mock does not read while its own write is blocked, and both directions carry far more than sockets hold.
#[test]
fn a_blocked_write_never_stops_the_client_reading() {
    let mut client = Client::connect(Broker::start().address()).unwrap();
    let queue = client.open(URI, QueueOptions::read_write()).unwrap();
    let sizes = || [20 << 20].into_iter().chain([50_000; 600]);
    for size in sizes() {
        client.post(queue, &vec![size as u8; size]).unwrap();
    }
    client.wait_for_acks().unwrap();
    for size in sizes() {
        assert!(client.receive().unwrap().payload() == vec![size as u8; size]);
    }
}

#[test]
fn a_blocking_post_gives_up_on_a_full_buffer() {
    let (address, _) =
        scripted(|listener| session(|s| s.holds_acks = true).serve(listener.accept().unwrap().0, |_| true));
    let mut client =
        Client::connect(Config::new(address).posts_max(1).post_timeout(Duration::from_millis(10))).unwrap();
    let queue = client.open(URI, QueueOptions::writer()).unwrap();
    client.post(queue, "x").unwrap();
    assert_eq!(client.post(queue, "x"), Err(Error::Full));
}

#[test]
fn the_flusher_finishes_a_half_sent_post_and_then_gives_signs_of_life() {
    let (alive, wait) = mpsc::channel();
    let (address, broker) = scripted(move |listener| {
        let mut session = session(|session| session.heartbeat_ms = Some(20));
        session.serve(listener.accept().unwrap().0, |session| {
            if count(session, EventType::Put) == 1 && count(session, EventType::HeartbeatResponse) >= 15 {
                alive.send(()).unwrap();
            }
            true
        });
        session.requests
    });
    let mut client = Client::connect(address).unwrap();
    let queue = client.open(URI, QueueOptions::writer()).unwrap();
    client.post(queue, &vec![1; 24 << 20]).unwrap();
    client.wait(Duration::ZERO).unwrap();

    // The application is now "in its handler", for longer than the broker would bear silence.
    wait.recv_timeout(seconds(60)).unwrap();
    client.close().unwrap();
    assert!(matches!(broker.join().unwrap()[..], [Body::OpenQueue(_), Body::Disconnect(_)]));
}

/// The pauses are about as long as the flusher's, so the two threads meet in every state.
#[test]
fn posts_and_confirms_arrive_once_and_in_order_whichever_thread_writes_them() {
    const COUNT: u32 = 20_000;
    let (address, broker) = scripted(|listener| {
        let mut session = Session::default();
        session.serve(listener.accept().unwrap().0, |_| true);
        session.events
    });
    let (mut client, mut random) = (Client::connect(address).unwrap(), fastrand::Rng::with_seed(1));
    let queue = client.open(URI, QueueOptions::read_write()).unwrap();
    let mut confirmed = Vec::new();
    for number in 0..COUNT {
        let words = if random.u32(..500) == 0 { 10_000 } else { random.usize(1..50) };
        client.post(queue, &number.to_be_bytes().repeat(words)).unwrap();
        if let Some(message) = client.next_message().transpose().unwrap() {
            client.confirm(&message).unwrap();
            confirmed.push(message.guid());
        }
        if random.u32(..40) == 0 {
            thread::sleep(Duration::from_micros(random.u64(..1200)));
        }
    }
    client.close().unwrap();

    let events = broker.join().unwrap();
    let bodies = |wanted| events.iter().filter(move |(event_type, _)| *event_type == wanted).map(|(_, body)| &body[..]);
    let puts = bodies(EventType::Put).flat_map(PutIter::new);
    assert!(puts.map(|put| u32::from_be_bytes(*put.unwrap().data.first_chunk().unwrap())).eq(0..COUNT));
    let confirms = bodies(EventType::Confirm).flat_map(|body| ConfirmIter::new(body).unwrap());
    assert!(!confirmed.is_empty() && confirms.map(|confirm| confirm.guid).eq(confirmed));
}

#[test]
fn dropping_a_client_sends_its_confirms_but_no_farewell() {
    let (address, broker) = scripted(|listener| {
        let mut session = Session::default();
        session.serve(listener.accept().unwrap().0, |_| true);
        session
    });
    let mut client = PollClient::connect(address).unwrap();
    let queue = client.open(URI, QueueOptions::reader()).unwrap();
    client.confirm(Delivery::new(queue, Guid([1; 16]), None)).unwrap();
    drop(client);
    let session = broker.join().unwrap();
    assert_eq!((count(&session, EventType::Confirm), session.requests.len()), (1, 2));
}

#[test]
fn one_thread_drives_many_clients_through_their_descriptors() {
    let ((dead, _socket), broker) = (refusing_port(), Broker::start());
    let config = Config::with_brokers([dead, broker.address()]);
    let mut clients: Vec<_> = (0..8).map(|_| PollClient::start(config.clone()).unwrap()).collect();
    for client in &mut clients {
        client.start_open(URI, QueueOptions::read_write()).unwrap();
    }
    let mut guids = std::collections::BTreeSet::new();
    while guids.len() < 8 {
        let flags =
            |client: &PollClient| if client.wants_write() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        let mut descriptors: Vec<_> = clients
            .iter()
            .filter_map(|client| Some(PollFd::from_borrowed_fd(client.descriptor()?, flags(client))))
            .collect();
        let timeout = Timespec::try_from(clients.iter().map(PollClient::timeout).min().unwrap()).unwrap();
        rustix::event::poll(&mut descriptors, Some(&timeout)).unwrap();
        for client in &mut clients {
            client.poll().unwrap();
            if let Some(Event::Completed { queue, result }) = client.next_event() {
                result.and_then(|()| client.post(queue, "x")).unwrap();
            }
            guids.extend(client.next_message().map(|message| message.unwrap().guid()));
        }
    }
    clients.into_iter().for_each(|client| client.close().unwrap());
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn an_async_client_rides_out_a_restart_and_loses_nothing_to_cancelling() {
    let (dead, _socket) = refusing_port();
    // Only the resolver reads this short form of 127.0.0.1.
    let config = Config::with_brokers([dead.to_string(), format!("127.1:{}", restarting().port())]);
    // Spawning shows that the futures can move between threads.
    let task = tokio::spawn(async move {
        let mut client = AsyncClient::connect(config).await?;
        let queue = client.open(URI, QueueOptions::read_write()).await?;
        for number in 0..500u32 {
            client.post(queue, &number.to_be_bytes().repeat(10_000)).await?;
        }
        for number in 0..500u32 {
            let message = loop {
                if let Ok(message) = tokio::time::timeout(Duration::ZERO, client.receive()).await {
                    break message?;
                }
            };
            assert_eq!(message.payload()[..4], number.to_be_bytes());
            client.confirm(&message)?;
        }
        client.wait_for_acks().await?;
        client.close().await
    });
    assert_eq!(task.await.unwrap(), Ok(()));
}
