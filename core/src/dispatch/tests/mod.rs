//! A dispatcher under a fake clock, with a log whose durability the test decides.

mod durability;
mod feeds;
mod history;
mod idle;
mod keyed;
mod model;
mod pace;
mod receipts;
mod redelivery;
mod redrive;
mod rig;
