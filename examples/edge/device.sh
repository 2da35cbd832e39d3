#!/usr/bin/env bash
# Keeps a llama-server on the newest version of a stream, as a rule with one copy of the model on disk.
#
#   device.sh follow FILE URL   Follows the stream, and serves once FILE is current.
#   device.sh ask FILE JSON     Asks for a completion. Fails while FILE is being written.
set -euo pipefail
command=$1 file=${2:-$WEIGHTPULSE_DIR} port=${PORT:-8080}

case $command in
follow)
  export DEVICE_SCRIPT=$0
  url=$3
  sync_file() {
    weightpulse sync "$url" "$file" "$@" \
      --exec-before '"$DEVICE_SCRIPT" drain' --exec '"$DEVICE_SCRIPT" resume' &
    wait $!
  }
  trap 'kill $!; wait; exit 0' INT TERM
  until sync_file --follow --in-place; do
    # Status 10 can mean that the version does not fit the file. `resume` serves a new file too.
    status=$?
    test $status = 10 || exit $status
    sync_file
  done
  ;;
ask)
  # llama-server cannot be paused, so each request holds a shared lock, and none starts in a drain.
  exec 9>>"$file.requests"
  flock --shared 9
  test ! -e "$file.draining"
  curl --silent --fail "http://127.0.0.1:$port/completion" --data "$3"
  ;;
drain)
  touch "$file.draining"
  flock "$file.requests" true
  ;;
resume)
  # A server whose file was replaced would go on with the old weights.
  server=$(cat "$file.pid" 2>/dev/null || true)
  if ! grep -qsw "$(stat -c %i "$file")" "/proc/$server/maps"; then
    if grep -qsF -- "$file" "/proc/$server/cmdline"; then
      kill "$server"
      tail --pid="$server" -f /dev/null
    fi
    # It must read the weights from the file itself, and keep nothing that it made from old ones.
    setsid llama-server --model "$file" --host 127.0.0.1 --port "$port" --threads 1 --ctx-size 512 \
      --fit off --no-repack --no-cache-prompt >"$file.log" 2>&1 </dev/null &
    echo $! >"$file.pid"
    until curl --silent --fail "http://127.0.0.1:$port/health" >/dev/null; do
      kill -0 $!
      sleep 0.1
    done
  fi
  rm -f "$file.draining"
  ;;
esac
