//! The exact bytes of every layout. A change here is a change of format, and needs a new version.

use bytes::Bytes;
use tickspool_journal::*;

use crate::rig::*;

/// The member file.
const MEMBER: &str = "
    5453504c 4d454d42 c4604c80 50000000 01000000 00000000 11000000 00000000 00000000 00000000 33000000 00000000
    00000000 00000000 22000000 00000000 04000000 00100000 00000200 01000000";

/// The header of the first log segment.
const LOG_SEGMENT: &str = "
    5453504c 5345474d 0b58302a 54000000 01000000 00000000 33000000 00000000 00000000 00000000 03000000 01000000
    01000000 00000000 a90269cc 68d43bf4 01000000 00000000 00000000 00000000 00000000";

/// A frame header, an entry header, and `quote`.
const LOG_FRAME: &str = "
    54534652 3b797f12 01000000 00000000 a90269cc 68d43bf4 01000000 00000000 01000000 01000000 85000000 00000000
    e3de424f 00000000 02000000 00000000 09000000 00000000 01000000 00000000 01000000 00000000 1cf70752 e75b0506
    05000000 edd55c22 01000000 00000000 02000000 00000000 77000000 00000000 71756f74 65";

/// A frame that holds `cold`.
const COLD_FRAME: &str = "
    54534652 c93c949f 03000000 00000000 14c3c978 669a99d1 01000000 00000000 02000000 01000000 84000000 00000000
    86a93530 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 8860d022 e75b0000
    04000000 ec2b18c9 00000000 00000000 00000000 00000000 00000000 00000000 636f6c64";

/// A frame that holds `slice` and the end of a checkpoint.
const CHECKPOINT_FRAME: &str = "
    54534652 1fe152e7 04000000 00000000 6e6e3474 9629fc19 01000000 00000000 03000000 01000000 b3000000 00000000
    134e6e38 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 26de9c3a e75b0000
    05000000 05bc0204 01000000 00000000 02000000 00000000 00000000 00000000 736c6963 6579d12e b3e75b01 00060000
    00d189e8 3d010000 00000000 00020000 00000000 00010000 00000000 00766f74 657273";

/// Two log segments, a cold one, a checkpoint and five spares.
const MANIFEST: &str = "
    5453504c 4d414e49 1321ef82 ca010000 02000000 00000000 33000000 00000000 00000000 00000000 03000000 00000200
    05000000 00000000 01000000 09000000 05000000 00000000 02000000 00000000 09000000 00000000 01000000 00000000
    01000000 00000000 02000000 00000000 00200000 01000000 01000000 00000000 02000000 00000000 01000000 00000000
    07000000 05000000 01000000 00000000 a90269cc 68d43bf4 01000000 00000000 00200000 00200000 02000000 00000000
    848577ba 3c9331b4 01000000 04000000 00000000 00000000 03000000 00000000 14c3c978 669a99d1 02000000 01000000
    00200000 00200000 04000000 00000000 6e6e3474 9629fc19 03000000 02000000 00200000 00200000 00000000 00000000
    00000000 00000000 00000000 03000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 05000000
    00000000 00000000 00000000 00000000 00000000 00000000 00000000 06000000 00000000 00000000 00000000 00000000
    00000000 00000000 00000000 07000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 08000000
    00000000 00000000 6c696e65 6167656e 6f746573 766f7465 7273";

/// The same in version 1, which has no log checksums and no notes.
const MANIFEST_VERSION_1: &str = "
    5453504c 4d414e49 2ac1a68a b6010000 01000000 00000000 33000000 00000000 00000000 00000000 03000000 00000200
    05000000 00000000 01000000 09000000 05000000 00000000 02000000 00000000 09000000 00000000 01000000 00000000
    01000000 00000000 02000000 00000000 00200000 01000000 01000000 00000000 02000000 00000000 01000000 00000000
    01000000 00000000 a90269cc 68d43bf4 01000000 00000000 00200000 00200000 02000000 00000000 848577ba 3c9331b4
    01000000 04000000 00000000 00000000 03000000 00000000 14c3c978 669a99d1 02000000 01000000 00200000 00200000
    04000000 00000000 6e6e3474 9629fc19 03000000 02000000 00200000 00200000 00000000 00000000 00000000 00000000
    00000000 03000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 05000000 00000000 00000000
    00000000 00000000 00000000 00000000 00000000 06000000 00000000 00000000 00000000 00000000 00000000 00000000
    00000000 07000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 08000000 00000000 00000000
    766f7465 7273";

