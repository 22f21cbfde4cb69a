//! A journal's files, written soundly and then changed, as recovery and `salvage` read them.
//!
//! With its checksums left as they were, a changed journal must yield all that was written or else be refused. With
//! them set right again, anything may be found, but it must be a log that can be appended to and recovered again.

#![no_main]

mod directory;
mod layout;

use arbitrary::Arbitrary;
use tickspool_journal::{BLOCK_BYTES, Entry, FakeDisk, FileName, OpenMode};

use self::directory::{Step, Writer};
use self::layout::Layout;

#[derive(Arbitrary, Debug)]
struct Case {
    is_sealed: bool,
    steps: [Option<Step>; 8],
    changes: Vec<Change>,
}

/// `header` picks one of the manifests, segment headers, frames and entries.
#[derive(Arbitrary, Debug)]
enum Change {
    Byte { header: u8, offset: u8, value: u8 },
    Word { header: u8, word: u8, value: u32 },
    LongWord { header: u8, word: u8, value: u64 },
    ZeroBlock { header: u8 },
    CopyBlock { header: u8, from: u8 },
    Truncate { header: u8 },
    Remove { header: u8 },
}

libfuzzer_sys::fuzz_target!(|case: Case| {
    let mut writer = Writer::open(FakeDisk::new(0), OpenMode::New).unwrap();
    case.steps.iter().flatten().for_each(|step| writer.take(step));
    let (mut disk, written) = writer.close();

    let layout = Layout::of(&disk);
    case.changes.iter().take(6).for_each(|change| apply(change, &layout, &mut disk));
    if case.is_sealed {
        layout.seal(&mut disk);
    }

    let salvaged = directory::scan(&mut disk);
    let is_honest = !case.is_sealed;
    assert!(!is_honest || salvaged.iter().all(|entry| written.ever.contains(entry)), "salvage made up an entry");
    match Writer::open(disk, OpenMode::Existing) {
        Err(error) => assert!(!case.changes.is_empty(), "a sound journal was refused: {error}"),
        Ok(mut writer) => {
            if is_honest || case.changes.is_empty() {
                assert_eq!((&writer.log.slices, &writer.log.entries), (&written.slices, &written.entries));
            }
            assert!(writer.log.entries.is_sorted_by(|before: &Entry, after| before.index + 1 == after.index));
            writer.take(&Step::Append { length: 1 });
            let (disk, log) = writer.close();
            assert_eq!(Writer::open(disk, OpenMode::Existing).unwrap().log.entries, log.entries);
        }
    }
});

fn apply(change: &Change, layout: &Layout, disk: &mut FakeDisk) {
    const BLOCK: u64 = BLOCK_BYTES as u64;
    let size = |disk: &FakeDisk, file: FileName| disk.files().iter().find(|it| it.0 == file).map_or(0, |it| it.1);
    let write = |disk: &mut FakeDisk, (file, start): (FileName, u64), offset: u64, bytes: &[u8]| {
        if start + offset + bytes.len() as u64 <= size(disk, file) {
            disk.overwrite(file, start + offset, bytes);
        }
    };
    let block_of = |header| {
        let (file, offset) = layout.header(header);
        (file, offset - offset % BLOCK)
    };
    match *change {
        Change::Byte { header, offset, value } => write(disk, layout.header(header), offset.into(), &[value]),
        Change::Word { header, word, value } => {
            write(disk, layout.header(header), u64::from(word % 64) * 4, &value.to_le_bytes());
        }
        Change::LongWord { header, word, value } => {
            write(disk, layout.header(header), u64::from(word % 64) * 4, &value.to_le_bytes());
        }
        Change::ZeroBlock { header } => write(disk, block_of(header), 0, &[0; BLOCK as usize]),
        Change::CopyBlock { header, from } => {
            let (file, offset) = block_of(from);
            if offset < size(disk, file) {
                let block = disk.contents(file, offset..offset + BLOCK);
                write(disk, block_of(header), 0, &block);
            }
        }
        Change::Truncate { header } => {
            let (file, offset) = layout.header(header);
            disk.truncate(file, offset);
        }
        Change::Remove { header } => disk.remove(layout.header(header).0),
    }
}
