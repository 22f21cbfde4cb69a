//! Runs a test a second time, with its clients on shared memory in place of TCP.

use std::cell::Cell;

thread_local! {
    static IS_OVER_IPC: Cell<bool> = const { Cell::new(false) };
}

/// Runs a test in which every [`Setup`](crate::Setup) is [over shared memory](crate::Setup::over_ipc).
pub fn run_over_ipc(test: fn()) {
    IS_OVER_IPC.set(true);
    test();
    IS_OVER_IPC.set(false);
}

pub(crate) fn is_over_ipc() -> bool {
    IS_OVER_IPC.get()
}

/// Adds a module `over_ipc` with a twin of each named test, which calls it through [`run_over_ipc`].
#[macro_export]
macro_rules! repeat_over_ipc {
    ($($test:ident),+ $(,)?) => {
        mod over_ipc {
            $(#[test]
            fn $test() {
                $crate::run_over_ipc(super::$test);
            })+
        }
    };
}
