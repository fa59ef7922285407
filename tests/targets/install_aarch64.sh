#!/usr/bin/env bash
# Unpack Debian's arm64 Python and the aarch64 wheels of Tempra's dependencies into a folder, for
# qemu-user to run. Nothing is installed in the system.
#
#     install_aarch64.sh FOLDER PYTHON      PYTHON is one of this machine's that has pip
set -euo pipefail
root=$(realpath -m "$1") python=$2 project=$(dirname "$0")/../..

mkdir -p "$root"/apt/{lists,archives}/partial
touch "$root/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
     -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6 >/dev/null
for package in "$root"/apt/archives/*.deb; do
    dpkg --extract "$package" "$root"
done

version=$(readlink "$root/usr/bin/python3")
"$python" -m pip install --quiet --upgrade --no-compile --target "$root/wheels" --only-binary :all: \
    --python-version "${version#python}" \
    --platform manylinux_2_34_aarch64 --platform manylinux_2_28_aarch64 \
    --platform manylinux2014_aarch64 "$project"
rm -r "$root/wheels/tempra" # The tests run the working tree's own.
