//! Things that an operator should hear of. A shard hands them on, and another thread logs them.

/// How much attention a notice needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// Part of normal service, or the end of an alarm.
    Info,
    /// A client or a file is at fault, and service goes on.
    Warning,
    /// Someone should act.
    Alarm,
}

/// One line for the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    /// How much attention it needs.
    pub severity: Severity,
    /// A stable name to search and alert on, such as `QUEUE_STUCK`.
    pub code: &'static str,
    /// What happened. Text from clients is quoted and escaped.
    pub text: String,
}

impl Notice {
    /// A notice of [`Severity::Info`].
    pub fn info(code: &'static str, text: String) -> Self {
        Self { severity: Severity::Info, code, text }
    }

    /// A notice of [`Severity::Warning`].
    pub fn warning(code: &'static str, text: String) -> Self {
        Self { severity: Severity::Warning, code, text }
    }

    /// A notice of [`Severity::Alarm`].
    pub fn alarm(code: &'static str, text: String) -> Self {
        Self { severity: Severity::Alarm, code, text }
    }
}
