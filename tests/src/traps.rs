//! The things that crash, hang or mislead an official SDK when a broker sends them.
//!
//! Every raw session runs all that it sends and receives through here, so every test is a test of these too.

use std::collections::{BTreeMap, HashMap, HashSet};

use tickspool_wire::control::{Body, QueueHandleParameters, StatusCategory, SubQueueIdInfo};
use tickspool_wire::{Ack, AckStatus, Features, Guid, PropertyStyle, Push};

/// What an SDK would know of its session.
#[derive(Debug, Default)]
pub(crate) struct Traps {
    requests: HashMap<i32, Body>,
    writers: HashMap<u32, i32>,
    /// The open readers, by queue id and app.
    readers: BTreeMap<(u32, String), Reader>,
    awaited: HashMap<(u32, Guid), u32>,
    /// Queues that were posted to without being open for it, as no SDK would. A NACK is then in order.
    misused: HashSet<u32>,
    has_left: bool,
}

#[derive(Debug)]
struct Reader {
    sub_id: u32,
    subscriptions: Vec<u32>,
}

impl Traps {
    pub(crate) fn requested(&mut self, id: i32, request: &Body) {
        self.requests.insert(id, request.clone());
    }

    /// `key` is the GUID, or the correlation id in a GUID's place.
    pub(crate) fn posted(&mut self, queue_id: u32, key: Guid, wants_ack: bool) {
        *self.awaited.entry((queue_id, key)).or_default() += u32::from(wants_ack);
        if !self.is_writer(queue_id) {
            self.misused.insert(queue_id);
        }
    }

    pub(crate) fn heard(&self) {
        assert!(!self.has_left, "an event followed the answer to a disconnect");
    }

    pub(crate) fn answered(&mut self, id: i32, answer: &Body) {
        let request = self.requests.remove(&id).unwrap_or_else(|| panic!("nothing asked for {answer:?}"));
        match (request, answer) {
            (_, Body::Status(status)) => {
                use StatusCategory::{Canceled, NotConnected, NotSupported, Success};
                let is_reserved = matches!(status.category, Success | Canceled | NotConnected | NotSupported);
                assert!(!is_reserved, "SDKs take this category for a signal of their own: {status:?}");
                assert!(!status.message.is_empty(), "a refusal gives no reason");
            }
            (Body::OpenQueue(request), Body::OpenQueueResponse(response)) => {
                assert_eq!(response.original_request, request, "an open must be echoed");
                let handle = request.handle_parameters;
                *self.writers.entry(handle.queue_id).or_default() += handle.write_count;
                if handle.read_count > 0 {
                    let (key, sub_id) = reader_of(&handle);
                    self.readers.entry(key).or_insert(Reader { sub_id, subscriptions: Vec::new() });
                }
            }
            (Body::ConfigureStream(request), Body::ConfigureStreamResponse(response)) => {
                assert_eq!(response.request, request, "a configure must be echoed");
                let stream = request.stream_parameters;
                let reader = self.reader(request.queue_id, stream.app_id);
                reader.subscriptions = stream.subscriptions.iter().map(|subscription| subscription.id).collect();
            }
            (Body::ConfigureQueueStream(request), Body::ConfigureQueueStreamResponse(response)) => {
                assert_eq!(response.request, request, "a configure must be echoed");
                let SubQueueIdInfo { sub_id, app_id } = request.stream_parameters.sub_id_info.unwrap_or_default();
                self.reader(request.queue_id, app_id).subscriptions = vec![sub_id];
            }
            (Body::CloseQueue(request), Body::CloseQueueResponse(_)) => {
                let handle = request.handle_parameters;
                *self.writers.entry(handle.queue_id).or_default() -= handle.write_count;
                if handle.read_count > 0 {
                    self.readers.remove(&reader_of(&handle).0);
                }
            }
            (Body::Disconnect(_), Body::DisconnectResponse(_)) => self.has_left = true,
            (Body::AdminCommand(_), Body::AdminCommandResponse(_)) => {}
            (request, _) => panic!("{request:?} was answered with {answer:?}"),
        }
    }

    pub(crate) fn acked(&mut self, ack: &Ack, key: Guid) {
        let is_success = ack.status == AckStatus::Success;
        let is_excused = !is_success && self.misused.contains(&ack.queue_id);
        assert!(self.is_writer(ack.queue_id) || is_excused, "{ack:?} is for a queue that is not open for writing");
        let awaited = self.awaited.get_mut(&(ack.queue_id, key)).unwrap_or_else(|| panic!("{ack:?} matches no PUT"));
        assert!(*awaited > 0 || !is_success, "{ack:?} was not asked for, or came twice");
        *awaited = awaited.saturating_sub(1);
    }

    /// Returns the `subId` and the subscription's index for each copy that the PUSH stands for.
    pub(crate) fn pushed(&self, push: &Push<'_>, features: &Features) -> Vec<(u32, usize)> {
        push.validate().expect("a well-formed PUSH");
        assert!(push.format.is_readable_by(features), "this client cannot read {:?}", push.format);
        assert_eq!(push.stamp.is_some(), features.sequence, "extensions are for those who ask");
        if !features.sequence {
            let schema_id = u16::from_be_bytes([push.raw[28], push.raw[29]]);
            assert_eq!(schema_id, u16::from(push.format.style == PropertyStyle::New), "a schema id was passed on");
            let option_words = u32::from_be_bytes([0, push.raw[4], push.raw[5], push.raw[6]]) as usize;
            assert_eq!(push.raw[32] >> 2, 1, "SDKs expect their subscription ids in an option of type 1");
            assert_eq!(option_words, 1 + push.subscription_ids.clone().count(), "an SDK would meet an unknown option");
        }
        let copy = |id| {
            let mut readers = self.readers.iter().filter(|((queue_id, _), _)| *queue_id == push.queue_id);
            readers
                .find_map(|(_, reader)| Some((reader.sub_id, reader.subscriptions.iter().position(|&it| it == id)?)))
                .unwrap_or_else(|| {
                    panic!("a PUSH names subscription {id} of queue {}, which is not live", push.queue_id)
                })
        };
        push.subscription_ids.clone().map(copy).collect()
    }

    fn is_writer(&self, queue_id: u32) -> bool {
        self.writers.get(&queue_id).is_some_and(|&count| count > 0)
    }

    fn reader(&mut self, queue_id: u32, app: String) -> &mut Reader {
        self.readers.get_mut(&(queue_id, app)).expect("only an open reader can be configured")
    }
}

fn reader_of(handle: &QueueHandleParameters) -> ((u32, String), u32) {
    let SubQueueIdInfo { sub_id, app_id } = handle.sub_id_info.clone().unwrap_or_default();
    ((handle.queue_id, app_id), sub_id)
}
