# Shared by `run` and `full`.
set -euo pipefail
cd "$(dirname "$0")/.."

# step NAME COMMAND...: runs the command, and says how long it took, also if it fails.
step() {
    local name=$1 began=$SECONDS status=0
    shift
    echo "== $name"
    "$@" || status=$?
    printf '== %s took %d:%02d\n' "$name" $(((SECONDS - began) / 60)) $(((SECONDS - began) % 60))
    return $status
}

# need COMMAND PACKAGE...: installs Debian's packages unless the command is there.
need() {
    command -v "$1" >/dev/null && return
    shift
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
}

trap 'printf "== All steps took %d:%02d\n" $((SECONDS / 60)) $((SECONDS % 60))' EXIT
