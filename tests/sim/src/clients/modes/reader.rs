//! A consumer in one of the modes, taken apart so that time passes between its steps.

use std::time::Duration;

use tickspool_client::modes::{Job, Mode, Source};
use tickspool_client::protocol::{Claims, Confirms, Due, Ledger, MicroBatches};
use tickspool_client::{Error, Message, Subscription};

use super::Step;
use crate::clients::driver::Driver;
use crate::env::{Env, MICROSECOND, NEVER};
use crate::member::Member;
use crate::plan::{Plan, pick, uri};

const BATCH_MESSAGES_MAX: usize = 6;

enum Logic {
    Claims(Claims),
    Confirms(Confirms),
    Ledger(Ledger),
    Batches(MicroBatches<Vec<u64>>),
}

pub(super) struct Reader {
    pub(super) driver: Driver,
    mode: Mode,
    logic: Logic,
    last_step: Option<Step>,
    next_step_at: u64,
    in_hand: Vec<Message>,
    draft: Vec<u8>,
    /// These two outlast a crash.
    log: Option<Vec<u8>>,
    pub(super) effects: Vec<u64>,
}

fn numbers(messages: &[Message]) -> impl Iterator<Item = u64> {
    messages.iter().map(|message| u64::from_le_bytes(message.payload().try_into().unwrap()))
}

impl Logic {
    fn start(mode: Mode, log: Option<&[u8]>, env: &mut Env) -> Self {
        let window = Subscription::all().max_unconfirmed_messages(pick(&mut env.rng, &[1, 10, 100]));
        let source = &Source::new(uri(0)).subscribe(window);
        // A batch may be longer than the time between checkpoints, so that these often hold an unfinished one.
        let mut interval = || Duration::from_millis(pick(&mut env.rng, &[3, 10, 40]));
        let job = Job::new("list").batch_interval(interval()).checkpoint_interval(interval()).batch_messages_max(25);
        let logic = match mode {
            Mode::AtMostOnce => Claims::new(source).map(Self::Claims),
            Mode::AtLeastOnce => Confirms::prompt(source).map(Self::Confirms),
            Mode::DuplicatesAllowed => Confirms::lazy(source, 8, interval()).map(Self::Confirms),
            Mode::ExactlyOnce => Ledger::new(source, "log", log).map(Self::Ledger),
            _ => MicroBatches::new(source, &job, "log", log).map(Self::Batches),
        };
        logic.unwrap()
    }
}

impl Reader {
    pub(super) fn new(mode: Mode, plan: &Plan, env: &mut Env) -> Self {
        let (driver, logic) = (Driver::new(plan.network, plan.members, env), Logic::start(mode, None, env));
        let (in_hand, draft, effects) = Default::default();
        Self { driver, mode, logic, last_step: None, next_step_at: NEVER, in_hand, draft, log: None, effects }
    }

    pub(super) fn crash(&mut self, env: &mut Env) {
        self.driver.restart(env);
        self.logic = Logic::start(self.mode, self.log.as_deref(), env);
        (self.last_step, self.next_step_at, self.in_hand) = (None, NEVER, Vec::new());
    }

    pub(super) fn is_settled(&mut self) -> bool {
        match &mut self.logic {
            Logic::Claims(claims) => !claims.is_claiming(),
            Logic::Confirms(_) => self.in_hand.is_empty(),
            Logic::Ledger(ledger) => ledger.is_settled() && ledger.total() == self.effects.len() as u64,
            Logic::Batches(batches) => batches.ledger().is_settled(),
        }
    }

    pub(super) fn due(&self) -> u64 {
        self.driver.due().min(self.next_step_at)
    }

    pub(super) fn step(&mut self, env: &mut Env, members: &mut [Member]) -> Option<Step> {
        self.driver.take_input(env, members);
        if self.last_step.is_some() && env.now < self.next_step_at {
            return None;
        }
        self.last_step = self.advance().unwrap();
        self.next_step_at = if self.last_step.is_some() { env.within(200 * MICROSECOND) } else { NEVER };
        self.last_step
    }

    fn advance(&mut self) -> Result<Option<Step>, Error> {
        let (protocol, in_hand) = (&mut self.driver.protocol, &mut self.in_hand);
        let step = match (self.last_step, &mut self.logic) {
            (Some(Step::Received), Logic::Ledger(_)) => Step::Processed,
            (Some(Step::Received), _) => {
                self.effects.extend(numbers(in_hand));
                Step::Processed
            }
            (Some(Step::Processed), Logic::Confirms(confirms)) => {
                in_hand.drain(..).for_each(|message| confirms.processed(protocol, &message));
                Step::Confirmed
            }
            (Some(Step::Processed), Logic::Ledger(ledger)) => {
                self.draft = ledger.record();
                Step::Recorded
            }
            (Some(Step::Recorded), logic) => {
                self.log = Some(std::mem::take(&mut self.draft));
                match logic {
                    Logic::Batches(batches) => self.effects.clone_from(batches.state()),
                    _ => self.effects.extend(numbers(in_hand)),
                }
                Step::Committed
            }
            (Some(Step::Committed), Logic::Ledger(ledger)) => {
                ledger.committed(protocol);
                Step::Confirmed
            }
            (Some(Step::Committed), Logic::Batches(batches)) => {
                batches.committed(protocol);
                Step::Confirmed
            }
            (Some(Step::Confirmed), _) => Step::ConfirmsSent,
            _ => return self.begin(),
        };
        Ok(Some(step))
    }

    fn begin(&mut self) -> Result<Option<Step>, Error> {
        let (protocol, in_hand) = (&mut self.driver.protocol, &mut self.in_hand);
        in_hand.clear();
        match &mut self.logic {
            Logic::Claims(claims) => {
                let was_claiming = claims.is_claiming();
                claims.take(protocol, BATCH_MESSAGES_MAX, in_hand)?;
                if claims.is_claiming() && !was_claiming {
                    return Ok(Some(Step::Claiming));
                }
            }
            Logic::Confirms(confirms) => in_hand.extend(confirms.next_message(protocol)?),
            Logic::Ledger(ledger) => {
                let messages = std::iter::from_fn(|| ledger.next_message(protocol).transpose());
                *in_hand = messages.take(BATCH_MESSAGES_MAX).collect::<Result<_, _>>()?;
            }
            Logic::Batches(batches) => match batches.poll(protocol)? {
                Some(Due::Batch) => {
                    batches.process(|state, batch| {
                        state.extend(numbers(batch.messages));
                        Ok::<_, Error>(())
                    })?;
                    return Ok(Some(Step::Processed));
                }
                Some(Due::Checkpoint) => {
                    self.draft = batches.checkpoint()?;
                    return Ok(Some(Step::Recorded));
                }
                None => {}
            },
        }
        Ok((!in_hand.is_empty()).then_some(Step::Received))
    }
}
