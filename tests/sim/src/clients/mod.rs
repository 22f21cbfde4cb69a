//! The applications: producers and consumers, each with a real client of its own.

mod consumer;
mod driver;
mod feed;
mod keyed;
#[cfg(test)]
mod modes;
mod named;
mod operator;
mod producer;
mod user;

pub(crate) use consumer::Consumer;
pub(crate) use feed::FeedClients;
#[cfg(test)]
pub(crate) use keyed::Habits;
pub(crate) use keyed::KeyedClients;
pub(crate) use named::NamedProducer;
pub(crate) use operator::Operator;
pub(crate) use producer::Producer;
