//! An admin session: commands and their answers, as text.

use tickspool_core::{ClientRequest, PartitionId};
use tickspool_wire::control::{AdminCommandResponse, Body, Status};

use super::{Context, Phase, Session};

const HELP: &str = "\
HELP                          lists the commands
DOMAINS RECONFIGURE <domain>  reads the domain's file again, and applies it to every queue
";

/// Commands run one at a time.
#[derive(Default)]
pub(super) struct Admin {
    /// The id of the command in progress, and how many partitions have yet to answer it.
    running: Option<(i32, u16)>,
}

impl Admin {
    pub(super) fn is_busy(&self) -> bool {
        self.running.is_some()
    }
}

impl Session {
    pub(super) fn run_command(&mut self, id: i32, command: &str, context: &mut Context) {
        let is = |word: &str, keyword: &str| word.eq_ignore_ascii_case(keyword);
        let text = match *command.split_whitespace().take(4).collect::<Vec<_>>() {
            [help] if is(help, "HELP") => HELP.to_owned(),
            [domains, reconfigure, domain] if is(domains, "DOMAINS") && is(reconfigure, "RECONFIGURE") => {
                if !tickspool_wire::is_valid_domain(domain) {
                    return self.answer_command(id, "that is not the name of a domain".to_owned());
                }
                self.phase = Phase::Admin(Admin { running: Some((id, context.config.partition_count)) });
                return self.send(
                    PartitionId::CATALOG,
                    ClientRequest::Reconfigure { domain: domain.to_owned() },
                    context,
                );
            }
            _ => "unknown command; HELP lists them".to_owned(),
        };
        self.answer_command(id, text);
    }

    pub(super) fn reconfigured(&mut self, outcome: Result<(), Status>) {
        let Phase::Admin(Admin { running: Some((id, partitions)) }) = &mut self.phase else { return };
        *partitions -= 1;
        if *partitions == 0 || outcome.is_err() {
            let id = *id;
            self.phase = Phase::Admin(Admin::default());
            self.answer_command(id, outcome.map_or_else(|status| status.message, |()| "SUCCESS".to_owned()));
        }
    }

    fn answer_command(&mut self, id: i32, text: String) {
        self.answer(id, Body::AdminCommandResponse(AdminCommandResponse { text }));
    }
}
