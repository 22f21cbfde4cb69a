#!/usr/bin/env bash
# Checks what a new user gets: `cargo install` from a path and from git, the packaged client in a crate of its own, and
# the Python package from a wheel and from git. It takes the last commit for git, makes four release builds, and so is not
# part of .ci/run.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$checkout/target}"

# Not /tmp, which is often in memory, where the broker will not store anything.
outside=$(mktemp --directory --tmpdir=/var/tmp tickspool-install.XXXXXX)
trap '[[ -z ${broker-} ]] || kill "$broker"; wait; rm -rf "$outside"' EXIT
mkdir "$outside/home"
as_user=()
if ((EUID == 0)); then
    chmod 755 "$outside"
    chown nobody "$outside/home"
    as_user=(setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups --reset-env)
fi

cargo install --locked --root "$outside/git" --git "file://$checkout" --rev "$(git rev-parse HEAD)" tickspool
cargo install --locked --root "$outside/path" --path server
# The client builds without TLS too.
cargo clippy --locked --package tickspool-client --no-default-features -- -D warnings
cargo package --locked --allow-dirty --no-verify --package tickspool-wire --package tickspool-transport --package tickspool-client

cd "$outside/home"
for source in git path; do
    "${as_user[@]}" "$outside/$source/bin/tickspool" bench --duration 2
done

mkdir -p "$outside/user/src"
cd "$outside/user"
for crate in wire transport client; do
    version=$(cargo pkgid --manifest-path "$checkout/$crate/Cargo.toml")
    mkdir $crate
    tar --extract --strip-components=1 --directory $crate --file "$CARGO_TARGET_DIR/package/tickspool-$crate-${version##*@}.crate"
    grep --quiet 'Permission is hereby granted' $crate/LICENSE-MIT
    grep --quiet 'Apache License' $crate/LICENSE-APACHE
done
cat >Cargo.toml <<'END'
[package]
name = "user"
edition = "2024"

[dependencies]
tickspool-client = { path = "client", features = ["tokio"] }

[patch.crates-io]
tickspool-transport.path = "transport"
tickspool-wire.path = "wire"
END
sed --quiet '/^```rust/,/^```$/{/^```/d;p}' client/README.md >src/main.rs
cargo build

cd "$outside/home"
exec 3< <(exec "${as_user[@]}" "$outside/path/bin/tickspool" serve --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0)
broker=$!
read -r _ _ address <&3
[[ $("$CARGO_TARGET_DIR/debug/user" "$address") == 'VOD.L 300 @ 101.25' ]]

first_block() {
    awk -v fence="\`\`\`$1" '$0 == fence { inside = 1; next } inside && $0 == "```" { exit } inside' "$checkout/docs/python.md"
}
export CARGO_TARGET_DIR="$CARGO_TARGET_DIR/python"
python3 -m pip wheel --quiet --no-deps --wheel-dir "$outside/wheels" "$checkout/connectors/python"
from_git="git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)#subdirectory=connectors/python"
for source in "$outside"/wheels/*.whl "$from_git"; do
    python3 -m venv --clear "$outside/venv"
    "$outside/venv/bin/pip" install --quiet "$source" pyarrow
    # Each run needs a feed of its own.
    first_block python | sed "s/127.0.0.1:30114/$address/; s|feed/ticks|&$RANDOM|" >quick_start.py
    diff <("$outside/venv/bin/python" quick_start.py) <(first_block text)
done
echo 'both installations run, and so do a crate that uses the packaged client, and both installations of the Python package'
