//! One queue id of a client's: the opens that add up under it, and the checks of its requests.

use std::sync::Arc;

use tickspool_core::{
    ClientRequest, Declaration, Expression, PartitionId, Profile, Reader, Roles, Subscription, Usage, covers,
};
use tickspool_wire::admin::Rights;
use tickspool_wire::control::{
    Body, ConsumerInfo, DEFAULT_APP_ID, ExpressionVersion, NO_PRIORITY, QueueHandleParameters, QueueStreamParameters,
    Status, StatusCategory, StreamParameters,
};
use tickspool_wire::{Uri, is_valid_app_id};

/// BlazingMQ keeps the queue ids from here up for itself.
const RESERVED_QUEUE_IDS: u32 = u32::MAX - 9;
const READERS_MAX: usize = 1024;
const SUBSCRIPTIONS_MAX: usize = 1024;
const APP_ID_BYTES_MAX: usize = 256;

#[derive(Default)]
pub(super) struct Handle {
    /// Known from when the catalog answers until the last role is given up.
    queue: Option<(Uri, Arc<Declaration>)>,
    writers: u32,
    /// Each with the number of opens that stand for it.
    readers: Vec<(Reader, u32)>,
}

fn invalid(code: i32, message: impl Into<String>) -> Status {
    Status::new(StatusCategory::InvalidArgument, code, message)
}

fn unknown(message: impl Into<String>) -> Status {
    Status::new(StatusCategory::Unknown, 0, message)
}

fn reader_of(parameters: &QueueHandleParameters) -> Reader {
    let info = parameters.sub_id_info.clone().unwrap_or_default();
    Reader {
        sub_id: info.sub_id,
        app: info.app_id,
        is_exclusive: parameters.flags & QueueHandleParameters::EXCLUSIVE != 0,
        key_claim: None,
        values_held: Default::default(),
        feed: parameters.feed.as_ref().map(Into::into),
    }
}

impl Handle {
    pub(super) fn partition(&self) -> Option<PartitionId> {
        self.queue.as_ref().map(|(_, declaration)| declaration.address.partition)
    }

    pub(super) fn has_roles(&self) -> bool {
        self.writers > 0 || !self.readers.is_empty()
    }

    pub(super) fn is_writer(&self) -> bool {
        self.writers > 0
    }

    pub(super) fn uri(&self) -> Option<&Uri> {
        self.queue.as_ref().map(|(uri, _)| uri)
    }

    pub(super) fn set_queue(&mut self, queue: Option<(Uri, Arc<Declaration>)>) {
        self.queue = queue;
    }

    /// Checks one of the client's requests, and returns what to ask of which partition for it.
    pub(super) fn translate(
        &mut self,
        request: &Body,
        number: u32,
        profile: Profile,
        rights: &Rights,
    ) -> Result<(PartitionId, ClientRequest), Status> {
        let configure = |(sub_id, subscriptions)| ClientRequest::Configure { handle: number, sub_id, subscriptions };
        let request = match request {
            Body::OpenQueue(open) => {
                let (uri, mut roles) = self.check_open(&open.handle_parameters)?;
                if let Some(reader) = &mut roles.reader {
                    reader.is_exclusive &= profile.features.exclusive;
                    reader.feed = reader.feed.filter(|_| profile.features.feed);
                }
                // Programs that use a stock SDK may rely on opening an app before it is listed, as BlazingMQ allows.
                roles.needs_listed_app = profile.features.cause;
                if !profile.features.resume {
                    (roles.producer, roles.keeps_queue) = (None, false);
                }
                check_rights(rights, open.handle_parameters.flags, uri.domain())?;
                let Some((_, declaration)) = &self.queue else {
                    return Ok((PartitionId::CATALOG, ClientRequest::Resolve { handle: number, uri: Box::new(uri) }));
                };
                // The name in the URI may be an alias.
                check_rights(rights, open.handle_parameters.flags, &declaration.domain.name)?;
                ClientRequest::Open {
                    handle: number,
                    declaration: Arc::clone(declaration),
                    profile,
                    roles: Box::new(roles),
                }
            }
            Body::ConfigureStream(request) => configure(self.check_stream(&request.stream_parameters)?),
            Body::ConfigureQueueStream(request) => configure(self.check_queue_stream(&request.stream_parameters)?),
            Body::CloseQueue(close) => {
                ClientRequest::Close { handle: number, roles: Box::new(self.count_close(&close.handle_parameters)?) }
            }
            _ => unreachable!("only queue requests are kept"),
        };
        Ok((self.partition().ok_or_else(|| unknown("that queue id is not open"))?, request))
    }

