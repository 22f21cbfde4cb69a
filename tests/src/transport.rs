//! Runs a test a second time, with its clients on shared memory or TLS in place of plain TCP.

use std::cell::Cell;

thread_local! {
    static CURRENT: Cell<Transport> = const { Cell::new(Transport::Tcp) };
}

/// How the harness's clients connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Plain TCP, which is the default.
    Tcp,
    /// As with [`Setup::over_ipc`](crate::Setup::over_ipc).
    Ipc,
    /// As with [`Setup::over_tls`](crate::Setup::over_tls).
    Tls,
}

impl Transport {
    /// Runs a test in which every [`Setup`](crate::Setup) has this transport.
    pub fn run(self, test: fn()) {
        CURRENT.set(self);
        test();
        CURRENT.set(Self::Tcp);
    }

    pub(crate) fn current() -> Self {
        CURRENT.get()
    }
}

/// Adds a module `over_ipc` with a twin of each named test, whose clients use shared memory.
#[macro_export]
macro_rules! repeat_over_ipc {
    ($($test:ident),+ $(,)?) => {
        $crate::repeat_over!(Ipc, over_ipc, $($test),+);
    };
}

/// Adds a module `over_tls` with a twin of each named test, whose clients use TLS.
#[macro_export]
macro_rules! repeat_over_tls {
    ($($test:ident),+ $(,)?) => {
        $crate::repeat_over!(Tls, over_tls, $($test),+);
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! repeat_over {
    ($transport:ident, $module:ident, $($test:ident),+) => {
        mod $module {
            $(#[test]
            fn $test() {
                $crate::Transport::$transport.run(super::$test);
            })+
        }
    };
}