fn bytes(hex: &str) -> Vec<u8> {
    let digits: Vec<_> = hex.chars().filter_map(|digit| digit.to_digit(16)).collect();
    digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect()
}

#[test]
fn the_member_file_keeps_its_bytes() {
    assert_eq!(member(SEGMENT).encode(), bytes(MEMBER));
    assert_eq!(MemberFile::decode(&bytes(MEMBER)), Ok(member(SEGMENT)));
}

#[test]
fn a_member_file_that_is_cut_or_flipped_is_damaged_and_never_newer() {
    let golden = bytes(MEMBER);
    let cut = (0..golden.len()).map(|length| golden[..length].to_vec());
    let flipped = (0..golden.len() * 8).map(|bit| {
        let mut flipped = golden.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        flipped
    });
    for bad in cut.chain(flipped) {
        assert!(matches!(MemberFile::decode(&bad), Err(FormatError::Magic | FormatError::Damaged)));
    }
}

#[test]
fn a_newer_member_file_is_refused() {
    let mut newer = bytes(MEMBER);
    newer[16] = 2;
    let checksum = crc_fast::crc32_iscsi(&newer[12..]);
    newer[8..12].copy_from_slice(&checksum.to_le_bytes());
    assert_eq!(MemberFile::decode(&newer), Err(FormatError::NewerVersion(2)));
}

#[test]
fn segments_frames_and_the_manifest_keep_their_bytes() {
    let mut rig = Rig::new();
    let text = |text: &'static str| Bytes::from_static(text.as_bytes());
    let logged = rig.journal.append(&Entry { index: 1, term: 2, kind: 5, version: 6, time: 0x77, data: text("quote") });
    rig.journal.set_hard_state(HardState { term: 2, vote: 9, commit: 1 });
    let cold = rig.journal.append_cold(text("cold")).unwrap();
    let meta = CheckpointMeta { index: 1, term: 2, membership: text("voters"), checksums: text("lineage") };
    rig.journal.set_notes(text("notes"));
    rig.journal.begin_checkpoint(meta.clone());
    rig.journal.write_slice(text("slice"));
    rig.journal.publish([cold.segment()]);
    // Zeros are held back, so that their pacing has no say in the manifest.
    rig.wait_holding(SECOND / 20, |op| matches!(op, DiskOp::WriteZeros { .. }));

    assert_eq!(logged.to_bits(), (1 << 28) + 4096 + 88 + 40);
    for (file, offset, hex) in [
        (FileName::Segment(0), 0, LOG_SEGMENT),
        (FileName::Segment(0), BLOCK, LOG_FRAME),
        (FileName::Segment(1), BLOCK, COLD_FRAME),
        (FileName::Segment(2), BLOCK, CHECKPOINT_FRAME),
        (FileName::ManifestA, 0, MANIFEST),
        (FileName::ManifestB, 0, MANIFEST),
    ] {
        let mut block = bytes(hex);
        let found = rig.disk.contents(file, offset..offset + BLOCK);
        assert_eq!(found[..block.len()], block, "{file} at {offset}");
        block.resize(BLOCK as usize, 0);
        assert!(found == block, "{file} is not padded with zeros");
    }

    rig.disk.kill();
    for copy in [FileName::ManifestA, FileName::ManifestB] {
        rig.disk.overwrite(copy, 0, &bytes(MANIFEST_VERSION_1));
    }
    let found = rig.restart();
    assert_eq!(
        (found.checkpoint, found.slices),
        (Some(CheckpointMeta { checksums: text(""), ..meta }), vec![text("slice")])
    );
}
