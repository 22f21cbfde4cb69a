//! The rules of the queue model, each shown on a dispatcher under a fake clock.
