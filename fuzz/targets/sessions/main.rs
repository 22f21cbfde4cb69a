//! Events as a running broker takes them: three clients say anything in any order, while time passes and it restarts.
//!
//! It must answer only with well-formed events, come to rest, recover all that it wrote, and go on serving another client.

#![no_main]

mod broker;
mod client;

use arbitrary::Arbitrary;

use self::broker::{Broker, MILLISECOND};
use self::client::{Client, Dialect, Say};

const STEPS_MAX: usize = 64;
const RESTARTS_MAX: usize = 2;

#[derive(Arbitrary, Debug)]
enum Step {
    /// The broker finishes with it before the next step.
    Say(u8, Say),
    /// It goes out with the next step's.
    Pipeline(u8, Say),
    /// The broker takes one turn, and so is in the midst of it.
    Begin(u8, Say),
    /// The client hangs up, and another takes its place.
    Replace(u8, Dialect),
    Pause {
        tenths_of_seconds: u8,
    },
    Restart {
        is_clean: bool,
    },
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let native = Dialect { lacks: 0, is_java: false };
    let connect_all = |broker: &mut Broker| [0, 1, 2].map(|number| Client::connect(broker, number, native));
    let mut broker = Broker::new();
    let mut clients = connect_all(&mut broker);
    let mut restarts = 0;
    for step in steps.iter().take(STEPS_MAX) {
        match *step {
            Step::Say(who, ref say) | Step::Pipeline(who, ref say) | Step::Begin(who, ref say) => {
                clients[usize::from(who % 3)].say(say);
            }
            Step::Replace(who, dialect) => {
                let old = &mut clients[usize::from(who % 3)];
                old.socket.borrow_mut().is_closed = true;
                old.send(&mut broker);
                *old = Client::connect(&mut broker, who % 3, dialect);
            }
            Step::Pause { tenths_of_seconds } => broker.skip(u64::from(tenths_of_seconds) * 100 * MILLISECOND),
            // Each costs as much as all else that a case does.
            Step::Restart { .. } if restarts == RESTARTS_MAX => {}
            Step::Restart { is_clean } => {
                restarts += 1;
                broker.restart(is_clean);
                clients = connect_all(&mut broker);
            }
        }
        match step {
            Step::Pipeline(..) => {}
            Step::Begin(..) => {
                clients.iter_mut().for_each(|client| client.send(&mut broker));
                broker.turn();
            }
            _ => exchange(&mut broker, &mut clients),
        }
    }
    exchange(&mut broker, &mut clients);

    let mut bystander = [Client::connect(&mut broker, 3, native)];
    bystander[0].use_own_queue();
    exchange(&mut broker, &mut bystander);
    bystander[0].post_to_own_queue();
    exchange(&mut broker, &mut bystander);
    assert!(bystander[0].acked == 1 && bystander[0].delivered() > 0, "a client that did nothing wrong is not served");

    broker.restart(false);
    let mut bystander = [Client::connect(&mut broker, 3, native)];
    bystander[0].use_own_queue();
    exchange(&mut broker, &mut bystander);
    assert!(bystander[0].delivered() > 0, "its message did not outlast a restart");
});

fn exchange(broker: &mut Broker, clients: &mut [Client]) {
    clients.iter_mut().for_each(|client| client.send(broker));
    broker.run(5 * MILLISECOND);
    clients.iter_mut().for_each(Client::listen);
}
