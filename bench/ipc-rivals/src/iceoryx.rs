//! iceoryx2: a publish-subscribe service each way, with its default settings.

use anyhow::Result;
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::{Config, Node, NodeBuilder, Path, SemanticString, SignalHandlingMode, ipc};

use crate::ping_pong::{self, Payload, Plan, Port, Streams};

pub(crate) fn measure(plan: &Plan) -> Result<Vec<u32>> {
    // With a folder and names of its own, it meets no other user of iceoryx2 on this machine.
    let (folder, mut config) = (tempfile::tempdir()?, Config::default());
    config.global.set_root_path(&Path::new(folder.path().as_os_str().as_encoded_bytes())?);
    ping_pong::measure(plan, |streams| IceoryxPort::open(&config, streams))
}

struct IceoryxPort {
    publisher: Publisher<ipc::Service, Payload, ()>,
    subscriber: Subscriber<ipc::Service, Payload, ()>,
    _node: Node<ipc::Service>,
}

impl IceoryxPort {
    fn open(config: &Config, Streams { outbound, inbound }: Streams) -> Result<Self> {
        let builder = NodeBuilder::new().config(config).signal_handling_mode(SignalHandlingMode::Disabled);
        let node = builder.create::<ipc::Service>()?;
        let service = |stream| {
            let name = format!("ping-pong-{}-{stream}", std::process::id()).as_str().try_into()?;
            anyhow::Ok(node.service_builder(&name).publish_subscribe::<Payload>().open_or_create()?)
        };
        let publisher = service(outbound)?.publisher_builder().create()?;
        let subscriber = service(inbound)?.subscriber_builder().create()?;
        Ok(Self { publisher, subscriber, _node: node })
    }
}

impl Port for IceoryxPort {
    #[inline]
    fn send(&mut self, payload: &Payload) -> Result<bool> {
        Ok(self.publisher.send_copy(*payload)? > 0)
    }

    #[inline]
    fn receive(&mut self, payload: &mut Payload) -> Result<bool> {
        Ok(self.subscriber.receive()?.map(|sample| *payload = *sample).is_some())
    }
}
