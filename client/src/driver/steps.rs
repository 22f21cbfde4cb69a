//! What the drivers wait for. A step gives `None` until its call is over.

use super::engine::Engine;
use crate::{Ack, Error, Guid, Message, Post, Queue, Token, Update};

type Step<T> = Option<Result<T, Error>>;

pub(super) fn connected(engine: &mut Engine) -> Step<()> {
    engine.protocol.is_connected().then_some(Ok(()))
}

pub(super) fn completed(queue: Queue) -> impl FnMut(&mut Engine) -> Step<()> {
    move |engine| engine.protocol.take_completion(queue)
}

pub(super) fn posted(queue: Queue, post: Post<'_>) -> impl FnMut(&mut Engine) -> Step<Token> {
    move |engine| Some(engine.protocol.post(queue, post)).filter(|result| !matches!(result, Err(Error::Full)))
}

pub(super) fn acknowledged(token: Token) -> impl FnMut(&mut Engine) -> Step<Guid> {
    move |engine| engine.protocol.take_ack(token).map(Ack::result)
}

pub(super) fn all_acknowledged(engine: &mut Engine) -> Step<()> {
    match engine.protocol.take_failed_ack() {
        Some(ack) => Some(Err(Error::PostFailed(ack))),
        None => (engine.protocol.unacked() == 0 && engine.is_flushed()).then_some(Ok(())),
    }
}

pub(super) fn flushed(engine: &mut Engine) -> Step<()> {
    engine.is_flushed().then(|| engine.check_alive())
}

pub(super) fn received(engine: &mut Engine) -> Step<Message> {
    engine.protocol.next_message().or_else(|| nothing_to_wait_for(engine).map(Err))
}

pub(super) fn received_update(engine: &mut Engine) -> Step<Update> {
    engine.protocol.next_update().or_else(|| nothing_to_wait_for(engine).map(Err))
}

/// Without this, a consumer whose only queue has ended or could not be reopened would wait for ever.
fn nothing_to_wait_for(engine: &Engine) -> Option<Error> {
    if !engine.protocol.have_readers_ended() || engine.check_alive().is_err() {
        return None;
    }
    Some(if engine.protocol.has_readers() { Error::Ended } else { Error::Invalid("no queue is open for reading") })
}

pub(super) fn anything_to_take(engine: &mut Engine) -> Step<()> {
    engine.protocol.has_anything_to_take().then_some(Ok(()))
}

/// A failed post whose ACK was never taken is reported ahead of any other error, since this is the last chance.
pub(super) fn stopped(engine: &mut Engine) -> Step<()> {
    let outcome = engine.protocol.outcome()?.clone();
    Some(engine.protocol.take_failed_ack().map_or(outcome, |ack| Err(Error::PostFailed(ack))))
}
