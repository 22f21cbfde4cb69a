//! Says why a TLS connection has failed, in words that lead to the remedy. "It" is the other end.

use std::{fmt, io};

use rustls::{AlertDescription as Alert, CertificateError, Error, InvalidMessage};

/// Why a TLS connection has failed. It travels inside an [`io::Error`].
#[derive(Debug)]
pub struct Failure(pub Error);

impl Failure {
    /// The failure that an error holds, if it is one of TLS.
    pub fn of(error: &io::Error) -> Option<&Error> {
        error.get_ref()?.downcast_ref::<Self>().map(|failure| &failure.0)
    }
}

impl From<Failure> for io::Error {
    /// `InvalidData` is for a fault that this end has found, and not for one that the other has reported.
    fn from(failure: Failure) -> Self {
        let is_reported = matches!(failure.0, Error::AlertReceived(_));
        Self::new(if is_reported { io::ErrorKind::ConnectionAborted } else { io::ErrorKind::InvalidData }, failure)
    }
}

impl std::error::Error for Failure {}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Error::InvalidCertificate(fault) => describe_certificate(fault, out),
            Error::AlertReceived(alert) => describe_alert(*alert, out),
            Error::InvalidMessage(InvalidMessage::InvalidContentType | InvalidMessage::UnknownProtocolVersion) => {
                out.write_str("it does not speak TLS on this connection")
            }
            Error::DecryptError => out.write_str("a TLS record from it was altered on its way"),
            Error::PeerIncompatible(cause) => write!(out, "it lacks TLS 1.3, or has no cipher in common ({cause:?})"),
            other => write!(out, "TLS has failed: {}", other.to_string().escape_debug()),
        }
    }
}

fn describe_certificate(fault: &CertificateError, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    use CertificateError::*;
    match fault {
        Expired | ExpiredContext { .. } => out.write_str("its certificate, or one in its chain, has expired"),
        NotValidYet | NotValidYetContext { .. } => out.write_str("its certificate is not valid yet; check both clocks"),
        // A wrong signature is what another authority of the same name gives.
        UnknownIssuer | BadSignature => out.write_str(
            "its certificate is signed by an unknown authority; trust that one, or add the missing link to its chain",
        ),
        NotValidForNameContext { expected, presented } => write!(
            out,
            "its certificate has the wrong name: {:?} is not among its subjectAltName entries [{}]",
            expected.to_str(),
            presented.join(", ").replace('"', "").escape_debug()
        ),
        InvalidPurpose | InvalidPurposeContext { .. } => {
            out.write_str("the extendedKeyUsage of its certificate does not allow this use")
        }
        // The verifier's own errors have no type here to match on.
        Other(other) if other.to_string().contains("CaUsedAsEndEntity") => {
            out.write_str("its certificate is an authority's, with CA:TRUE; have that sign one for it")
        }
        Other(other) if other.to_string().contains("UnsupportedCertVersion") => {
            out.write_str("its certificate is of X.509 version 1; make one with extensions, such as subjectAltName")
        }
        other => write!(out, "its certificate cannot be used: {}", other.to_string().escape_debug()),
    }
}

fn describe_alert(alert: Alert, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    out.write_str(match alert {
        Alert::CertificateExpired => "it says that our certificate has expired, or is not valid yet",
        Alert::UnknownCA | Alert::DecryptError => "it says that our certificate is signed by an unknown authority",
        Alert::BadCertificate => "it refuses our certificate, most likely for a wrong name",
        Alert::UnsupportedCertificate => "it refuses our certificate for its type or its extendedKeyUsage",
        Alert::CertificateUnknown => "it cannot use our certificate, which must be of version 3 and not an authority's",
        Alert::CertificateRequired => "it requires a client certificate",
        Alert::ProtocolVersion => "it does not speak TLS 1.3",
        Alert::BadRecordMac => "it says that a TLS record was altered on its way there",
        other => return write!(out, "it has ended the connection with the TLS alert {other:?}"),
    })
}
