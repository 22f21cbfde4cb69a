//! What a directory holds at start: its files, and the two copies of the manifest.

use std::collections::BTreeMap;

use crate::format::manifest::{Manifest, SegmentFile};
use crate::format::{Geometry, Identity};
use crate::task::Io;
use crate::{
    Corruption, DiskErrorKind, DiskOp, DiskReply, Fault, FileName, FormatError, JournalError, OpenMode, Options,
};

const COPIES: [FileName; 2] = [FileName::ManifestA, FileName::ManifestB];

pub(crate) struct Directory {
    geometry: Geometry,
    sizes: BTreeMap<FileName, u64>,
    /// The copy that counts comes last.
    pub(crate) copies: [(FileName, Result<Manifest, JournalError>); 2],
}

impl Directory {
    pub(crate) async fn read(io: &Io, geometry: Geometry) -> Result<Self, JournalError> {
        let sizes: BTreeMap<_, _> = match io.run(DiskOp::List).await {
            Ok(DiskReply::Listing(files)) => files.into_iter().collect(),
            Ok(other) => panic!("a listing was answered with {other:?}"),
            Err(JournalError::Disk { error, .. }) if error.kind == DiskErrorKind::NotFound => BTreeMap::new(),
            Err(error) => return Err(error),
        };
        let mut copies = COPIES.map(|file| (file, Err(Fault::Missing.at(file, 0u32).into())));
        for (file, copy) in copies.iter_mut().filter(|(file, _)| sizes.contains_key(file)) {
            *copy = read_manifest(io, *file, geometry).await;
        }
        // Cases M1 and M2. Nothing relies on a manifest until both copies hold it, so either will do.
        copies.sort_by_key(|(file, copy)| {
            (copy.as_ref().ok().map(|manifest| manifest.generation), *file == FileName::ManifestA)
        });
        Ok(Self { geometry, sizes, copies })
    }

    /// Case M4.
    pub(crate) fn check_ours(&self, ours: Identity) -> Result<(), JournalError> {
        self.copies.iter().try_for_each(|(_, copy)| match copy {
            Err(error @ JournalError::Unsupported { .. }) => Err(error.clone()),
            Ok(Manifest { identity, geometry, .. }) if (*identity, *geometry) != (ours, self.geometry) => {
                Err(JournalError::Foreign { incarnation: identity.incarnation, partition: identity.partition })
            }
            _ => Ok(()),
        })
    }

    /// The manifest that counts.
    pub(super) fn manifest(&self, options: &Options, mode: OpenMode) -> Result<Manifest, JournalError> {
        self.check_ours(options.identity)?;
        match &self.copies[1].1 {
            // Case M3. A format writes both manifests before it makes any segment.
            Err(JournalError::Corrupt(_)) if mode == OpenMode::New && self.slots().next().is_none() => {
                Ok(Manifest::empty(options.identity, options.geometry))
            }
            copy => copy.clone(),
        }
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = u32> {
        self.sizes.keys().filter_map(|file| match file {
            FileName::Segment(slot) if *slot < self.geometry.slots_max() => Some(*slot),
            _ => None,
        })
    }

    /// Case S1.
    pub(crate) fn check_size(&self, file: FileName) -> Option<Corruption> {
        let expected = match file {
            FileName::Segment(_) => self.geometry.segment_bytes,
            FileName::ManifestA | FileName::ManifestB => self.geometry.manifest_bytes(),
        };
        match self.sizes.get(&file) {
            None => Some(Fault::Missing.at(file, 0u32)),
            Some(size) => (*size < expected.into()).then(|| Fault::Short.at(file, *size)),
        }
    }

    fn unlisted(&self, manifest: &Manifest) -> impl Iterator<Item = u32> {
        let mut listed: Vec<_> = manifest.segments.iter().map(|segment| segment.file.slot).collect();
        listed.sort_unstable();
        self.slots().filter(move |slot| listed.binary_search(slot).is_err())
    }

    /// Case S2: the whole files that hold no listed segment.
    pub(super) fn spares(&self, manifest: &Manifest) -> Vec<SegmentFile> {
        let written: BTreeMap<_, _> = manifest.spares.iter().map(|file| (file.slot, file.written_bytes)).collect();
        self.unlisted(manifest)
            .map(|slot| SegmentFile { slot, written_bytes: written.get(&slot).copied().unwrap_or(0) })
            .filter(|file| self.check_size(file.name()).is_none())
            .collect()
    }

    /// Case S2: removes the files whose creation was cut short.
    pub(super) async fn remove_unfinished(&self, io: &Io, manifest: &Manifest) -> Result<(), JournalError> {
        for file in self.unlisted(manifest).map(FileName::Segment).filter(|file| self.check_size(*file).is_some()) {
            io.run(DiskOp::Remove { file }).await?;
        }
        Ok(())
    }

    /// Makes both manifest files exist at full size, and makes them and the directory durable.
    pub(super) async fn secure_manifest_files(&self, io: &Io) -> Result<(), JournalError> {
        let size = self.geometry.manifest_bytes().into();
        for file in COPIES {
            let whole = self.check_size(file).is_none();
            io.run(if whole { DiskOp::Sync { file } } else { DiskOp::Create { file, size } }).await?;
        }
        io.run(DiskOp::SyncDirectory).await.map(drop)
    }

    /// Overwrites the copy that counts last, since it may be the only valid one.
    pub(super) async fn write_manifest(&self, io: &Io, manifest: &Manifest) -> Result<(), JournalError> {
        let bytes = manifest.encode();
        for (file, _) in &self.copies {
            io.run(DiskOp::Write { file: *file, offset: 0, parts: vec![bytes.clone()] }).await?;
        }
        Ok(())
    }
}

async fn read_manifest(io: &Io, file: FileName, geometry: Geometry) -> Result<Manifest, JournalError> {
    let bytes = io.run(DiskOp::Read { file, offset: 0, length: geometry.manifest_bytes() as usize }).await?.into_data();
    Manifest::decode(&bytes).map_err(|error| match error {
        FormatError::Magic | FormatError::Damaged => Fault::Manifest.at(file, 0u32).into(),
        FormatError::NewerVersion(_) | FormatError::UnknownFeatures(_) => JournalError::Unsupported { file, error },
    })
}
