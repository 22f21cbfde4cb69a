//! The commands about users, and the submission of a node's `[access]` table.

use std::sync::Arc;

use serde_json::json;
use tickspool_core::query::{CatalogQuery, NodeQuestion, QueryAnswer};
use tickspool_core::{Code, FileKey, Notice, User, Users, covers};
use tickspool_wire::admin::{Answer, CommandError, Consent, Rights, UserChange, UserList};

use super::clients::{ask_everywhere, ask_node};
use super::cluster::{Cluster, take};
use super::files::{FilesRead, note_file};
use super::operator::Operator;
use crate::access::{check_patterns, check_user};
use crate::domain_files::digest;

/// All users share one revision, so a change to one user can conflict with a change to another, and is then tried again.
const ATTEMPTS_MAX: usize = 20;

pub(super) async fn list(cluster: &Cluster, operator: &Operator) -> Result<Answer, CommandError> {
    operator.require_all()?;
    let users = current(cluster).await?.iter().map(|(name, user)| (name.clone(), user.rights.clone())).collect();
    Ok(Answer::Users(UserList { users, anonymous: cluster.config().access.anonymous.clone() }))
}

pub(super) async fn change(
    cluster: &Cluster,
    operator: &Operator,
    name: String,
    change: UserChange,
    consent: Consent,
) -> Result<Answer, CommandError> {
    operator.require_all()?;
    let mut attempts = 1..ATTEMPTS_MAX;
    loop {
        let users = current(cluster).await?;
        let user = changed(&name, users.get(&name), &change)?;
        if consent != Consent::Yes && locks_out(cluster, &users, &name, user.as_ref()) {
            return Err(CommandError::WouldLockOut(name));
        } else if consent == Consent::DryRun {
            return Ok(Answer::Done);
        }
        match set(cluster, &users, &name, user).await {
            Err(CommandError::Conflict(_)) if attempts.next().is_some() => {}
            outcome => break outcome?,
        }
    }
    // The answer waits until every node within reach has told its shards.
    let own_node = cluster.exchange().reader.node;
    let own_silence = ask_node(cluster, own_node, &NodeQuestion::Sync).await.is_none().then_some(own_node);
    let (_, unreached) = ask_everywhere(cluster, NodeQuestion::Sync).await;
    Ok(Answer::UserChanged { user: name, unreached: own_silence.into_iter().chain(unreached).collect() })
}

/// Submits the `[access]` table by the rules for domain files, with each user for a file. A user that has left the table
/// is removed. Nothing is held back, since editing the table is how a lost admin is recovered.
pub(super) async fn submit_all(cluster: &Cluster, read: &FilesRead) -> Result<(), CommandError> {
    let access = &cluster.config().access;
    let left = read.iter().filter_map(|(key, digest)| match key {
        FileKey::User(name) if digest.is_some() && !access.is_absent && !access.users.contains_key(name) => {
            Some((name, None))
        }
        _ => None,
    });
    let mut users = current(cluster).await?;
    for (name, user) in access.catalog_users().map(|(name, user)| (name, Some(user))).chain(left) {
        let (key, digest) = (FileKey::User(name.clone()), user.as_ref().map(|user| digest(&json!(user))));
        let last_read = read.get(&key).copied();
        if users.get(name) == user.as_ref() {
            // There is nothing to change.
        } else if !users.by_name.contains_key(name) || last_read.is_some_and(|last| last != digest) {
            if locks_out(cluster, &users, name, user.as_ref()) {
                let text = format!(
                    "{name:?} was the last admin for *; to have one again, add it to [access] and restart a node"
                );
                cluster.log(Notice::alarm(Code::NoAdmin, text));
            }
            set(cluster, &users, name, user).await?;
            users = current(cluster).await?;
        } else {
            let text = format!(
                "[access] differs from the cluster's users, which stay in force: {}",
                differences(name, users.get(name), user.as_ref())
            );
            cluster.log(Notice::warning(Code::UserFileDiffers, text));
        }
        if last_read != Some(digest) {
            note_file(cluster, key, digest).await?;
        }
    }
    Ok(())
}

async fn current(cluster: &Cluster) -> Result<Arc<Users>, CommandError> {
    Ok(take!(cluster.ask_catalog(CatalogQuery::Users).await?, QueryAnswer::Users(users) => users))
}

async fn set(cluster: &Cluster, users: &Users, name: &str, user: Option<User>) -> Result<(), CommandError> {
    let text = match &user {
        Some(user) => format!("the user {name:?} is set, with the rights {}", json!(user.rights)),
        None => format!("the user {name:?} is removed"),
    };
    cluster.ask_catalog(CatalogQuery::SetUser { name: name.to_owned(), revision: users.revision, user }).await?;
    cluster.log(Notice::info(Code::UserChanged, text));
    Ok(())
}

