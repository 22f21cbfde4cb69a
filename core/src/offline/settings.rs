//! Carries a catalog's names, aliases, removal marks and users over to a new catalog.

use std::collections::BTreeMap;

use crate::catalog::{Binding, Catalog, CatalogRecord, CatalogSetting, FileKey};

/// The highest revision of each name and each user among the settings that it has been shown.
#[derive(Clone, Debug, Default)]
pub(super) struct NewestSettings(BTreeMap<FileKey, (u64, CatalogSetting)>);

impl NewestSettings {
    /// The digests of files are left out. They belong to the old data directories, and a new one has read no file.
    pub(super) fn note(&mut self, setting: CatalogSetting) {
        let (key, revision) = match &setting {
            CatalogSetting::Name { name, revision, .. } => (FileKey::Domain(name.clone()), *revision),
            CatalogSetting::User { name, revision, .. } => (FileKey::User(name.clone()), *revision),
            CatalogSetting::FileRead { .. } => return,
        };
        if self.0.get(&key).is_none_or(|&(known, _)| known <= revision) {
            self.0.insert(key, (revision, setting));
        }
    }

    /// In order of revision, since the table of users takes the revision of the last that is applied.
    pub(super) fn into_sorted(self) -> impl Iterator<Item = CatalogSetting> {
        let mut settings = Vec::from_iter(self.0.into_values());
        settings.sort_by_key(|&(revision, _)| revision);
        settings.into_iter().map(|(_, setting)| setting)
    }

    /// The catalog must have its domains already. The name of a domain whose settings are lost is left free, so that
    /// its file creates it again.
    pub(super) fn apply_to(self, catalog: &mut Catalog) {
        for setting in self.into_sorted() {
            let is_lost = matches!(&setting, CatalogSetting::Name { name, binding: Binding::Domain | Binding::DeadLetters, .. }
                if catalog.by_name(name).is_none());
            if !is_lost {
                catalog.apply(CatalogRecord::Set(setting));
            }
        }
    }
}

/// Whether an open under this name would not reach the queues of the domain that has or had it.
pub(super) fn is_hidden(catalog: &Catalog, domain: &str) -> bool {
    matches!(catalog.binding(domain), Some(Binding::Alias(_) | Binding::Removed))
}

/// Makes the name stand for the domain that has or had it.
pub(super) fn bind(catalog: &mut Catalog, domain: &str) {
    let (name, revision) = (domain.to_owned(), catalog.revision(domain) + 1);
    catalog.apply(CatalogRecord::Set(CatalogSetting::Name { name, revision, binding: Binding::Domain }));
}