    /// Checks the roles that it has and those in `flags`, under both the domain's name and the alias that was used.
    pub(super) fn check_rights(&self, mut flags: u64, rights: &Rights) -> Result<(), Status> {
        let Some((uri, declaration)) = &self.queue else { return Ok(()) };
        flags |= if self.writers > 0 { QueueHandleParameters::WRITE } else { 0 };
        flags |= if self.readers.is_empty() { 0 } else { QueueHandleParameters::READ };
        check_rights(rights, flags, uri.domain()).and(check_rights(rights, flags, &declaration.domain.name))
    }

    /// Checks an open, and returns its URI and those of its roles that are new.
    fn check_open(&self, parameters: &QueueHandleParameters) -> Result<(Uri, Roles), Status> {
        let &QueueHandleParameters { flags, read_count, write_count, admin_count, queue_id, .. } = parameters;
        let uri =
            Uri::parse(&parameters.uri).map_err(|error| Status::new(StatusCategory::Refused, 0, error.to_string()))?;
        let (reads, writes) = (flags & QueueHandleParameters::READ != 0, flags & QueueHandleParameters::WRITE != 0);
        if flags & QueueHandleParameters::ADMIN != 0 {
            return Err(invalid(-1, "a queue cannot be opened with the ADMIN flag"));
        }
        if (read_count.signum(), write_count.signum(), admin_count) != (reads.into(), writes.into(), 0)
            || !(reads || writes)
        {
            return Err(invalid(0, "open for reading, writing or both, with a count for each flag and no other"));
        }
        if queue_id >= RESERVED_QUEUE_IDS {
            return Err(invalid(0, format!("queue ids from {RESERVED_QUEUE_IDS} up are reserved")));
        }
        if writes && parameters.sub_id_info.as_ref().is_some_and(|info| info.app_id != DEFAULT_APP_ID) {
            return Err(invalid(0, "a writer posts to the queue and not to an app; remove ?id="));
        }
        if let Some((known, _)) = self.queue.as_ref().filter(|(known, _)| known.canonical() != uri.canonical()) {
            return Err(invalid(-1, format!("queue id {queue_id} already stands for {}", known.canonical())));
        }
        let reader = if reads { self.check_reader(reader_of(parameters))? } else { None };
        let (producer, keeps_queue) =
            (parameters.producer.filter(|_| writes), flags & QueueHandleParameters::KEEP != 0);
        Ok((uri, Roles { writer: writes && self.writers == 0, reader, producer, keeps_queue, ..Roles::default() }))
    }

    /// Returns the reader if it is new.
    fn check_reader(&self, reader: Reader) -> Result<Option<Reader>, Status> {
        if !is_valid_app_id(&reader.app) || reader.app.len() > APP_ID_BYTES_MAX {
            return Err(invalid(0, format!("an app id is 1 to {APP_ID_BYTES_MAX} letters, digits, `-`, `.` and `_`")));
        }
        match self.readers.iter().find(|(known, _)| known.sub_id == reader.sub_id || known.app == reader.app) {
            Some((known, _)) if known.feed.or(reader.feed).is_some() => {
                Err(invalid(-1, "that reader is open already; a feed is read under a queue id of its own"))
            }
            Some((known, _)) if known.sub_id == reader.sub_id && known.app == reader.app => Ok(None),
            Some((known, _)) => {
                Err(invalid(-1, format!("the app {:?} is open with sub id {}", known.app, known.sub_id)))
            }
            None if self.readers.len() >= READERS_MAX => {
                Err(invalid(-1, format!("the limit is {READERS_MAX} apps a queue")))
            }
            None => Ok(Some(reader)),
        }
    }

    /// Counts an open that the partition has accepted.
    pub(super) fn count_open(&mut self, parameters: &QueueHandleParameters) {
        self.writers = self.writers.saturating_add(parameters.write_count as u32);
        let (reader, count) = (reader_of(parameters), parameters.read_count as u32);
        match self.readers.iter_mut().find(|(known, _)| known.sub_id == reader.sub_id) {
            Some((_, total)) => *total = total.saturating_add(count),
            None if count > 0 => self.readers.push((reader, count)),
            None => {}
        }
    }

