//! The generator and its reports, against a model of a broker. The `tickspool` package tests them against a real one.

mod generator;
mod model;
mod report;
