#!/bin/sh
# Runs a command in namespaces of its own, so that nothing leaves the machine or outlives the
# command. Only loopback is there, and usage reports are off.
export PATH="$PATH:/usr/sbin:/sbin" no_proxy='*' GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
export HF_HUB_OFFLINE=1 DO_NOT_TRACK=1 VLLM_NO_USAGE_STATS=1
[ "$(id -u)" = 0 ] || as_root=--map-root-user
exec unshare $as_root --net --pid --fork --kill-child --mount-proc \
  sh -c 'ip link set lo up && "$@"' sh "$@"
