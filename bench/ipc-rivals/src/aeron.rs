//! Aeron IPC: an embedded media driver, and an exclusive publication each way, with terms that are touched in advance.

use std::ffi::{CStr, CString};
use std::time::Duration;

use anyhow::Result;
use rusteron_client::{Aeron, AeronContext, AeronExclusivePublication, AeronSubscription, Handlers};
use rusteron_media_driver::testing::EmbeddedDriver;

use crate::ping_pong::{self, Payload, Plan, Port, Streams};

const CHANNEL: &CStr = c"aeron:ipc?term-length=1m";
const SETUP_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) fn measure(plan: &Plan) -> Result<Vec<u32>> {
    let driver = EmbeddedDriver::launch_with(|context| context.set_term_buffer_sparse_file(false).map(drop))?;
    let directory = CString::new(driver.dir())?;
    ping_pong::measure(plan, |streams| AeronPort::open(&directory, streams))
}

struct AeronPort {
    publication: AeronExclusivePublication,
    subscription: AeronSubscription,
    _client: Aeron,
    _context: AeronContext,
}

impl AeronPort {
    fn open(directory: &CStr, Streams { outbound, inbound }: Streams) -> Result<Self> {
        let context = AeronContext::new()?;
        context.set_dir(directory)?;
        context.set_pre_touch_mapped_memory(true)?;
        let client = Aeron::new(&context)?;
        client.start()?;
        let subscription = client
            .async_add_subscription(CHANNEL, inbound.into(), Handlers::NONE, Handlers::NONE)?
            .poll_blocking(SETUP_TIMEOUT)?;
        let publication =
            client.async_add_exclusive_publication(CHANNEL, outbound.into())?.poll_blocking(SETUP_TIMEOUT)?;
        Ok(Self { publication, subscription, _client: client, _context: context })
    }
}

impl Port for AeronPort {
    #[inline]
    fn send(&mut self, payload: &Payload) -> Result<bool> {
        match self.publication.offer(payload) {
            Ok(_) => Ok(true),
            Err(error) if error.is_retryable() => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    #[inline]
    fn receive(&mut self, payload: &mut Payload) -> Result<bool> {
        Ok(self.subscription.poll_fn(|fragment, _| payload.copy_from_slice(fragment), 1)? > 0)
    }
}
