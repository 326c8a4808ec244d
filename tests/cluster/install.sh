#!/usr/bin/env bash
# Installs the servers that these tests start: Slurm and sshd from Debian, Kubernetes from conda-forge.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [ "$(id -u)" != 0 ]; then
  echo "The cluster tests need root: they install packages and make network namespaces." >&2
  exit 1
fi

missing=()
for package in slurmctld slurmd slurm-client munge openssh-server openssh-client iproute2 openssl; do
  [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
done
if [ ${#missing[@]} != 0 ]; then
  # Debian's packages start their services unless this file refuses. A machine's own policy is left alone.
  if [ ! -e /usr/sbin/policy-rc.d ]; then
    trap 'rm -f /usr/sbin/policy-rc.d' EXIT
    printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d
    chmod +x /usr/sbin/policy-rc.d
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
fi

if [ ! -e .cluster/installed ]; then
  if ! command -v micromamba > /dev/null; then
    echo "The cluster tests need micromamba on the PATH, to install Kubernetes from conda-forge." >&2
    exit 1
  fi
  rm -rf .cluster
  micromamba create -y -q -p "$PWD/.cluster" --override-channels -c conda-forge \
    kubernetes-server=1.34 kubernetes-client=1.34 etcd
  touch .cluster/installed
fi
