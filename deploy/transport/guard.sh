# Lives as long as one connection, and leaves nothing of that connection on the device.
# Given: $silence, the seconds without an answer after which the other side gives up (0: never),
# and $SKDEPLOY_SESSION, which is in the environment of every process that the connection starts.
trap '' HUP PIPE
exec 4>&2 2>/dev/null

free_kb() {
    df -Pk "$1" | { read -r _; read -r _ _ _ free _; echo "${free:-0}"; }
}

# Prefer RAM, to spare an SD card; but containers give /dev/shm too little for large tensors.
disk=${TMPDIR:-/tmp}
ram=/dev/shm
free=$(free_kb $ram)
[ "$free" -lt 131072 ] && [ "$(free_kb "$disk")" -gt "$free" ] && ram=$disk
for base in "$ram" "$disk" /dev/shm "$HOME" ""; do
    [ -n "$base" ] || exit 1
    scratch=$base/skdeploy.$SKDEPLOY_SESSION
    mkdir -m 700 "$scratch" && break
done

# A guard that is killed outright leaves its folder, which the next one removes. Folders may be
# shared with other machines and containers, whose process ids mean nothing here.
here="$(uname -n) $(readlink /proc/self/ns/pid)"
printf '%s\n' "$$" "$here" >"$scratch/guard"
for left in "$base"/skdeploy.*; do
    [ -O "$left" ] && ! [ -L "$left" ] || continue
    { read -r pid && IFS= read -r there; } <"$left/guard" && [ "$there" = "$here" ] || continue
    kill -0 "$pid" || rm -rf "$left"
done

finish() {
    trap '' INT TERM
    read -r self _ </proc/self/stat
    # The second pass catches whatever forked during the first.
    for _ in 1 2; do
        for path in $(grep -l "$SKDEPLOY_SESSION" /proc/[0-9]*/environ); do
            pid=${path#/proc/}
            pid=${pid%/environ}
            [ "$pid" = "$self" ] || kill -9 "$pid"
        done
    done
    while IFS= read -r claim; do rm -f "$claim"; done <"$scratch/claims"
    rm -rf "$scratch"
    exit 0
}

trap finish INT TERM

# Heartbeats queue behind an upload, so a file that grows counts as one, and we wait four times as
# long as the other side does.
watch() {
    missed=0
    while [ $missed -lt 4 ]; do
        sleep "$silence"
        before=$upload
        upload=$(ls -ln "$(cat "$scratch/upload")")
        missed=$((missed + 1))
        if rm "$scratch/heartbeat" || [ "$upload" != "$before" ]; then missed=0; fi
    done
    finish
}
if [ "$silence" -gt 0 ]; then watch >/dev/null 4>&- & fi

printf '%s\n' "$$" "$scratch" "$PWD"
# An empty line is a heartbeat, answered on stderr. Any other is a script, with its newlines and
# backslashes escaped. It runs beside this loop, so that a long one does not silence us.
while IFS= read -r line && [ "$line" != end ]; do
    true >"$scratch/heartbeat"
    if [ -z "$line" ]; then echo >&4
    else (trap - HUP PIPE INT TERM; eval "$(printf %b "$line")") </dev/null 4>&- &
    fi
done
finish
