//! An admin session: commands and their answers, as text.

use tickspool_core::{ClientRequest, PartitionId};
use tickspool_wire::control::{AdminCommandResponse, Body, Status};
use tickspool_wire::{Uri, is_valid_domain};

use super::{Context, Phase, Session};
use crate::peer::message::NodeId;

const HELP: &str = "\
HELP                          lists the commands
DOMAINS RECONFIGURE <domain>  reads the domain's file again, and applies it to every queue
DOMAINS DOMAIN <domain> QUEUE <queue> PURGE <appId|*>
                              drops the queue's backlog for one app, or for all
[ENCODING JSON_COMPACT] CLUSTERS CLUSTER <name> STATUS
                              shows each partition's leader and replicas
CLUSTERS CLUSTER <name> ADD|REMOVE <node>
                              changes the membership; repeat it until it answers SUCCESS
";
/// A command may be lost with a leader. It is given up on after this many heartbeat intervals.
const PATIENCE_INTERVALS: u8 = 3;
/// The length of the longest command.
const WORDS_MAX: usize = 7;

/// An admin command that the host answers.
#[derive(Clone, Copy, Debug)]
pub enum ClusterCommand {
    /// Describe each partition's group.
    Status {
        /// For a script rather than a person.
        is_json: bool,
    },
    /// Add a node, or remove one.
    Change {
        /// Which node.
        node: NodeId,
        /// Whether it is to be a member.
        is_member: bool,
    },
}

/// Commands run one at a time.
#[derive(Default)]
pub(super) struct Admin {
    /// The id of the command in progress, and how many partitions have yet to answer it.
    running: Option<(i32, u16)>,
    intervals_waited: u8,
}

impl Admin {
    pub(super) fn is_busy(&self) -> bool {
        self.running.is_some()
    }
}

impl Session {
    pub(super) fn run_command(&mut self, id: i32, command: &str, context: &mut Context) {
        let are = |words: &[&str], keywords: &str| words.join(" ").eq_ignore_ascii_case(keywords);
        let (request, answers) = match *command.split_whitespace().take(WORDS_MAX + 1).collect::<Vec<_>>() {
            [help] if are(&[help], "HELP") => return self.answer_command(id, HELP.to_owned()),
            [a, b, domain] if are(&[a, b], "DOMAINS RECONFIGURE") => {
                (reconfigure(domain), context.config.partition_count)
            }
            [a, b, domain, c, queue, d, app] if are(&[a, b, c, d], "DOMAINS DOMAIN QUEUE PURGE") => {
                (purge(domain, queue, app), 1)
            }
            [a, b, _, c] if are(&[a, b, c], "CLUSTERS CLUSTER STATUS") => {
                return self.ask_host(id, ClusterCommand::Status { is_json: false }, context);
            }
            [a, b, c, d, _, e] if are(&[a, b, c, d, e], "ENCODING JSON_COMPACT CLUSTERS CLUSTER STATUS") => {
                return self.ask_host(id, ClusterCommand::Status { is_json: true }, context);
            }
            [a, b, _, c, node]
                if are(&[a, b, c], "CLUSTERS CLUSTER ADD") || are(&[a, b, c], "CLUSTERS CLUSTER REMOVE") =>
            {
                let Ok(node @ 1..) = node.parse() else {
                    return self.answer_command(id, "a node's id is from 1 to 65535".to_owned());
                };
                return self.ask_host(
                    id,
                    ClusterCommand::Change { node: NodeId(node), is_member: are(&[c], "ADD") },
                    context,
                );
            }
            _ => return self.answer_command(id, "unknown command; HELP lists them".to_owned()),
        };
        match request {
            Ok(request) => {
                self.phase = Phase::Admin(Admin { running: Some((id, answers)), intervals_waited: 0 });
                self.send(PartitionId::CATALOG, request, context);
            }
            Err(fault) => self.answer_command(id, fault.to_owned()),
        }
    }

    pub(super) fn reconfigured(&mut self, outcome: Result<(), Status>) {
        self.partition_answered(outcome.map(|()| "SUCCESS".to_owned()).map_err(|status| status.message));
    }

    pub(super) fn purged(&mut self, outcome: Result<u64, String>) {
        self.partition_answered(outcome.map(|count| format!("Purged {count} message(s)")));
    }

    pub(crate) fn finish_command(&mut self, text: String) {
        self.partition_answered(Ok(text));
    }

    /// Ends the session too, since a late answer could be taken for that of its next command.
    pub(super) fn time_out_command(&mut self, context: &Context) {
        let Phase::Admin(admin @ Admin { running: Some(_), .. }) = &mut self.phase else { return };
        admin.intervals_waited += u8::from(context.config.has_peers);
        if admin.intervals_waited > PATIENCE_INTERVALS {
            self.partition_answered(Err(
                "no leader has answered, so the command may or may not have been carried out".to_owned()
            ));
            self.phase = Phase::Refused(None);
        }
    }

    fn ask_host(&mut self, id: i32, command: ClusterCommand, context: &mut Context) {
        self.phase = Phase::Admin(Admin { running: Some((id, 1)), intervals_waited: 0 });
        context.commands.push_back((self.id.number, command));
    }

    fn partition_answered(&mut self, outcome: Result<String, String>) {
        let Phase::Admin(Admin { running: Some((id, partitions)), .. }) = &mut self.phase else { return };
        *partitions -= 1;
        if *partitions == 0 || outcome.is_err() {
            let (id, text) = (*id, outcome.unwrap_or_else(|refusal| refusal));
            self.phase = Phase::Admin(Admin::default());
            self.answer_command(id, text);
        }
    }

    fn answer_command(&mut self, id: i32, text: String) {
        self.answer(id, Body::AdminCommandResponse(AdminCommandResponse { text }));
    }
}

fn reconfigure(domain: &str) -> Result<ClientRequest, &'static str> {
    let request = is_valid_domain(domain).then(|| ClientRequest::Reconfigure { domain: domain.to_owned() });
    request.ok_or("that is not the name of a domain")
}

fn purge(domain: &str, queue: &str, app: &str) -> Result<ClientRequest, &'static str> {
    // Were `?id=` let through as part of the name, a purge that seemed to be for one app would be for all.
    let uri = Uri::parse(&format!("bmq://{domain}/{queue}")).ok().filter(|uri| uri.queue() == queue);
    let uri = uri.ok_or("those are not the names of a domain and a queue")?;
    Ok(ClientRequest::Purge { uri: uri.into(), app: (app != "*").then(|| app.to_owned()) })
}
