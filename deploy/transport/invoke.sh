# Runs "$@" in $folder until it ends or our stdin closes. Without a pty, nothing else stops it.
# Given: $pipe, a free path; $sample, the seconds between readings of peak memory, or nothing;
# and $cache, the folder for what runs keep.
#
# The runner opens /dev/stdin by name, which the SSH server's own pipe may not permit, so stdin
# is passed on through a pipe of ours.
ulimit -c 0 2>/dev/null
# IREE's waiting thread preempts the worker that wakes it, then spins. Batch threads never preempt.
chrt -b -p 0 $$ >/dev/null 2>&1
export SKD_CACHE_DIR="$cache"
cd "$folder" && mkfifo "$pipe" || exit
exec 3<&0
"$@" <"$pipe" 3<&- &
runner=$!
{ cat <&3 >"$pipe"; kill -9 $runner; } >/dev/null 2>&1 &
watcher=$!
if [ -n "$sample" ]; then
    # No pause at first, or a short run could end unseen.
    readings=0
    while grep VmHWM /proc/$runner/status; do
        [ $((readings += 1)) -lt 100 ] || sleep "$sample" || sleep 1
    done 2>/dev/null &
fi
wait $runner
status=$?
kill $watcher 2>/dev/null
rm -f "$pipe"
exit $status
