//! What each path answers. All of these wait for the node thread.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use hyper::StatusCode;
use hyper::header::HeaderValue;
use tickspool_core::Code;
use tickspool_wire::admin::{Answer, Command, ShardSample};

use super::guard::{Guard, Link, Refusal};
use crate::metrics::{self, CertificateExpiry, QueueSelection};
use crate::runtime::handle::NodeHandle;
use crate::runtime::tls::{Settings, SettingsInForce};

pub(in crate::runtime) struct Pages {
    node: NodeHandle,
    shard_count: usize,
    tls: Option<SettingsInForce>,
    /// Without one, anyone may read the metrics.
    guard: Option<Guard>,
    selection: Mutex<QueueSelection>,
    started: Instant,
}

impl Pages {
    pub(in crate::runtime) fn new(
        node: NodeHandle,
        shard_count: usize,
        tls: Option<SettingsInForce>,
        guard: Option<Guard>,
        queues_max: usize,
    ) -> Self {
        let selection = Mutex::new(QueueSelection::new(queues_max));
        Self { node, shard_count, tls, guard, selection, started: Instant::now() }
    }

    pub(super) fn tls(&self) -> Option<Arc<Settings>> {
        self.tls.as_ref().map(SettingsInForce::get)
    }

    pub(super) fn note_failed_handshake(&self, text: String) {
        self.node.tell(|node| node.warn(Code::TlsHandshakeFailed, text));
    }

    pub(super) fn metrics(&self, link: Link, authorization: Option<HeaderValue>) -> Result<String, Refusal> {
        if let Some(guard) = &self.guard {
            guard.check(link, authorization.as_ref(), &self.node.ask(|node| node.users()).map_err(unavailable)?)?;
        }
        let (samples, tls) = (self.samples()?, self.tls());
        let certificates = Vec::from_iter(tls.iter().flat_map(|tls| &tls.validities).map(|it| CertificateExpiry {
            file: it.file.to_string_lossy().into_owned(),
            subject: it.subject.clone(),
            serial: it.serial.clone(),
            not_after: it.not_after,
        }));
        let run = |command| self.node.run(command).map_err(unavailable);
        match (run(Command::ClusterStatus)?, run(Command::ListOwnQueues)?) {
            (Answer::Cluster(status), Answer::Queues(queues)) => {
                let shown = self.selection.lock().expect("no scrape panics").choose(&queues, self.started.elapsed());
                Ok(metrics::page(&status, &samples, self.shard_count - samples.len(), &queues, &shown, certificates))
            }
            other => unreachable!("the node has answered {other:?}"),
        }
    }

    pub(super) fn liveness(&self) -> Result<String, Refusal> {
        match self.shard_count - self.samples()?.len() {
            0 => Ok("ok\n".to_owned()),
            silent => Err(unavailable(format!("{silent} shards do not answer"))),
        }
    }

    pub(super) fn readiness(&self) -> Result<String, Refusal> {
        self.node.ask(|node| node.readiness()).map_err(unavailable)?.map_err(unavailable).map(|()| "ok\n".to_owned())
    }

    /// The samples of the shards that answer in time.
    fn samples(&self) -> Result<Vec<ShardSample>, Refusal> {
        let answer = self.node.run(Command::ShowShards).map_err(unavailable)?;
        Ok(if let Answer::Shards(samples) = answer { samples } else { Vec::new() })
    }
}

pub(super) fn unavailable(reason: impl ToString) -> Refusal {
    (StatusCode::SERVICE_UNAVAILABLE, reason.to_string())
}
