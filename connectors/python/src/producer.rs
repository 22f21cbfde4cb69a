//! Posting.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping};
use smallvec::SmallVec;
use tickspool_client::{Compression, Error, Post, Queue};

use crate::call::Call;
use crate::config::Settings;
use crate::errors::{InvalidError, PropertyTypeError, Result};
use crate::process::Local;
use crate::values::{bytes_of, frozen, property_of};

#[pyclass(module = "tickspool._native", frozen)]
pub(crate) struct Producer(Local<Arc<Shared>>);

struct Shared {
    producer: tickspool_client::Producer,
    /// The queues that are open, by the URI that Python gave.
    queues: Mutex<HashMap<String, Queue>>,
}

impl Shared {
    fn queues(&self) -> MutexGuard<'_, HashMap<String, Queue>> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// After the broker has refused to open a queue again, the next post to it must ask anew.
    fn review<T>(&self, outcome: std::result::Result<T, Error>) -> Result<T> {
        if let Err(Error::NotOpen) = outcome {
            self.queues().clear();
        }
        Ok(outcome?)
    }
}

#[pymethods]
impl Producer {
    #[staticmethod]
    fn connect(settings: &Settings) -> Call {
        let config = settings.config.clone();
        Call::new(async move {
            let producer = tickspool_client::Producer::connect(config).await?;
            Ok(Self(Local::new(Arc::new(Shared { producer, queues: Mutex::default() }))))
        })
    }

    /// Posts if that needs no wait. Otherwise it gives a call that posts, or that only opens the queue and gives `None`.
    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    #[pyo3(signature = (uri, payload, *, properties=None, key=None, number=None, compression=None, delete=false))]
    fn post(
        &self,
        uri: &str,
        payload: Bound<'_, PyAny>,
        properties: Option<Bound<'_, PyAny>>,
        key: Option<Bound<'_, PyAny>>,
        number: Option<Bound<'_, PyAny>>,
        compression: Option<&str>,
        delete: bool,
    ) -> Result<Attempt> {
        let (shared, payload, pairs) = (self.0.get()?, frozen(payload)?, pairs_of(properties)?);
        let properties = pairs.iter().map(|(name, value)| property_of(name, value));
        let properties = properties.collect::<PyResult<SmallVec<[_; 8]>>>()?;
        let mut post = Post::new(bytes_of("a payload", &payload)?).properties(&properties);
        post = match (key, number) {
            (Some(_), Some(_)) => return Err(InvalidError::new_err("give a key or a number, not both").into()),
            (Some(key), None) => post.key(bytes_of("a key", &frozen(key)?)?),
            (None, Some(number)) => post.number(number.extract().map_err(|_| {
                InvalidError::new_err(format!("a post's number must be a whole number from 0, not {number}"))
            })?),
            (None, None) => post,
        };
        post = match compression {
            None => post,
            Some("lz4") => post.compression(Compression::Lz4),
            Some("zlib") => post.compression(Compression::Zlib),
            Some(other) => {
                return Err(InvalidError::new_err(format!("compression is lz4 or zlib, not {other:?}")).into());
            }
        };
        let Some(queue) = shared.queues().get(uri).copied() else {
            return Ok(Attempt::Wait(open(Arc::clone(shared), uri.to_owned())));
        };
        let (post, shared) = (if delete { post.delete() } else { post }, Arc::clone(shared));
        match shared.producer.try_post(queue, post) {
            Err(Error::Full) => {
                let posting = shared.producer.post_owned(queue, post);
                Ok(Attempt::Wait(Call::new(async move { Ok(PendingAck(Local::new((posting.await?, shared)))) })))
            }
            posted => Ok(Attempt::Posted(PendingAck(Local::new((posted?, shared))))),
        }
    }

    /// Raises in a child of the process that made it.
    fn check(&self) -> Result<()> {
        self.0.get().map(drop)
    }

    fn flush(&self) -> Result<Call> {
        let shared = Arc::clone(self.0.get()?);
        Ok(Call::unit(async move { shared.review(shared.producer.wait_for_acks().await) }))
    }

    fn close(&self) -> Result<Call> {
        let shared = Arc::clone(self.0.get()?);
        Ok(Call::unit(async move { Ok(shared.producer.close().await?) }))
    }
}

#[derive(IntoPyObject)]
enum Attempt {
    Posted(PendingAck),
    Wait(Call),
}

fn open(shared: Arc<Shared>, uri: String) -> Call {
    Call::unit(async move {
        let queue = shared.producer.open(&uri).await?;
        shared.queues().insert(uri, queue);
        Ok(())
    })
}

type Pairs<'py> = SmallVec<[(Bound<'py, PyAny>, Bound<'py, PyAny>); 8]>;

fn pairs_of(properties: Option<Bound<'_, PyAny>>) -> PyResult<Pairs<'_>> {
    let Some(properties) = properties else { return Ok(Pairs::new()) };
    let pairs: Pairs<'_> = if let Ok(dict) = properties.cast::<PyDict>() {
        dict.iter().collect()
    } else if let Ok(mapping) = properties.cast::<PyMapping>() {
        mapping.items()?.iter().map(|item| item.extract()).collect::<PyResult<_>>()?
    } else {
        let kind = properties.get_type().name()?;
        return Err(PropertyTypeError::new_err(format!("properties must be a dict, not {kind}")));
    };
    pairs.into_iter().map(|(name, value)| Ok((name, frozen(value)?))).collect()
}

#[pyclass(module = "tickspool._native", frozen)]
pub(crate) struct PendingAck(Local<(tickspool_client::PendingAck, Arc<Shared>)>);

#[pymethods]
impl PendingAck {
    /// It gives the GUID, and whether the queue had the message already.
    fn wait(this: Py<Self>) -> Call {
        Call::new(std::future::poll_fn(move |cx| {
            let (pending, shared) = this.get().0.get()?;
            let ack = shared.review(std::task::ready!(pending.poll_result(cx)))?;
            std::task::Poll::Ready(Ok((ack.guid.0.to_vec(), ack.is_duplicate())))
        }))
    }
}