/// What a change makes of a user.
fn changed(name: &str, user: Option<&User>, change: &UserChange) -> Result<Option<User>, CommandError> {
    let user = match (change.clone(), user.cloned()) {
        (UserChange::Add { password_hash, rights }, None) => User { password_hash, rights },
        (UserChange::Add { .. }, Some(_)) => return Err(CommandError::UserExists(name.to_owned())),
        (_, None) => return Err(CommandError::NoSuchUser(name.to_owned())),
        (UserChange::Remove, Some(_)) => return Ok(None),
        (UserChange::SetPassword { password_hash }, Some(user)) => User { password_hash, ..user },
        (UserChange::Grant(mut granted), Some(mut user)) => {
            for ((_, patterns), (_, granted)) in lists(&mut user.rights).into_iter().zip(lists(&mut granted)) {
                patterns.append(granted);
                patterns.sort_unstable();
                patterns.dedup();
            }
            user
        }
        (UserChange::Revoke(mut revoked), Some(mut user)) => {
            check_patterns(&revoked).map_err(CommandError::Invalid)?;
            for ((right, patterns), (_, revoked)) in lists(&mut user.rights).into_iter().zip(lists(&mut revoked)) {
                revoke(patterns, revoked)
                    .map_err(|cause| CommandError::Invalid(format!("the {right} right of {name:?} {cause}")))?;
            }
            user
        }
    };
    check_user(name, &user).map_err(CommandError::Invalid)?;
    Ok(Some(user))
}

fn lists(rights: &mut Rights) -> [(&'static str, &mut Vec<String>); 3] {
    [("read", &mut rights.read), ("write", &mut rights.write), ("admin", &mut rights.admin)]
}

/// Takes away every pattern that lies within a revoked one. It fails rather than leave the user any of that right.
fn revoke(patterns: &mut Vec<String>, revoked: &[String]) -> Result<(), String> {
    let includes = |wide: &String, narrow: &String| match narrow.strip_suffix('*') {
        Some(start) => wide.strip_suffix('*').is_some_and(|wide| start.starts_with(wide)),
        None => covers(std::slice::from_ref(wide), narrow),
    };
    let taken = Vec::from_iter(patterns.extract_if(.., |held| revoked.iter().any(|pattern| includes(pattern, held))));
    for pattern in revoked {
        if let Some(wide) = patterns.iter().find(|held| includes(held, pattern)) {
            return Err(format!("for {pattern} comes from {wide}; revoke that, and grant what should stay"));
        } else if !taken.iter().any(|held| includes(pattern, held)) {
            return Err(format!("does not include {pattern}"));
        }
    }
    Ok(())
}

/// Whether making `name` this user would leave nobody who can manage users through this node.
fn locks_out(cluster: &Cluster, users: &Users, name: &str, user: Option<&User>) -> bool {
    let is_admin = |rights: &Rights| rights.admin.iter().any(|pattern| pattern == "*");
    let others = users.iter().filter(|(other, _)| *other != name).map(|(_, user)| user).chain(user);
    let mut remaining = others.map(|user| &user.rights).chain([&cluster.config().access.anonymous]);
    users.get(name).is_some_and(|user| is_admin(&user.rights)) && !remaining.any(is_admin)
}

fn differences(name: &str, held: Option<&User>, in_file: Option<&User>) -> String {
    let Some((held, in_file)) = held.zip(in_file) else { return format!("the user {name:?} was removed") };
    let keys = [
        ("password", held.password_hash != in_file.password_hash),
        ("read", held.rights.read != in_file.rights.read),
        ("write", held.rights.write != in_file.rights.write),
        ("admin", held.rights.admin != in_file.rights.admin),
    ];
    let keys = Vec::from_iter(keys.into_iter().filter_map(|(key, differs)| differs.then_some(key)));
    format!("the user {name:?} differs in {}", keys.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_revoking(held: &[&str], revoked: &str) -> Result<Vec<String>, String> {
        let mut patterns = Vec::from_iter(held.iter().map(|&pattern| pattern.to_owned()));
        revoke(&mut patterns, &[revoked.to_owned()]).map(|()| patterns)
    }

    #[test]
    fn a_revocation_leaves_nothing_of_the_right_or_fails() {
        assert_eq!(after_revoking(&["a.x", "a.y*", "b"], "a.*"), Ok(vec!["b".to_owned()]));
        assert_eq!(after_revoking(&["a", "a.dead-letters", "b*"], "*"), Ok(Vec::new()));
        for (held, revoked) in [("a.*", "a.x"), ("*", "a.*"), ("a", "a.dead-letters")] {
            assert!(after_revoking(&[held, revoked], revoked).unwrap_err().contains(&format!("comes from {held}")));
        }
        assert!(after_revoking(&["orders"], "ordres").unwrap_err().contains("does not include"));
    }
}