    /// Counts a close, and returns the roles that it ends.
    fn count_close(&mut self, parameters: &QueueHandleParameters) -> Result<Roles, Status> {
        let counts = u32::try_from(parameters.read_count).ok().zip(u32::try_from(parameters.write_count).ok());
        let (reads, writes) = counts.filter(|&counts| counts != (0, 0)).ok_or(invalid(0, "a close needs a count"))?;
        let sub_id = reader_of(parameters).sub_id;
        let reader = self.readers.iter().position(|(known, _)| known.sub_id == sub_id).filter(|_| reads > 0);
        if reader.is_none() && (writes == 0 || self.writers == 0) {
            return Err(unknown(format!("queue id {} is not open in that way", parameters.queue_id)));
        }
        let mut ended = Roles { writer: (1..=writes).contains(&self.writers), ..Roles::default() };
        self.writers = self.writers.saturating_sub(writes);
        match reader {
            Some(position) if self.readers[position].1 > reads => self.readers[position].1 -= reads,
            Some(position) => ended.reader = Some(self.readers.remove(position).0),
            None => {}
        }
        Ok(ended)
    }

    /// Checks a configure request, and returns the reader's sub id and its subscriptions.
    fn check_stream(&self, stream: &StreamParameters) -> Result<(u32, Vec<Subscription>), Status> {
        let sub_id = self.sub_id_of(&stream.app_id)?;
        if stream.subscriptions.len() > SUBSCRIPTIONS_MAX {
            return Err(invalid(-1, format!("the limit is {SUBSCRIPTIONS_MAX} subscriptions a consumer")));
        }
        let mut subscriptions = Vec::new();
        for requested in &stream.subscriptions {
            let expression = match requested.expression.version {
                ExpressionVersion::Undefined => Expression::default(),
                ExpressionVersion::Version1 => {
                    let refuse = |cause: String| invalid(-1, format!("subscription {}: {cause}", requested.id));
                    let text =
                        str::from_utf8(&requested.expression.text.0).map_err(|error| refuse(error.to_string()))?;
                    Expression::compile(text).map_err(|error| refuse(error.to_string()))?
                }
            };
            subscriptions.extend(subscription(requested.id, expression, &requested.consumers)?);
        }
        Ok((sub_id, subscriptions))
    }

    /// The same for the older request, which stands for one subscription to everything.
    fn check_queue_stream(&self, stream: &QueueStreamParameters) -> Result<(u32, Vec<Subscription>), Status> {
        let sub_id = self.sub_id_of(stream.sub_id_info.as_ref().map_or(DEFAULT_APP_ID, |info| &info.app_id))?;
        let consumer = ConsumerInfo {
            max_unconfirmed_messages: stream.max_unconfirmed_messages,
            max_unconfirmed_bytes: stream.max_unconfirmed_bytes,
            consumer_priority: stream.consumer_priority,
            consumer_priority_count: stream.consumer_priority_count,
        };
        Ok((sub_id, Vec::from_iter(subscription(sub_id, Expression::default(), &[consumer])?)))
    }

    fn sub_id_of(&self, app: &str) -> Result<u32, Status> {
        let reader = self.readers.iter().find(|(known, _)| known.app == app);
        reader.map(|(reader, _)| reader.sub_id).ok_or_else(|| unknown("that queue id and app are not open for reading"))
    }
}

/// The subscription that the highest of `consumers` asks for, if any has a priority.
fn subscription(id: u32, expression: Expression, consumers: &[ConsumerInfo]) -> Result<Option<Subscription>, Status> {
    for consumer in consumers {
        if consumer.consumer_priority_count.signum() != i32::from(consumer.consumer_priority != NO_PRIORITY) {
            return Err(Status::new(
                StatusCategory::Unknown,
                -1,
                "a priority needs a count above 0, and only a priority",
            ));
        }
        if consumer.max_unconfirmed_messages < 0 || consumer.max_unconfirmed_bytes < 0 {
            return Err(invalid(-1, "a window cannot be negative"));
        }
    }
    let top = consumers.iter().max_by_key(|it| it.consumer_priority).filter(|it| it.consumer_priority != NO_PRIORITY);
    Ok(top.map(|top| {
        let window = Usage { messages: top.max_unconfirmed_messages as u64, bytes: top.max_unconfirmed_bytes as u64 };
        Subscription { id, expression, priority: top.consumer_priority, window }
    }))
}

fn check_rights(rights: &Rights, flags: u64, domain: &str) -> Result<(), Status> {
    for (flag, name, patterns) in
        [(QueueHandleParameters::READ, "read", &rights.read), (QueueHandleParameters::WRITE, "write", &rights.write)]
    {
        if flags & flag != 0 && !covers(patterns, domain) {
            let text = format!("this client has no {name} right for {domain}; authenticate as a user who has");
            return Err(Status::new(StatusCategory::Refused, -1, text));
        }
    }
    Ok(())
}
