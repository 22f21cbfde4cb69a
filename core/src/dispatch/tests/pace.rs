//! How much of a backlog one turn delivers.

use std::time::Duration;

use tickspool_wire::PushIter;

use super::rig::{LIMITS, Rig, body, guid, settings, subscription};
use crate::*;

const BACKLOG: u64 = 2000;

/// The PUSHes in the first turn that has any, for a consumer that starts `pause` after the last post.
fn first_pushes(cache_bytes_max: u64, pause: Duration) -> usize {
    let mut rig = Rig::new(settings(), StoreLimits { cache_bytes_max, ..LIMITS });
    rig.post((0..BACKLOG).map(|tick| (guid(tick), 0)));
    rig.attach(1);
    rig.wait(pause);
    let client = ClientId { ticket: Ticket(0), shard: ShardId(0), number: 1 };
    let subscriptions = vec![subscription(1, "", 0, BACKLOG)];
    rig.dispatcher
        .handle(Request::Client(client, ClientRequest::Configure { handle: 0, sub_id: 0, subscriptions }), true);
    for _ in 0..2 {
        rig.dispatcher.deliver();
        while let Some(output) = rig.dispatcher.poll_output() {
            match output {
                Output::Reply(_, Reply::Pushes(events)) => return PushIter::new(&body(&events)).count(),
                output => rig.carry_out(output),
            }
        }
    }
    0
}

#[test]
fn a_backlog_on_disk_takes_short_turns_only_while_something_is_being_posted() {
    assert_eq!(first_pushes(1 << 10, Duration::ZERO), 32);
    assert_eq!(first_pushes(1 << 10, Duration::from_secs(1)), 1024);
}

#[test]
fn messages_in_memory_take_full_turns() {
    assert_eq!(first_pushes(1 << 20, Duration::ZERO), 1024);
}
