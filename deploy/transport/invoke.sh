# Runs "$@" in $folder until it ends or our stdin closes. Without a pty, nothing else stops it.
# Given: $note, a free path; $sample, the seconds between readings of peak memory, or nothing;
# and $cache, the folder for what runs keep.
#
# The runner opens its stdin by name, which the server's own pipe or socket may not permit, so
# stdin is passed on through a pipe of ours. That has no name, because Android forbids making one.
# $note.PID names the runner, and $note says that it has ended. A full tmpfs takes empty files.
ulimit -c 0 2>/dev/null
# IREE's waiting thread preempts the worker that wakes it, then spins. Batch threads never preempt.
chrt -b -p 0 $$ >/dev/null 2>&1
export SKD_CACHE_DIR="$cache"
cd "$folder" || exit

feed() {
    sh -c 'echo $$; exec cat'
    set -- "$note".*
    [ -e "$1" ] || { sleep 1; set -- "$note".*; }
    [ -e "$note" ] || kill -9 "${1##*.}"
}

run() {
    read -r feeder
    exec 3<&0
    "$@" <&3 3<&- &
    runner=$!
    exec </dev/null 3<&-
    true >"$note.$runner" || kill -9 $runner
    if [ -n "$sample" ]; then
        # No pause at first, or a short run could end unseen.
        readings=0
        while grep VmHWM /proc/$runner/status; do
            [ $((readings += 1)) -lt 100 ] || sleep "$sample" || sleep 1
        done 2>/dev/null &
    fi
    wait $runner
    status=$?
    true >"$note"
    kill -9 $feeder 2>/dev/null
    return $status
}

feed 2>/dev/null | run "$@"
status=$?
rm -f "$note" "$note".*
exit $status
