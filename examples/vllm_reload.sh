#!/bin/sh
# Makes an unmodified vLLM, run with VLLM_SERVER_DEV_MODE=1, reload a folder that sync keeps current:
#
#   weightpulse sync URL /dev/shm/model --follow --exec "examples/vllm_reload.sh http://127.0.0.1:8000"
#
# If a step fails, the server stays paused and sync tries again.
set -eu
server=$1
post() { curl --fail --silent --show-error --json "${2:-"{}"}" "$server/$1"; }

post 'pause?mode=keep&clear_cache=false'
post collective_rpc "{\"method\": \"reload_weights\", \"kwargs\": {\"weights_path\": \"$WEIGHTPULSE_DIR\"}}"
post 'reset_prefix_cache?reset_running_requests=true' | grep -q '"success": *true'
post resume
