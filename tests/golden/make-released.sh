#!/bin/sh
# Writes the released-*.tar.gz archives beside this script, with the broker and the client of commit a4729fc.
set -eu
GOLDEN_FOLDER=$(cd "$(dirname "$0")" && pwd)
export GOLDEN_FOLDER
sources=${1:?give an empty folder on a disk to build in}
git -C "$GOLDEN_FOLDER/../.." archive a4729fc | tar -x -C "$sources"
cd "$sources"
# The broker's wall clock runs 60 years ahead. README.md says why.
sed -i 's/wall: nanos(ClockId::Realtime)/& + 60 * 365 * 86_400 * 1_000_000_000/' shard/src/runtime/machine.rs
cp "$GOLDEN_FOLDER/make-released.rs" tests/process/released.rs
echo 'mod released;' >>tests/process/main.rs
cargo test --workspace --test process released::make
