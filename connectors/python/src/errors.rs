//! Turns the client's errors into the package's exceptions.

use pyo3::prelude::*;
use tickspool_client::Error;

pyo3::import_exception!(tickspool._errors, ClosedError);
pyo3::import_exception!(tickspool._errors, ConnectError);
pyo3::import_exception!(tickspool._errors, DataError);
pyo3::import_exception!(tickspool._errors, InvalidError);
pyo3::import_exception!(tickspool._errors, LogError);
pyo3::import_exception!(tickspool._errors, PostError);
pyo3::import_exception!(tickspool._errors, PropertyTypeError);
pyo3::import_exception!(tickspool._errors, RefusedError);
pyo3::import_exception!(tickspool._errors, Timeout);

/// An exception, which `?` makes of the client's errors too.
pub(crate) struct Raised {
    exception: PyErr,
    /// Its text, where that is known without the GIL.
    text: Option<String>,
}

pub(crate) type Result<T> = std::result::Result<T, Raised>;

impl Raised {
    pub(crate) fn new<Exception: pyo3::PyTypeInfo>(text: impl Into<String>) -> Self {
        let text = text.into();
        Self { exception: PyErr::new::<Exception, _>(text.clone()), text: Some(text) }
    }

    /// For a thread of an Arrow library, which must not wait for the GIL. What Python raises there is an interruption.
    pub(crate) fn describe(self) -> String {
        self.text.unwrap_or_else(|| "interrupted".into())
    }
}

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        let text = error.to_string();
        match error {
            Error::PostFailed(ack) => PostError::new_err((text, ack.guid.0.to_vec(), ack.is_in_doubt())).into(),
            Error::Connect(_) | Error::ConnectionLost(_) | Error::NotConnected | Error::System(_) => {
                Self::new::<ConnectError>(text)
            }
            Error::Refused { .. } | Error::Unsupported(_) | Error::NoReceipts(_) | Error::Unsuitable { .. } => {
                Self::new::<RefusedError>(text)
            }
            Error::Unreadable { .. } | Error::NotKept { .. } | Error::UnknownPosition { .. } => {
                Self::new::<DataError>(text)
            }
            Error::Log { .. } => Self::new::<LogError>(text),
            Error::Timeout | Error::Full => Self::new::<Timeout>(text),
            Error::Stopped | Error::NotOpen => Self::new::<ClosedError>(text),
            _ => Self::new::<InvalidError>(text),
        }
    }
}

impl From<PyErr> for Raised {
    fn from(exception: PyErr) -> Self {
        Self { exception, text: None }
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        raised.exception
    }
}
