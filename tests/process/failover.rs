//! Our client leaves a node that cannot serve it.
